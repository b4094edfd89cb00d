"""`limpet bench sharing`, at sizes that take seconds."""

import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from limpet.tools.bench.placement.gpu_stand_in import Visit
from limpet.tools.bench.placement.prompts import Piece, request_of
from limpet.tools.bench.sharing.results import Share
from limpet.tools.bench.sharing.settings import SharingSettings
from limpet.tools.bench.sharing.setups import Setup
from limpet.tools.bench.sharing.stand_ins import play_questions
from limpet.tools.bench.sharing.window import Window
from tests.cli.process import LIMPET, environment, eventually, is_running, run

SMALL = "--clients=20 --seconds=30 --speed=30"


@pytest.fixture
def bench(tmp_path):
    def bench(flags, *more, **variables):
        file = tmp_path / "results.json"
        result = run("bench", "sharing", *flags.split(), *more, "--json-file", file, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout, json.loads(file.read_text())["runs"]

    return bench


def test_every_question_is_timed_and_the_batch_is_compared_with_the_flood(bench):
    table, (flood, header) = bench(f"{SMALL} --case=flood --case=header")
    assert table.startswith("Simulated engines")
    for each in (flood, header):
        assert (len(each["first_tokens"]), each["failures"]) == (15, 0)
        assert 0 < each["p50_first_token"] <= each["p90_first_token"] <= each["max_first_token"]
    assert header["of_flood"] == header["batch_rate"] / flood["batch_rate"]
    assert f"{header['p90_first_token']:.2f} s" in table


def test_named_clients_are_served_and_two_equal_ones_are_counted_apart(bench):
    _, (config, *equal) = bench(f"{SMALL} --case=config --case=equal-small")
    assert (len(config["first_tokens"]), config["failures"]) == (15, 0)
    assert [(each["setup"], each["failures"]) for each in equal] == [("flood", 0), ("named", 0)]
    for each in equal:
        assert (each["many"]["sockets"], each["few"]["sockets"]) == (10, 1)
        assert each["many"]["running"] > 1 >= each["few"]["running"] > 0


async def test_a_refused_request_counts_as_a_failure_and_not_as_an_answer():
    setup = Setup("keyless", ["--api-key=b"], batch_headers={"Authorization": "Bearer b"})
    played = await play_questions(setup, 1, SharingSettings(clients=1, seconds=5, speed=30))
    assert played.first_tokens == []
    assert ["401" in cause for cause in played.failures] == [True] * 3


def test_a_share_counts_only_what_lies_in_the_window():
    request = request_of([Piece("page", 90, "image")], 10, is_streamed=False)
    visits = [
        Visit(request, sent=0, received=1, first_token=2, ended=9, end_seen=9),
        Visit(request, sent=0, received=11, first_token=13, ended=18, end_seen=18),
        Visit(request, sent=10, received=10, first_token=14, ended=25, end_seen=25),
        Visit(request, sent=17),  # it is still in a router
    ]
    assert Window(10, 20).share(3, visits) == Share(
        3, tokens_per_second=10, running=1.1, time_waiting=0.6, time_waiting_in_router=0.3
    )
    assert Window(10, 20).rate(visits) == 0.1


def test_real_engines_get_real_pages_and_none_twice(bench, tmp_path):
    program = tmp_path / "vllm"
    source = Path(__file__).with_name("stand_in_vllm.py").read_text()
    program.write_text(f"#!{sys.executable}\n{source}")
    program.chmod(0o755)
    table, (*runs, apart) = bench(
        "--clients=2 --seconds=0.6 --question-interval=0.25",
        *("--case=flood", "--case=header", "--case=apart"),
        "--up=--backend vllm eye -dp 1",
        PATH=f"{tmp_path}:/usr/bin:/bin",
        RECORDS=str(tmp_path),
        VLLM_MEDIA_CONNECTOR="http",  # The stand-in cannot load the media guard.
        CUDA_VISIBLE_DEVICES="3",
    )
    assert table.startswith("Real engines")
    figures = [(each["case"], len(each["first_tokens"]), each["failures"]) for each in runs]
    assert figures == [("flood", 3, 0), ("header", 3, 0)]
    (log,) = tmp_path.glob("*.log")
    pages = [json.loads(line)[1] for line in log.read_text().splitlines()[1:-42]]  # less `apart`
    waits = apart["first_tokens"]
    assert list(waits["page"]) == list(waits["text"]) == ["new", "another's", "its own"]
    assert len(set(pages)) == len(pages) >= 2 * (2 + 3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_no_router_outlives_the_benchmark(how):
    def routers():
        found = Path(f"/proc/{bench.pid}/task/{bench.pid}/children").read_text().split()
        return [int(pid) for pid in found if is_router(pid)]

    def is_router(pid):
        program, *arguments = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        return "python" in program and "route" in arguments

    command = [LIMPET, "bench", "sharing", "--case", "queue", "--clients", "4"]
    with subprocess.Popen(command, env=environment()) as bench:
        try:
            started = eventually(routers)
        finally:
            bench.send_signal(how)
    eventually(lambda: not any(map(is_running, started)))


def test_too_few_open_files_are_named_before_the_run():
    result = subprocess.run(
        [LIMPET, "bench", "sharing"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 1
    assert "the limit is 1024" in result.stderr
