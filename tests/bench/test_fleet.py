import json
import sys
from base64 import b64decode
from io import BytesIO
from pathlib import Path

import av
import pytest
from PIL import Image

from limpet.tools.bench.fleet import traffic
from limpet.tools.bench.fleet.prediction import Predictor
from limpet.tools.bench.fleet.settings import FleetBenchSettings
from limpet.tools.bench.fleet.vllm_dp import Launch, as_one_server
from limpet.tools.replay.calibration import Calibration
from tests.cli.process import run
from tests.cli.vllm_package import TAKES_CONNECTORS, write_vllm_package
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

    def bench(flags, connector="http", **variables):
        up = """--backend vllm eye -dp 2 --policy sticky --mm-processor-kwargs '{"a": 1}'"""
        result = run(
            *("bench", "fleet", "--up", up, "--json-file", file, *flags.split()),
            PATH=f"{tmp_path}:/usr/bin:/bin",
            RECORDS=str(tmp_path),
            VLLM_MEDIA_CONNECTOR=connector,  # By itself, the stand-in cannot load the media guard.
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
    assert [each["differing_logprobs"] for each in runs] == [1, 1, None, None]
    assert "Answers that differ between contenders: 2 of 16" in result.stdout
    assert "differ by over 0.01 between contenders: 2 of 16" in result.stdout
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


def requests_of(case, tag="tag", **sizes):
    settings = FleetBenchSettings(**sizes).for_case(case)
    return traffic.draw_traffic(case, settings, traffic.Files(0, tag)).timed_requests


def file_in(message):
    part = message["content"][0]
    return b64decode(part[part["type"]]["url"].partition(",")[2])


def test_the_question_cases_are_three_orders_of_4_questions_on_each_page():
    in_a_row, shuffled, by_question = (
        [(file_in(message), message["content"][1]["text"]) for [message] in requests]
        for requests in (
            requests_of(case, pages=3) for case in ("in-a-row", "shuffled", "by-question")
        )
    )
    pages = list(dict(in_a_row))
    assert [pages.index(page) for page, _ in in_a_row] == [number // 4 for number in range(12)]
    assert [pages.index(page) for page, _ in by_question] == [0, 1, 2] * 4
    assert len(set(in_a_row)) == len(set(by_question)) == 12
    assert shuffled != in_a_row
    assert sorted(shuffled) == sorted(in_a_row)
    settings = FleetBenchSettings()
    assert (settings.for_case("shuffled").clients, settings.for_case("long").clients) == (6, 4)
    assert FleetBenchSettings(clients=4).for_case("shuffled").clients == 4


def test_a_clip_is_44_seconds_of_h264_at_a_usual_bit_rate():
    [[message]] = requests_of("unique-clips", clips=1)
    with av.open(BytesIO(file_in(message))) as clip:
        [video] = clip.streams
        codec = video.codec_context
        assert (codec.name, codec.width, codec.height, video.frames) == ("h264", 640, 480, 1320)
        assert clip.duration == 44 * av.time_base
        assert 500_000 < clip.bit_rate < 1_500_000


def test_an_agent_adds_a_screenshot_on_each_turn_and_a_tag_changes_no_pixel():
    first, second = requests_of("agents", agents=1, turns=2)
    assert second[: len(first)] == first
    retagged, _ = requests_of("agents", "another", agents=1, turns=2)
    files = [file_in(request[-1]) for request in (first, second, retagged)]
    assert len(set(files)) == 3
    old, new, same = (Image.open(BytesIO(file)) for file in files)
    assert new.size == (1920, 1080)
    assert new.tobytes() != old.tobytes() == same.tobytes()


def test_clips_copies_and_agents_are_compared_with_the_best_peer(bench_on_vllm):
    result, runs = bench_on_vllm(
        "--case clips --case copies --case many-agents --clips 1 --questions 3 "
        "--agents 6 --turns 1 --contender send-whole --contender batch --contender vllm-dp"
    )
    assert result.returncode == 0, result.stderr
    figures = [(each["case"], each["requests"], each["differing_logprobs"]) for each in runs[:4]]
    assert figures == [("clips", 3, 0), ("clips", 3, 0), ("copies", 3, 0), ("many-agents", 6, 0)]
    own, peer = runs[0], runs[4]
    assert len(own["ratios_to_best_peer"]) == 3
    for figure, ratio in own["ratios_to_best_peer"].items():
        assert ratio == own[figure] / peer[figure] > 0
    assert runs[3]["kv_demand"] == 3


@pytest.mark.parametrize(("owner", "differing"), [("vllm", 1), ("another", None)])
def test_engines_that_cannot_be_reset_get_new_files(bench_on_vllm, owner, differing):
    """The stand-in answers by a file's bytes, so its answer differs wherever it is compared."""
    flags = "--case in-a-row --pages 1 --questions 1 --contender round-robin --contender vllm-dp"
    _, runs = bench_on_vllm(flags, NO_RESET="1", OWNER=owner)
    assert [each["differing_answers"] for each in runs] == [differing, None]
    assert (runs[0]["file_seed"] == runs[1]["file_seed"]) == (owner == "vllm")


def test_many_agents_that_fit_are_no_measurement(bench_on_vllm):
    flags = "--case agents --case many-agents --agents 1 --turns 2 --contender round-robin"
    result, [agents] = bench_on_vllm(flags)
    assert (agents["requests"], agents["kv_demand"]) == (2, 0.5)
    assert result.returncode == 1
    assert "fill only 50% of the KV caches" in result.stderr


def test_a_job_runs_through_both_batch_commands_with_the_same_answers(bench_on_vllm, tmp_path):
    write_vllm_package(packages := tmp_path / "packages", "0.35.0", TAKES_CONNECTORS)
    contenders = "--contender sticky --contender batch --contender vllm-run-batch"
    result, (in_order, *jobs) = bench_on_vllm(
        f"--case by-question --pages 2 {contenders}", connector="limpet", PYTHONPATH=str(packages)
    )
    assert result.returncode == 0, result.stderr
    figures = [(job["contender"], job["requests"], job["differing_answers"]) for job in jobs]
    assert figures == [("batch", 8, 0), ("vllm-run-batch", 8, 0)]
    ratio = jobs[0]["requests_per_second"] / in_order["requests_per_second"]
    assert jobs[0]["ratio_to_sticky"] == ratio


def test_a_prediction_leaves_out_the_pass_that_fills_the_caches():
    predictor = Predictor({"usual": Calibration()}, engines=2)
    for case in ("repeats", "unique"):
        predictor.predict(case, FleetBenchSettings(pages=8, requests=8, clients=2))
    rates = predictor.rates
    assert rates["usual", "repeats", "sticky"] > 2 * rates["usual", "unique", "sticky"]


def test_a_prediction_follows_the_engines_speed_and_the_router():
    slow = Calibration(Calibration().profile.faster(0.5))
    predictor = Predictor({"usual": Calibration(), "slow": slow}, engines=2)
    predictor.predict("agents", FleetBenchSettings(agents=2, turns=6))
    rates = predictor.rates
    assert rates["usual", "agents", "sticky"] > rates["usual", "agents", "plain"]
    assert rates["usual", "agents", "sticky"] == pytest.approx(
        2 * rates["slow", "agents", "sticky"]
    )
