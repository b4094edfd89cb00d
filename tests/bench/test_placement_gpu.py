"""`limpet bench placement` on GPU engines: workloads, traces, scores and the live stand-in."""

import gzip
import json
from types import SimpleNamespace

import aiohttp
import pytest

from limpet.router.dialects.metrics import Exposition
from limpet.tools.bench.contenders import BenchError
from limpet.tools.bench.placement.comparison import compare
from limpet.tools.bench.placement.gpu_stand_in import ID_HEADER, GpuStandIn, Visit
from limpet.tools.bench.placement.prompts import Piece, body_of, request_of
from limpet.tools.bench.placement.scaled_clock import ScaledClock
from limpet.tools.bench.placement.score import Score
from limpet.tools.bench.placement.settings import PlacementSettings
from limpet.tools.bench.placement.traces import read_trace
from limpet.tools.simulator.gpu_engine import GpuEngine
from limpet.tools.simulator.world import Timing
from tests.cli.process import run

LINES = '{"t": 0, "blocks": [1, 2]}\n{"t": 1.5, "images": ["é"], "out_tokens": 7}\n'


def results(**flags):
    return compare(PlacementSettings(routers=[1], **flags))


def test_the_table_gives_limpets_lead_over_the_best_rival(tmp_path):
    file = tmp_path / "results.json"
    flags = ["--workload=mixed", "--workload=chats", "--requests=150", "--routers=2"]
    result = run("bench", "placement", *flags, "--json-file", file)
    assert result.stdout.startswith("Simulated"), result.stderr
    runs = json.loads(file.read_text())["runs"]
    assert [one["contender"] for one in runs] == ["sticky", "least-loaded", "lmetric", "llm-d"] * 2
    ours, *waits = (one["p90_wait"] for one in runs[:4])
    assert runs[0]["lead"] == pytest.approx(min(waits) / ours)
    ours, *rates = (one["requests_per_second"] for one in runs[4:])
    assert runs[4]["lead"] == pytest.approx(ours / max(rates))
    assert f"{runs[4]['lead']:.2f}x" in result.stdout


def test_a_score_leaves_out_the_warm_up_and_the_tail():
    engines = [SimpleNamespace(hits=1, queries=4)]
    waits = [Timing(0, 5, 5 + wait) for wait in [99] * 5 + list(range(1, 11))]
    assert Score.of(waits, engines, is_timed=True) == Score(9, None, 0.25)
    ends = [Timing(0, 0, 0, end) for end in [0, 1, *(50 + n / 2 for n in range(17)), 999]]
    assert Score.of(ends, engines, is_timed=False) == Score(None, 2, 0.25)
    with pytest.raises(BenchError, match="too few"):
        Score.of(ends[:1], engines, is_timed=False)


def test_timed_load_keeps_pace_with_the_engines():
    flags = {"workload": ["mixed"], "requests": 200, "contender": ["lmetric"]}
    (usual,), (fast,) = results(**flags), results(**flags, engine_speed=8)
    assert fast.score.p90_wait == pytest.approx(usual.score.p90_wait / 8)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(LINES.encode()),
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.strip().encode("utf-16"),
        json.dumps(list(map(json.loads, LINES.splitlines())), indent=2).encode(),
    ],
    ids=["gzip", "windows", "utf-16", "array"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    first, second = read_trace(tmp_path / "trace")
    assert (first.blocks, second.t, second.images, second.out_tokens) == ([1, 2], 1.5, ["é"], 7)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES + '\n{"t": 2, "blo', "line 4: it is not JSON"),
        (LINES + '{"t": 2, "in_tokens": -1}', "line 3: in_tokens"),
        (LINES + '{"in_tokens": 5}', "line 3: either every request has a time"),
        (LINES + '{"t": 1e9, "in_tokens": 5}', "must be in seconds"),
        ('{"hash_ids": [1]}', "line 1: it has none of"),
        ("\n", "no requests"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, content, cause):
    (tmp_path / "trace").write_text(content)
    with pytest.raises(BenchError, match=cause):
        read_trace(tmp_path / "trace")


def test_a_trace_may_count_from_any_time(tmp_path):
    for start in (0, 1_700_000_000):
        lines = (json.dumps({"t": start + n, "in_tokens": 9000}) for n in range(20))
        (tmp_path / str(start)).write_text("\n".join(lines))
    zero, epoch = results(trace=list(tmp_path.iterdir()), contender=["lmetric"])
    assert zero.score == epoch.score


@pytest.mark.parametrize("workload", ["chats", "llmd"])
def test_a_live_run_agrees_with_the_simulation(workload):
    """On one engine with little load, so that no order of arrival can change the figures."""
    flags = {"workload": [workload], "engines": 1, "requests": 20, "clients": 1}
    simulated, *_ = results(**flags)
    live, rival, *_ = results(**flags, live=True, speed=50)
    assert live.score.cached_share == simulated.score.cached_share > 0
    assert live.overhead.delay > 0
    assert live.lead_at_equal_delay > live.lead
    assert rival.overhead is None


async def test_the_stand_in_speaks_as_vllm_does():
    pieces = [Piece("page", 1000, "image")]
    visit = Visit(request_of(pieces, 3, is_streamed=False))
    async with (
        GpuStandIn(clock := ScaledClock(100), GpuEngine(clock), {"7": visit}) as engine,
        aiohttp.ClientSession(engine.url, headers={ID_HEADER: "7"}) as http,
    ):

        async def ask(**fields):
            async with http.post("/v1/chat/completions", data=body_of(pieces, **fields)) as reply:
                return await reply.text()

        assert json.loads(await ask())["usage"]["prompt_tokens"] == 1000
        assert visit.first_token - visit.received == pytest.approx(0.08)
        assert "usage" not in await ask(stream=True)
        assert "usage" in await ask(stream=True, stream_options={"include_usage": True})
        async with http.get("/metrics") as reply:
            reading = Exposition(await reply.read()).reading()
    assert (reading.kind, reading.running, reading.waiting, reading.kv_usage) == ("vllm", 0, 0, 0)
    assert reading.kv_tokens == 720_000
    assert (reading.counts["cached_tokens"], reading.counts["prompt_tokens"]) == (2000, 3000)


def test_overload_compares_the_default_queue_with_one_that_keeps_order(tmp_path):
    file = tmp_path / "results.json"
    result = run("bench", "placement", "--overload", "--requests=100", "--json-file", file)
    assert result.stdout.startswith("Simulated"), result.stderr
    runs = {one["case"]: one for one in json.loads(file.read_text())["runs"]}
    assert runs["128 agents"]["default"] == runs["128 agents"]["in_order"]  # So few all fit.
    assert runs["a flood"]["default"]["cached_share"] > 0.5
