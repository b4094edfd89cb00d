"""A log that is blocked or full holds up no request, no start and no exit."""

import json
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from limpet.router.telemetry.log_writer import LogWriter, dropped_lines
from tests.cli.process import LIMPET, Server, environment, eventually, get
from tests.ports import free_port
from tests.scraping import total
from tests.waiting import PATIENCE

ROUTE = ["route", "--admin-key", "admin", "--api-key", "key"]


@pytest.fixture
def full_pipe():
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with suppress(BlockingIOError):
        while True:
            os.write(write_end, b"\n" * 4096)
    os.set_blocking(write_end, True)
    with open(read_end, "rb") as reader, open(write_end, "wb", buffering=0) as writer:
        yield reader, writer


@contextmanager
def serving_into(pipe, *arguments):
    command = [LIMPET, *arguments, "--port", str(port := free_port())]
    process = subprocess.Popen(command, env=environment(), stdout=pipe, stderr=pipe)
    try:
        yield f"http://127.0.0.1:{port}"
        process.terminate()
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        process.wait()


def log_a_request(url):
    assert get(f"{url}/v1/chat/completions")[0] == 401


def test_route_serves_and_exits_with_both_streams_full(full_pipe):
    with serving_into(full_pipe[1], *ROUTE, "--access-log", "-") as url:
        eventually(lambda: get(f"{url}/health")[0] == 200)
        log_a_request(url)


def test_up_serves_and_exits_with_both_streams_full(full_pipe, stand_in_vllm):
    stand_in_vllm.write_text(
        stand_in_vllm.read_text().replace("    main()", "    print('a', flush=True); main()")
    )
    flags = ["--backend", "vllm", "-dp", "1", "--health-interval", "0.1"]
    with serving_into(full_pipe[1], "up", "m", *flags) as url:
        eventually(lambda: get(f"{url}/ready")[0] == 200)


def test_a_fifo_that_nobody_reads_stops_neither_the_start_nor_the_exit(tmp_path):
    os.mkfifo(fifo := tmp_path / "log")
    with Server(*ROUTE, "--access-log", fifo) as router:
        router.wait_for(lambda: get(f"{router.url}/health")[0] == 200, PATIENCE)
        log_a_request(router.url)
        assert router.stop() == 0
        assert "The access log lacks 1 requests" in router.output


def test_a_fifos_reader_gets_every_line_before_the_end(tmp_path):
    os.mkfifo(fifo := tmp_path / "log")
    with Server(*ROUTE, "--access-log", fifo) as router, fifo.open() as reader:
        router.wait_for(lambda: get(f"{router.url}/health")[0] == 200, PATIENCE)
        for _ in range(2):
            log_a_request(router.url)
            assert json.loads(reader.readline())["status"] == 401


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
def test_a_full_disk_leaves_whole_lines_and_counts_the_rest(tmp_path):
    with Server(*ROUTE, "--access-log", file := tmp_path / "log") as router:
        router.wait_for(lambda: get(f"{router.url}/health")[0] == 200, PATIENCE)
        resource.prlimit(router.process.pid, resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
        for _ in range(10):
            log_a_request(router.url)

        def is_each_written_or_counted():
            dropped = total(get(f"{router.url}/metrics")[1], "limpet_dropped_log_lines_total")
            return dropped and dropped + file.read_text().count("\n") == 10

        router.wait_for(is_each_written_or_counted, PATIENCE)
        assert {json.loads(line)["status"] for line in file.read_text().splitlines()} == {401}


@pytest.mark.parametrize("is_blocking", [True, False])
def test_lines_past_the_bound_are_counted_and_reported_once_the_pipe_clears(
    full_pipe, caplog, is_blocking
):
    (reader, pipe), before = full_pipe, dropped_lines["stderr"]
    os.set_blocking(pipe.fileno(), is_blocking)
    writer = LogWriter("stderr", lambda: pipe, most_held=100)
    writer.start()
    for _ in range(1000):
        writer.put(b"a line\n")
    dropped = dropped_lines["stderr"] - before
    assert dropped > 900
    assert "lacks" not in caplog.text
    with ThreadPoolExecutor() as threads:
        written = threads.submit(reader.read)
        eventually(lambda: f"The stderr log lacks {dropped} lines" in caplog.text)
        writer.close()
        assert written.result().count(b"a line\n") == 1000 - dropped
