"""The engines' own cache counters, as the router reports them."""

import shutil
import subprocess
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from limpet.router.sliding_counter import WINDOW, SlidingCounter
from tests.bodies import chat, image
from tests.router.rig import ADMIN_KEY
from tests.waiting import until


def built_in(hits, queries, started=1):
    return (
        f"limpet_engine_mm_cache_hits_total {hits}.0\n"
        f"limpet_engine_mm_cache_queries_total {queries}.0\n"
        f"process_start_time_seconds {started}.5\n"
    )


def vllm_tokens(cached, prompt, mm=(0, 0), prefix=(0, 0)):
    counters = {
        "prompt_tokens_cached": cached,
        "prompt_tokens": prompt,
        **dict(zip(("mm_cache_hits", "mm_cache_queries"), mm, strict=True)),
        **dict(zip(("prefix_cache_hits", "prefix_cache_queries"), prefix, strict=True)),
    }
    return "".join(f'vllm:{name}_total{{engine="0"}} {n}.0\n' for name, n in counters.items())


def vllm(*ranks):
    lines = ["# HELP vllm:prefix_cache_hits_total Prefix cache hits."]
    for rank, (hits, queries) in enumerate(ranks):
        labels = f'{{engine="{rank}",model_name="a \\"b\\" {{c}} 7"}}'
        lines += [
            f"vllm:prefix_cache_hits_total{labels} {hits:e}",
            f"vllm:prefix_cache_queries_total{labels} {queries:e}",
            f"vllm:prefix_cache_hits_created{labels} 1.7e+09",
            f"vllm:external_prefix_cache_hits_total{labels} 999.0",
            f"vllm:mm_cache_hits_total{labels} NaN",
        ]
    return "\n".join(lines)


async def status(rig, **options):
    return await (await rig.client.get("/status.json", **options)).json()


async def until_first_read(rig, engines=1):
    async def has_all():
        text = await (await rig.client.get("/metrics")).text()
        return text.count('limpet_cache_hits_total{cache="mm"') == engines

    await until(has_all)
    assert await rig.metric("limpet_cache_queries_total") == 0


async def test_rates_by_engine_and_for_the_fleet(rig):
    rig.engines = [await rig.new_engine(name, metrics=built_in(0, 100)) for name in "ab"]
    rig.engines.append(await rig.new_engine("silent"))
    await rig.new_router()
    await until_first_read(rig, 2)
    assert (await status(rig))["hit_rate"] == {"mm": None, "prefix": None}

    rig.engines[0].metrics, rig.engines[1].metrics = built_in(30, 130), built_in(0, 110)
    await rig.until_metric("limpet_fleet_cache_hit_ratio", 0.75, cache="mm")
    assert await rig.metric("limpet_cache_hit_ratio", engine="a", cache="mm") == 1
    document = await status(rig)
    assert document["hit_rate"]["mm"] == 0.75
    assert [engine["hit_rate"]["mm"] for engine in document["engines"]] == [1, 0, None]


async def test_an_engine_with_its_cache_off_lowers_the_share_and_one_that_cannot_tell_does_not(rig):
    on, off, old = rig.engines = [
        await rig.new_engine("on", metrics=vllm_tokens(0, 0)),
        await rig.new_engine("off", metrics=vllm_tokens(0, 0)),
        await rig.new_engine("old", metrics=vllm((0, 0))),
    ]
    await rig.new_router()
    await until_first_read(rig, 3)
    on.metrics, off.metrics = vllm_tokens(90, 100, prefix=(90, 100)), vllm_tokens(0, 200)
    old.metrics = vllm((900, 1000)) + '\nvllm:prompt_tokens_total{engine="0"} 500'
    await rig.until_metric("limpet_cache_queries_total", 1100)
    await rig.until_metric("limpet_prompt_tokens_total", 300)

    assert await rig.metric("limpet_cached_prompt_tokens_total") == 90
    assert await rig.metric("limpet_fleet_cached_prompt_ratio") == 0.3
    assert await rig.metric("limpet_cached_prompt_ratio", engine="on") == 0.9
    document = await status(rig)
    assert document["prompt_tokens"] == {"total": 300, "cached": 90, "cached_share": 0.3}
    assert document["hit_rate"]["prefix"] == 0.9
    tokens = [engine["prompt_tokens"] for engine in document["engines"]]
    assert [each and each["cached_share"] for each in tokens] == [0.9, 0, None]


