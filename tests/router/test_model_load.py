"""The figures that an autoscaler goes by."""

import asyncio

from tests.bodies import chat

WAITING, SATURATION = "limpet_model_waiting_requests", "limpet_model_saturation"


def gauges(running, waiting, kv_usage):
    return (
        f"vllm:num_requests_running {running}\nvllm:num_requests_waiting {waiting}\n"
        f"vllm:kv_cache_usage_perc {kv_usage}\n"
    )


async def test_a_busy_engine_is_full_only_when_it_has_a_queue(rig):
    [engine] = (await rig.start(1)).engines
    release = engine.hold()
    held = [rig.post_soon(chat()) for _ in range(12)]
    await rig.until_metric("limpet_in_flight_requests", 12)
    engine.metrics = gauges(12, 0, 0.25)
    await rig.until_metric(SATURATION, 0.25, model="m")
    engine.metrics = gauges(6, 6, 0.25)
    await rig.until_metric(SATURATION, 1, model="m")
    engine.metrics = gauges(0, 0, 0)
    release.set()
    await asyncio.gather(*held)
    await rig.until_metric(SATURATION, 0, model="m")


async def test_each_model_has_its_own_figures_even_with_no_engine_up(rig):
    rig.engines = [await rig.new_engine(name, models=[name]) for name in "ab"]
    a, b = rig.engines
    await rig.new_router(max_in_flight=2)
    b.health = 503
    await rig.until_metric("limpet_model_engines", 0, model="b")
    text = await (await rig.client.get("/metrics")).text()
    for model in "ab":
        assert f'{SATURATION}{{model="{model}"}} 0.0' in text
        assert f'{WAITING}{{model="{model}",priority="normal"}} 0.0' in text

    release = a.hold()
    held = [rig.post_soon(chat(model="a"))]
    held += [rig.post_soon(chat(model="b"), headers={"x-limpet-priority": "low"}) for _ in range(3)]
    await rig.until_metric(WAITING, 3, model="b", priority="low")
    await rig.until_metric(SATURATION, 0.5, model="a")
    assert await rig.metric(SATURATION, model="b") == 1
    assert await rig.metric(WAITING, model="a") == 0
    assert [await rig.metric("limpet_in_flight_limit", engine=name) for name in "ab"] == [2, 0]
    b.health = 200
    release.set()
    await asyncio.gather(*held)


async def test_with_one_model_an_alias_waits_for_it(rig):
    release = (await rig.start(1, max_in_flight=1)).engines[0].hold()
    held = [rig.post_soon(chat(model="an alias")) for _ in range(3)]
    await rig.until_metric(WAITING, 2, model="m")
    release.set()
    await asyncio.gather(*held)
