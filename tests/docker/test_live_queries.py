"""The dashboard and the alerts, on a real Prometheus that scrapes two routers."""

import asyncio
import json
import math
import shutil
from itertools import islice
from pathlib import Path

import pytest
import yaml

from tests.bodies import chat, image
from tests.docker.prometheus import scraping
from tests.router.rig import ADMIN_KEY, Rig
from tests.router.test_accounts import report_usage
from tests.router.test_hit_rates import built_in, vllm_tokens
from tests.waiting import until

DASHBOARD = Path(__file__).parents[2] / "docker" / "grafana" / "dashboards" / "limpet.json"
QUERIES = {
    (panel["title"], target["legendFormat"]): target["expr"].replace("$__rate_interval", "5m")
    for panel in json.loads(DASHBOARD.read_text())["panels"]
    for target in panel.get("targets", ())
}
SCALER = yaml.safe_load((DASHBOARD.parents[2] / "kubernetes/keda/scaled-object.yaml").read_text())
TRIGGERS = {
    trigger["name"]: trigger["metadata"]["query"].replace("Qwen/Qwen2.5-VL-7B-Instruct", "m")
    for trigger in SCALER["spec"]["triggers"]
}

pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")


def report(engine, hits, queries, started=1):
    """Engine b is a built-in one, and the others are vLLM, with a different rate in each cache."""
    cached, tokens = 80 * hits, 100 * queries
    if engine.name == "b":
        engine.metrics = (
            f"{built_in(hits, queries, started)}"
            f"limpet_engine_prefix_cache_hits_total {cached}\n"
            f"limpet_engine_prefix_cache_queries_total {tokens}\n"
        )
    else:
        engine.metrics = vllm_tokens(cached, tokens, mm=(hits, queries), prefix=(0, tokens))


@pytest.fixture
async def fleet(tmp_path):
    """Both routers have engines a and b. Only the first has c."""
    async with Rig() as first, Rig() as second:
        first.engines = [await first.new_engine(name) for name in "abc"]
        second.engines = first.engines[:2]
        for engine in first.engines:
            report(engine, 0, 0)
        routers = [
            await rig.new_router(admin_key=ADMIN_KEY, max_in_flight=1) for rig in (first, second)
        ]
        async with scraping(routers, tmp_path) as prometheus:
            yield first, second, prometheus


async def settle(prometheus, expression):
    """Waits for it to hold, and then for a few scrapes, since `rate` extrapolates at the edges."""
    await prometheus.until(f"count_over_time(({expression})[1m:200ms]) >= 4")


async def count_hits_across_a_restart(rig, prometheus):
    """In the end a has had 90 hits in 100 lookups, b 50 in 100, and c none in 200."""
    a, b, c = rig.engines
    await settle(prometheus, 'count(limpet_cache_queries_total{cache="mm"}) == 5')
    report(a, 90, 100), report(b, 40, 60), report(c, 0, 200)
    await prometheus.until('sum(limpet_cache_queries_total{cache="mm"}) == 520')
    report(b, 10, 40, started=2)
    await settle(prometheus, 'sum(limpet_cache_queries_total{cache="mm"}) == 600')


async def send_good_and_bad_requests(rig):
    for engine in rig.engines:
        report_usage(engine)
        assert (await rig.post(chat(next(rig.images_at_home_on(engine))))).status == 200
    a = rig.engines[0]
    for status, outcome in [(400, 400), (503, 200)]:
        a.fail_with(status)
        assert (await rig.post(chat(next(rig.images_at_home_on(a))))).status == outcome
    a.answer = a.ok


async def firing(prometheus):
    series = (await prometheus.get("alerts"))["alerts"]
    return {each["labels"]["alertname"]: each["annotations"]["summary"] for each in series}


async def is_quiet(prometheus):
    return not await firing(prometheus)


async def until_firing(prometheus, name):
    async def summary():
        return (await firing(prometheus)).get(name)

    return await until(summary)