async def test_encoder_hits_and_processor_hits_are_kept_apart(rig):
    own, stock = rig.engines = [
        await rig.new_engine("own", metrics=built_in(0, 0)),
        await rig.new_engine("stock", metrics=vllm_tokens(0, 0)),
    ]
    await rig.new_router()
    await until_first_read(rig, 2)
    own.metrics, stock.metrics = built_in(1, 4), vllm_tokens(0, 0, mm=(4, 4))
    await rig.until_metric("limpet_cache_queries_total", 8)
    document = await status(rig)
    rates = {name: cache["hit_rate"] for name, cache in document["caches"].items()}
    assert rates == {"prefix": None, "encoder": 0.25, "processor": 1}
    kinds = [(engine["kind"], engine["mm_cache"]) for engine in document["engines"]]
    assert kinds == [("limpet", "encoder"), ("vllm", "processor")]
    assert await rig.metric("limpet_engine_info", engine="stock", mm_cache="processor") == 1


async def test_an_engine_with_no_cache_counters_has_no_series_of_them(rig):
    rig.engines = [await rig.new_engine("e0", metrics="llamacpp:prompt_tokens_total 7")]
    await rig.new_router()
    await rig.until_metric("limpet_engine_info", 1, kind="llama.cpp")
    lines = (await (await rig.client.get("/metrics")).text()).splitlines()
    assert [line for line in lines if line.startswith(("limpet_cache", "limpet_prompt"))] == []


async def test_metrics_are_found_where_nim_serves_them(rig):
    async def metrics(request):
        return web.Response(text=vllm_tokens(0, 0))

    async def models(request):
        return web.json_response({"data": [{"id": "m"}]})

    app = web.Application()
    app.add_routes([web.get("/v1/metrics", metrics), web.get("/v1/models", models)])
    async with TestServer(app) as nim:
        await rig.new_router(healthy=1, engine=[f"{nim.host}:{nim.port}"])
        await rig.until_metric("limpet_engine_info", 1, kind="vllm")


@pytest.mark.parametrize(
    ("after", "hits", "queries"),
    [
        (built_in(9, 20), 4, 10),
        (built_in(1, 2), 1, 2),
        (built_in(1, 20), 1, 20),
        (built_in(9, 20, started=2), 9, 20),
    ],
    ids=["no restart", "both fell", "one fell", "it has already counted past the old values"],
)
async def test_totals_are_right_across_a_restart(rig, after, hits, queries):
    [engine] = rig.engines = [await rig.new_engine("e0", metrics=built_in(5, 10))]
    await rig.new_router()
    await until_first_read(rig)
    engine.kill()
    await rig.until_healthy(0)
    engine.metrics = after
    await engine.start()
    await rig.until_metric("limpet_cache_queries_total", queries)
    assert await rig.metric("limpet_cache_hits_total") == hits


@pytest.mark.parametrize(("ranks", "hits"), [(None, {"v": 4e6}), (2, {"v@0": 1e6, "v@1": 3e6})])
async def test_vllms_counters_by_rank(rig, ranks, hits):
    rig.engines = [await rig.new_engine("v", metrics=vllm((0, 0), (0, 0)))]
    await rig.new_router(healthy=len(hits), data_parallel_size=ranks, admin_key=ADMIN_KEY)
    await until_first_read(rig, len(hits))
    rig.engines[0].metrics = vllm((1e6, 2e6), (3e6, 4e6))
    await rig.until_metric("limpet_cache_queries_total", 6e6, cache="prefix")
    assert {name: await rig.metric("limpet_cache_hits_total", engine=name) for name in hits} == hits
    await rig.admin("DELETE", "engines/v")
    await rig.until_metric("limpet_cache_queries_total", 0)


def test_old_counts_leave_the_window(monkeypatch):
    recent = SlidingCounter()
    for now in (0, 200, WINDOW + 1):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        recent.add("hits", now + 1)
    assert recent.totals() == {"hits": 201 + WINDOW + 2}


async def test_the_status_needs_a_key_and_counts_decisions(rig):
    await rig.start(2, api_key=["client"], admin_key=ADMIN_KEY)
    for body in (chat(image(1)), chat(image(2)), chat()):
        await rig.post(body, headers={"x-api-key": "client"})
    assert (await rig.client.get("/status.json")).status == 401
    for key in ("client", ADMIN_KEY):
        document = await status(rig, headers={"x-api-key": key})
        assert document["decisions"] == {"home": 2, "conversation": 1}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
async def test_promtool_finds_no_fault(rig):
    [engine] = rig.engines = [await rig.new_engine('a "b" \\', metrics=vllm_tokens(0, 0))]
    await rig.new_router()
    await until_first_read(rig)
    engine.metrics = vllm_tokens(1, 2, mm=(1, 1))
    await rig.post(chat(image(1)))
    await rig.until_metric("limpet_fleet_cache_hit_ratio", 1)
    check_metrics(await (await rig.client.get("/metrics")).text())


def check_metrics(text):
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
