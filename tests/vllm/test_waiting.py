"""What the router makes of real vLLM's gauges: a full engine, and a sleeping one."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest

from tests.cli.process import Server, eventually
from tests.vllm.fleets import QUESTION, SEATS, ask, engine_of, metric, picture

PAGES = 9 * SEATS


@pytest.fixture
def engine(up):
    return up.engine_url("engine-0")


def test_a_question_behind_a_job_waits_only_for_what_is_already_running(engine):
    ended, low = [], {"x-limpet-priority": "low"}

    def read_page(number):
        ask(url, picture(f"{time.time()} {number}"), QUESTION, tokens=16, extra_headers=low)
        ended.append(number)

    def has_arrived():
        counts = ("limpet_queued_requests", "limpet_in_flight_requests")
        return sum(metric(url, name) for name in counts) + len(ended) >= PAGES

    with Server("route", "--engine", engine) as router, ThreadPoolExecutor(PAGES) as job:
        url = router.wait_until_ready().url
        pages = job.map(read_page, range(PAGES))
        eventually(has_arrived)
        # With a priority of its own, so that vLLM's scheduler does not let it pass.
        ask(url, picture("a question"), QUESTION, tokens=1, extra_headers={"X-Vllm-Priority": "1"})
        waited_for = len(ended)
        list(pages)
    assert waited_for <= PAGES / 3


def test_a_sleeping_engine_is_sent_nothing_and_strands_nothing(up, engine):
    def engines_of(seeds):
        with ThreadPoolExecutor(4) as clients:
            replies = clients.map(lambda seed: ask(up.url, picture(seed), QUESTION), seeds)
            return set(map(engine_of, replies))

    urlopen(f"{engine}/sleep?level=0", b"").close()
    try:
        assert engines_of(range(8)) == {"engine-1"}  # some went before the router knew
        assert metric(up.url, "limpet_engine_healthy", engine="engine-0") == 0
        sent = metric(up.url, "limpet_decisions_total", engine="engine-0")
        assert engines_of(range(8)) == {"engine-1"}
        assert metric(up.url, "limpet_decisions_total", engine="engine-0") == sent
    finally:
        urlopen(f"{engine}/wake_up", b"").close()
    eventually(lambda: "engine-0" in engines_of(range(8)))
