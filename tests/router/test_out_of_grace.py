"""What the requests that are still open get when `--shutdown-grace` ends."""

import asyncio

from tests.bodies import chat, image
from tests.router.rig import in_both_modes
from tests.router.test_named_clients import bearer, code, named
from tests.waiting import until


@in_both_modes
async def test_each_request_without_a_reply_gets_a_503_wherever_it_waits(rig):
    clients = [named("a"), named("b", tokens_per_minute=1)]
    await rig.start(1, clients=clients, shutdown_grace=0, max_in_flight=1, max_buffered_mb=1)
    rig.engines[0].hold()
    held = [rig.post_soon(chat(), headers=bearer("b-key")) for _ in range(2)]
    await rig.until_metric("limpet_in_flight_requests", 1)
    held += (rig.post_soon(chat(image(n, 150_000)), headers=bearer("a-key")) for n in range(8))

    async def all_have_arrived():
        unread = await rig.metric("limpet_buffer_waiting_requests")
        return unread and unread + await rig.metric("limpet_queued_requests") == 8

    await until(all_have_arrived)
    await rig.router.drain()
    for reply in await asyncio.gather(*held):
        assert (await code(reply), reply.headers["Retry-After"]) == ((503, "router_stopped"), "1")
