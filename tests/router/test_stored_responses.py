"""A stored response is its client's own, and work in the background counts until it ends."""

import asyncio
import json
from itertools import count

import pytest
from aiohttp import web

from tests.router.faults import EVENTS, until_nothing_is_held
from tests.router.rig import ADMIN_KEY, in_both_modes
from tests.router.test_named_clients import ask, bearer, code, get, named
from tests.waiting import until

WORKERS = 2

RESPONSES = "/v1/responses"


class Store:
    """Makes an engine keep responses as vLLM does: under the `request_id`, if it is given one."""

    def __init__(self, engine):
        self.responses = {}
        self.may_reply = asyncio.Event()
        self.may_reply.set()
        self._engine, self._numbers = engine, count()
        engine.answer = self._answer

    def finish(self, tokens):
        for response in self.responses.values():
            response.update(status="completed", usage={"input_tokens": 9, "output_tokens": tokens})

    async def _answer(self, request):
        if request.path != RESPONSES:
            if not (response := self.responses.get(request.path.split("/")[3])):
                return web.json_response({}, status=404)
            if request.path.endswith("/cancel"):
                response["status"] = "cancelled"
            return web.json_response(response)
        asked = json.loads(self._engine.received[-1].body)
        name = asked.get("request_id") or f"resp_{next(self._numbers)}"
        response = self.responses[name] = {
            "id": name,
            "status": "queued" if asked.get("background") else "completed",
            "input": asked["input"],
            "usage": None,
        }
        await self.may_reply.wait()
        if not asked.get("stream"):
            return web.json_response(response)
        stream = web.StreamResponse(headers=EVENTS)
        await stream.prepare(request)
        await stream.write(b"data: %b\n\n" % json.dumps({"response": response}).encode())
        return await asyncio.Future()


async def create(rig, name, **fields):
    reply = await ask(rig, name, {"model": "m", "input": name} | fields, RESPONSES)
    assert reply.status == 200
    return (await reply.json())["id"]


async def reach(rig, name, response_id):
    """The statuses of each way to get at a response."""
    path, follow_up = f"{RESPONSES}/{response_id}", {"previous_response_id": response_id}
    return {
        (await get(rig, name, path))[0],
        (await get(rig, name, f"{path}/input_items"))[0],
        (await rig.client.post(f"{path}/cancel", headers=bearer(f"{name}-key"))).status,
        (await ask(rig, name, {"model": "m", "input": "more"} | follow_up, RESPONSES)).status,
    }


async def test_only_its_client_can_reach_a_response_behind_any_router(rig):
    clients = [named(name, cache_group="one") for name in "ab"]
    await rig.start(2, clients=clients, api_key=["plain-key"])
    list(map(Store, rig.engines))
    own, anonymous = await create(rig, "a"), await create(rig, "plain")
    for _ in range(2):
        assert await reach(rig, "b", own) == await reach(rig, "plain", own) == {404}
        assert await reach(rig, "a", anonymous) == {404}
        assert await reach(rig, "a", own) == await reach(rig, "plain", anonymous) == {200}
        reply = await ask(rig, "b", {"previous_response_id": own}, f"{RESPONSES}/render")
        assert await code(reply) == (404, "response_not_found")
        await rig.new_router(clients=clients, api_key=["plain-key"])


async def test_choosing_an_id_cannot_overwrite_anothers_response(rig):
    await rig.start(1, clients=[named("a"), named("b")])
    Store(rig.engines[0])
    own = await create(rig, "a", request_id="mine")
    assert await create(rig, "a", request_id="mine") == own != await create(rig, "a")
    assert own not in [await create(rig, "b", request_id=each) for each in ("mine", own)]
    assert (await get(rig, "a", f"{RESPONSES}/{own}"))[1]["input"] == "a"


async def test_a_keys_models_hold_for_its_responses(rig):
    rig.engines = [await rig.new_engine("e", models=["m", "secret"])]
    await rig.new_router(clients=[named("a")])
    Store(rig.engines[0])
    allowed, secret = await create(rig, "a"), await create(rig, "a", model="secret")
    await rig.new_router(clients=[named("a", models=["m"])])
    assert (await reach(rig, "a", allowed), await reach(rig, "a", secret)) == ({200}, {404})


@in_both_modes
async def test_background_work_holds_its_place_and_is_charged_when_it_ends(rig):
    await rig.start(1, clients=[named("a", max_concurrent=1, tokens_per_minute=6000)])
    store = Store(rig.engines[0])
    own = await create(rig, "a", background=True)
    assert await code(await ask(rig, "a")) == (429, "concurrency_limit_exceeded")
    assert (await get(rig, "a", f"{RESPONSES}/{own}"))[1]["status"] == "queued"
    store.finish(tokens=160_000)
    await rig.until_metric("limpet_client_output_tokens_total", 160_000)
    reply = await ask(rig, "a")
    assert await code(reply) == (429, "rate_limit_exceeded")
    assert int(reply.headers["Retry-After"]) > 1400
    await until_nothing_is_held(rig)


@pytest.mark.parametrize("leaves", ["before the reply", "during the stream"])
async def test_a_client_that_hangs_up_on_background_work_still_pays(rig, leaves):
    await rig.start(1, clients=[named("a")])
    store = Store(rig.engines[0])
    if leaves == "before the reply":
        store.may_reply.clear()
    body = {"input": "a", "background": True, "stream": True}
    posting = asyncio.ensure_future(rig.client.post(RESPONSES, json=body, headers=bearer("a-key")))
    await until(lambda: store.responses)
    posting.cancel() if leaves == "before the reply" else (await posting).close()
    await until(lambda: any(each.method == "GET" for each in rig.engines[0].received))
    store.finish(tokens=5000)
    await rig.until_metric("limpet_client_output_tokens_total", 5000)


@pytest.mark.parametrize("ending", ["completes", "is cancelled", "is lost", "dies with its engine"])
async def test_a_pause_waits_for_background_work(rig, ending):
    [engine] = (await rig.start(1, admin_key=ADMIN_KEY)).engines
    store = Store(engine)
    own = await create(rig, "anyone", background=True)
    pausing = asyncio.create_task(rig.admin("POST", "pause"))
    await rig.until_metric("limpet_paused", 1)
    asked = len(engine.received)
    await until(lambda: len(engine.received) > asked + 1)
    assert not pausing.done()
    if ending == "completes":
        store.finish(tokens=1)
    elif ending == "is cancelled":
        assert (await rig.client.post(f"{RESPONSES}/{own}/cancel")).status == 200
    elif ending == "is lost":
        store.responses.clear()
    else:
        engine.kill()
    assert (await pausing)[0] == 200
    await until_nothing_is_held(rig)
