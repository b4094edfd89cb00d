import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from limpet.tools.bench.fleet import traffic
from limpet.tools.bench.fleet.settings import FleetBenchSettings
from limpet.tools.bench.fleet.vllm_dp import Launch, as_one_server
from tests.cli.process import run
from tests.engine.tiny_model import save_tiny_model


def test_real_engines_hit_when_pages_repeat_and_only_then(tmp_path):
    """Counts, not speed: with one client, every request goes where its policy first says."""
    up = f"--model {save_tiny_model(tmp_path / 'model')} --engines 2 --device cpu"
    file, picture = tmp_path / "results.json", tmp_path / "results.png"
    small = "--pages 5 --requests 8 --clients 1 --contender sticky --contender round-robin"
    outputs = ("--case", "repeats", "--case", "unique", "--json-file", file, "--plot-file", picture)
    result = run("bench", "fleet", "--up", up, *small.split(), *outputs)
    assert result.returncode == 0, result.stderr

    runs = json.loads(file.read_text())["runs"]
    hits = {(each["case"], each["contender"]): each["image_hit_rate"] for each in runs}
    assert hits["repeats", "sticky"] == 1
    assert 0 < hits["repeats", "round-robin"] < 1
    assert hits["unique", "sticky"] == hits["unique", "round-robin"] == 0
    assert all(each["cached_prompt_share"] > 0 for each in runs if each["case"] == "repeats")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_an_engine_that_is_not_there_is_named():
    result = run("bench", "fleet", "--engine", "127.0.0.1:1")
    assert result.returncode == 1
    assert result.stderr.startswith("limpet: cannot talk to an engine")


@pytest.fixture
def bench_on_vllm(tmp_path):
    """Runs the benchmark on a stand-in `vllm`, and returns the process and the runs in its JSON."""
    program, file = tmp_path / "vllm", tmp_path / "results.json"
    source = Path(__file__).with_name("stand_in_vllm.py").read_text()
    program.write_text(f"#!{sys.executable}\n{source}")
    program.chmod(0o755)

    def bench(flags, **variables):
        up = """--backend vllm eye -dp 2 --policy sticky --mm-processor-kwargs '{"a": 1}'"""
        result = run(
            *("bench", "fleet", "--up", up, "--json-file", file, *flags.split()),
            PATH=f"{tmp_path}:/usr/bin:/bin",
            RECORDS=str(tmp_path),
            CUDA_VISIBLE_DEVICES="3,5",
            **variables,
        )
        assert file.exists(), result.stderr
        return result, json.loads(file.read_text())["runs"]

    return bench


def test_vllm_dp_gets_the_engines_flags_and_requests(bench_on_vllm, tmp_path):
    result, runs = bench_on_vllm(
        "--case in-a-row --case shuffled --pages 2 --clients 1 "
        f"--contender vllm-dp --contender sticky --plot-file {tmp_path}/plot.svg"
    )
    assert result.returncode == 0, result.stderr

    logs = ([*map(json.loads, log.read_text().splitlines())] for log in tmp_path.glob("*.log"))
    servers = {start["gpus"]: (start["arguments"], requests) for start, *requests in logs}
    (flags, first), (_, second), (dp_flags, dp) = servers["3"], servers["5"], servers["3,5"]
    assert dp_flags[:-2] == [*flags[:-2], "--data-parallel-size", "2"]
    assert '{"a": 1}' in dp_flags
    assert {rank for rank, _, text in dp if text == "Hello"} >= {"0", "1"}
    timed = [request for request in dp if request[2] != "Hello"]
    assert sorted(timed, key=str) == sorted((r for r in first + second if r[2] != "Hello"), key=str)
    assert len({page for _, page, _ in timed}) == 4  # each case has its own

    sticky, _, peer, _ = runs
    assert (sticky["cached_prompt_share"], peer["cached_prompt_share"]) == (0.6, 0.4)
    assert peer["engine_shares"] == [0.5, 0.5]
    assert sticky["ratio_to_vllm_dp"] == sticky["requests_per_second"] / peer["requests_per_second"]
    assert [each["differing_answers"] for each in runs] == [1, 1, None, None]
    assert "differ between contenders: 2 of 16" in result.stdout
    assert "vllm-dp" in (tmp_path / "plot.svg").read_text()


def test_every_run_starts_cold_and_a_failure_loses_none(bench_on_vllm):
    result, runs = bench_on_vllm("--case in-a-row --pages 1 --questions 1", DP_FAILS="1")
    assert result.returncode == 1
    assert "vllm serve -dp did not start: no memory for the ranks" in result.stderr
    assert [each["cached_prompt_share"] for each in runs] == [0, 0, 0]
    assert "least-loaded" in result.stdout
    assert "differ between contenders: 0 of 2" in result.stdout


@pytest.mark.parametrize(
    ("flags", "remedy"), [(["--engine", "127.0.0.1:1"], "with --engine"), ([], "in --up")]
)
def test_vllm_dp_needs_vllm_engines_that_the_benchmark_starts(flags, remedy):
    result = run("bench", "fleet", "--contender", "vllm-dp", *flags)
    assert result.returncode == 1
    assert remedy in result.stderr


@pytest.mark.parametrize(
    ("bindings", "joined"), [(("0-1", "2-3"), "0-1|2-3"), (("nobind", "nobind"), "nobind")]
)
def test_cpu_ranks_get_the_engines_cores_and_threads(bindings, joined):
    common, binding = {"OMP_NUM_THREADS": "2"}, "VLLM_CPU_OMP_THREADS_BIND"
    server = as_one_server(
        [
            Launch(["vllm"], {**common, binding: own, "CPU_VISIBLE_MEMORY_NODES": "0"}, cores)
            for own, cores in zip(bindings, ([0, 1], [2, 3]), strict=True)
        ]
    )
    assert server.cores == [0, 1, 2, 3]
    assert server.environment == {**common, binding: joined}


def test_the_question_cases_are_two_orders_of_36_pages_with_4_questions(monkeypatch):
    monkeypatch.setattr(traffic, "page_url", lambda page: page)
    settings = FleetBenchSettings()
    in_a_row, shuffled = (
        traffic.draw_traffic(case, settings.for_case(case), 0) for case in ("in-a-row", "shuffled")
    )
    assert [page for page, _ in in_a_row.timed] == [number // 4 for number in range(144)]
    assert len(set(in_a_row.timed)) == 144
    assert shuffled.timed != in_a_row.timed
    assert Counter(shuffled.timed) == Counter(in_a_row.timed)
    assert in_a_row.first_pass == shuffled.first_pass == []
    assert (settings.for_case("shuffled").clients, settings.for_case("long").clients) == (6, 4)
    assert FleetBenchSettings(clients=4).for_case("shuffled").clients == 4


def test_a_job_runs_through_both_batch_commands_with_the_same_answers(bench_on_vllm):
    contenders = "--contender sticky --contender batch --contender vllm-run-batch"
    result, (in_order, *jobs) = bench_on_vllm(f"--case by-question --pages 2 {contenders}")
    assert result.returncode == 0, result.stderr
    figures = [(job["contender"], job["requests"], job["differing_answers"]) for job in jobs]
    assert figures == [("batch", 8, 0), ("vllm-run-batch", 8, 0)]
    ratio = jobs[0]["requests_per_second"] / in_order["requests_per_second"]
    assert jobs[0]["ratio_to_sticky"] == ratio