async def test_the_dashboard_and_the_alerts_tell_the_truth(fleet):
    """One story, because Prometheus takes 5 s to begin scraping."""
    first, second, prometheus = fleet
    a, b, c = first.engines

    async def panel(title, legend=None, by=None):
        return await prometheus.query(QUERIES[title, legend or title], by)

    async def panel_shows(title, expected):
        await prometheus.shows(QUERIES[title, title], expected)

    async def engines_show(title, expected):
        await prometheus.shows(QUERIES[title, "{{engine}}"], expected, "engine")

    for requests in (9, 18):  # a series needs two samples that differ to have a rate
        for rig in (first, second):
            await send_good_and_bad_requests(rig)
        await prometheus.until(f"sum(limpet_requests_total) == {requests}")
    await count_hits_across_a_restart(first, prometheus)

    for name, expression in QUERIES.items():
        values = (await prometheus.until(expression)).values()
        assert all(map(math.isfinite, values)), name

    def about(value):
        return pytest.approx(value, rel=0.05)

    # Adding the routers up would give 280 in 600.
    true_rate, saved = 140 / 400, "Prompt tokens not computed"
    await panel_shows(saved, about({0: 0.8 * true_rate}))
    for title, overall, by_engine in [
        (f"{saved}, by engine", 0.8 * true_rate, {"a": 0.72, "b": 0.4, "c": 0}),
        ("Prefix cache hits (save prefill)", 40 / 400, {"a": 0, "b": 0.4, "c": 0}),
        ("Encoder cache hits (save the vision encoder)", 0.5, {"b": 0.5}),
        ("Processor cache hits (save CPU work only)", 0.3, {"a": 0.9, "c": 0}),
    ]:
        await prometheus.shows(QUERIES[title, "fleet"], about({0: overall}))
        await engines_show(title, about(by_engine))
    lookups = await panel("Image lookups", "{{engine}}", "engine")
    assert lookups["c"] == pytest.approx(2 * lookups["a"], rel=0.15)
    await panel_shows("Engines up", {0: 3})
    await panel_shows("Server errors", {0: 0})
    await until(lambda: is_quiet(prometheus))
    prompt, cached = [
        await panel(f"{kind} tokens by client", "{{client}}, {{model}}", "model")
        for kind in ("Prompt", "Cached")
    ]
    assert cached["m"] / prompt["m"] == about(64 / 90)
    for query in TRIGGERS.values():
        await prometheus.shows(query, {0: 0})

    # Load and queues add up over the routers.
    releases = [engine.hold() for engine in first.engines]
    held = [first.post_soon(chat(image(seed))) for seed in range(103)]
    held += [second.post_soon(chat(image(seed))) for seed in range(5)]
    await prometheus.until(f"{QUERIES['Queued', 'Queued']} == 103")
    await engines_show("Load", {"a": 2, "b": 2, "c": 1})
    assert "requests wait in router 127.0.0.1" in await until_firing(
        prometheus, "LimpetQueueGrowing"
    )
    # The autoscaler counts each engine once and each queue, and sees nothing during a pause.
    await prometheus.shows(TRIGGERS["full-engines"], {0: 3})
    await prometheus.shows(TRIGGERS["waiting-requests"], {0: 103})
    with_unread = TRIGGERS["waiting-requests"].replace(
        "limpet_buffer_waiting_requests", "limpet_buffer_waiting_requests + 50"
    )
    await prometheus.shows(with_unread, pytest.approx({0: 203}))  # 50 more on each router
    pausing = asyncio.create_task(second.admin("POST", "pause"))
    await prometheus.until("limpet_paused == 1")
    for query in TRIGGERS.values():
        await prometheus.shows(query, {})
    for release in releases:
        release.set()
    await pausing
    await second.admin("POST", "resume")
    await asyncio.gather(*held)

    await first.admin("POST", "engines/c/drain")
    b.kill()
    await prometheus.until("count(limpet_engine_healthy == 0) == 3")
    await engines_show("Health", {"a": 2, "b": 0, "c": 1})
    assert "Engine b is down" in await until_firing(prometheus, "LimpetEngineDown")
    assert await prometheus.query('ALERTS{engine="c"}') == {}

    recorded = 'cache:limpet_gpu_hit_ratio:rate5m{cache="prefix"}'
    await prometheus.until(f"count_over_time({recorded}[1m]) >= 10")  # a past to fall from
    await prometheus.shows(recorded, about({0: 0.8 * true_rate}))
    images = 'cache:limpet_cache_hit_ratio:rate5m{cache="mm"}'
    await prometheus.shows(images, about({0: true_rate}))
    report(a, 90, 100_000)
    assert "prompt tokens not computed" in await until_firing(prometheus, "LimpetHitRateCollapsed")

    await first.admin("POST", "engines/c/resume")
    a.fail_with(500)
    for content in islice(first.images_at_home_on(a), 10):
        await first.post(chat(content))
    await prometheus.until(f"{QUERIES['Ejections', '{{engine}}']} > 0")
    for engine in (a, c):
        engine.fail_with(404)
    for _ in range(40):  # enough to outnumber those that were lately served
        await asyncio.gather(*(first.post(chat()) for _ in range(4)))
    assert "Most requests for m fail" in await until_firing(prometheus, "LimpetModelFailing")
    a.kill(), c.kill()
    assert "no engine" in await until_firing(prometheus, "LimpetNoEngineUp")

    await second.aclose()
    assert "cannot reach 127.0.0.1" in await until_firing(prometheus, "LimpetRouterDown")
