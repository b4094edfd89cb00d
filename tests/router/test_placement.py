"""Placement as a client sees it."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web

from tests.bodies import chat, image
from tests.router.rig import placed
from tests.waiting import until

RESPONSES = "/v1/responses"


def give_a_store(engine):
    """Makes it answer as vLLM does: a response exists only where it was made."""
    stored = set()

    async def answer(request):
        if request.path != RESPONSES:
            found = request.path.split("/")[3] in stored
            return web.json_response({}, status=200 if found else 404)
        stored.add(new := f"resp_{engine.name}_{len(stored)}")
        return web.json_response({"id": new})

    engine.answer = answer


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings"])
async def test_a_burst_counts_as_load_before_any_reply(rig, path):
    await rig.start(8)
    releases = [engine.hold() for engine in rig.engines]
    burst = [rig.post_soon(chat(image(1)), path=path) for _ in range(7)]
    await rig.until_metric("limpet_in_flight_requests", 7)
    for release in releases:
        release.set()
    home, second, *_ = rig.ranking(image(1))
    reasons = Counter(map(placed, await asyncio.gather(*burst)))
    assert reasons == {(home.name, "home"): 4, (second.name, "spilled"): 3}
    assert await rig.metric("limpet_decisions_total", reason="spilled") == 3


async def test_the_session_header_keeps_different_images_together(rig):
    await rig.start()
    replies = [await rig.post(chat(image(n)), headers={"x-session-id": "s"}) for n in range(10)]
    [(_, reason)] = set(map(placed, replies))
    assert reason == "session"


async def test_the_policy_can_be_changed(rig):
    await rig.start(policy="round-robin")
    engines = [placed(await rig.post(chat(image(1))))[0] for _ in range(6)]
    assert engines == ["e0", "e1", "e2"] * 2


async def test_a_response_is_continued_read_and_cancelled_where_it_was_made(rig):
    await rig.start()
    for engine in rig.engines:
        give_a_store(engine)
    for number in range(6):
        made = await rig.post({"input": f"Question {number}"}, path=RESPONSES)
        response_id = (await made.json())["id"]
        replies = [
            await rig.post({"input": "More", "previous_response_id": response_id}, path=RESPONSES),
            await rig.client.get(f"{RESPONSES}/{response_id}"),
            await rig.client.post(f"{RESPONSES}/{response_id}/cancel"),
            await rig.client.delete(f"{RESPONSES}/{response_id}"),
        ]
        assert set(map(placed, replies)) == {(placed(made)[0], "stored-response")}
    assert sum(len(engine.received) for engine in rig.engines) == 6 * 5
    await until(lambda: rig.metric("limpet_requests_total", route="/v1/responses/{id}"))


async def test_another_router_finds_the_owner_with_bodiless_gets_and_forwards_once(rig):
    await rig.start()
    for engine in rig.engines:
        give_a_store(engine)
    made = await rig.post({"input": "Question"}, path=RESPONSES)
    await rig.new_router()
    for engine in rig.engines:
        engine.received.clear()

    follow_up = {"input": "More", "previous_response_id": (await made.json())["id"]}
    reply = await rig.post(follow_up, path=RESPONSES, headers={"Authorization": "Bearer k"})
    assert placed(reply) == (placed(made)[0], "stored-response")
    seen = [received for engine in rig.engines for received in engine.received]
    assert [received.method for received in seen if received.body] == ["POST"]
    assert {received.headers["Authorization"] for received in seen} == {"Bearer k"}


async def test_a_response_that_no_engine_has_gets_an_engines_404(rig):
    await rig.start()
    for engine in rig.engines:
        give_a_store(engine)
    reply = await rig.client.get(f"{RESPONSES}/resp_unknown")
    assert (reply.status, "x-limpet-engine" in reply.headers) == (404, True)


async def test_a_response_id_cannot_steer_the_search_to_another_route(rig):
    await rig.start()
    await rig.post({"previous_response_id": "../../is_sleeping"}, path=RESPONSES)
    assert [got.target for engine in rig.engines for got in engine.received] == [RESPONSES]
