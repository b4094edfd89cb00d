"""Media that is named by a `uuid`, in front of engines that cache it as vLLM does."""

import json
from collections import Counter

import pytest
from aiohttp import web

from tests.bodies import data_url, image, image_part, user
from tests.router.faults import until_nothing_is_held
from tests.router.rig import placed

MISS = {"error": {"message": "Cache miss for image at index 0 but data is not provided."}}


def cache_uuids(engine, status=400):
    cached = set()

    async def answer(request):
        parts = json.loads(engine.received[-1].body)["messages"][0]["content"]
        if any("image_url" not in part and part["uuid"] not in cached for part in parts):
            return web.json_response(MISS, status=status)
        cached.update(part["uuid"] for part in parts)
        return await engine.ok(request)

    engine.answer = answer


def full(*uuids):
    return {"messages": [user(*(image_part(image(uuid)) | {"uuid": uuid} for uuid in uuids))]}


def bare(*uuids):
    return {"messages": [user(*({"type": "image_url", "uuid": uuid} for uuid in uuids))]}


@pytest.mark.parametrize("policy", ["sticky", "round-robin"])
async def test_a_shared_first_uuid_does_not_send_all_to_one_engine(rig, policy):
    await rig.start(4, policy=policy)
    for engine in rig.engines:
        cache_uuids(engine)
    pages = [f"page-{number}" for number in range(80)]
    first = [placed(await rig.post(full("example", page)))[0] for page in pages]
    assert len(Counter(first)) == 4
    assert max(Counter(first).values()) < 40

    again = [placed(await rig.post(bare("example", page))) for page in pages]
    assert again == [(name, "pinned") for name in first]
    assert await rig.metric("limpet_retries_total") == 0


@pytest.mark.parametrize("status", [400, 500])
async def test_another_router_finds_the_engine_and_remembers_it(rig, status):
    await rig.start(4, policy="round-robin")
    for engine in rig.engines:
        cache_uuids(engine, status)
    owners = {page: placed(await rig.post(full(page)))[0] for page in "abcdefgh"}
    await rig.new_router()
    misses = []
    for _ in range(2):
        for page, owner in owners.items():
            assert await (await rig.post(bare(page))).json() == {"engine": owner}
        misses.append(await rig.metric("limpet_retries_total", cause="cache_miss"))
    assert 0 < misses[0] == misses[1]
    assert await rig.metric("limpet_ejections_total") == 0


async def test_a_miss_everywhere_is_passed_on_after_one_try_each(rig):
    await rig.start(4)
    for engine in rig.engines:
        cache_uuids(engine)
    rig.engines[3].health = 500
    await rig.until_healthy(3)
    reply = await rig.post(bare("nowhere"))
    assert (reply.status, await reply.json()) == (400, MISS)
    assert [len(engine.received) for engine in rig.engines] == [1, 1, 1, 0]
    await until_nothing_is_held(rig)


@pytest.mark.parametrize(
    ("payloads", "is_pinned"),
    [
        ({}, True),
        ({"kwargs_data": None}, True),
        ({"kwargs_data": {"image": ["tensors", None]}}, True),
        ({"kwargs_data": {"image": ["tensors", "tensors"]}}, False),
        (
            {"kwargs_data": {"image": ["tensors", None]}, "kwargs_refs": {"image": [None, "a"]}},
            False,
        ),
    ],
)
async def test_a_token_request_whose_media_is_only_in_a_cache_is_pinned(rig, payloads, is_pinned):
    await rig.start(2)
    body = {"token_ids": [1], "features": {"mm_hashes": {"image": ["a", "b"]}, **payloads}}
    reply = await rig.post(body, path="/inference/v1/generate")
    assert (reply.headers["x-limpet-reason"] == "pinned") == is_pinned


async def test_systemone_goes_to_its_images_home(rig):
    await rig.start(3)
    for seed in range(6):
        reply = await rig.post({"images": [data_url(image(seed))]}, path="/v1/systemone")
        assert reply.headers["x-limpet-engine"] == rig.ranking(image(seed))[0].name
