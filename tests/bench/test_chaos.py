import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from limpet.tools.bench.chaos.engine import Condition
from limpet.tools.bench.chaos.sick_engines import CASES, measure
from limpet.tools.bench.chaos.tally import Tally
from tests.cli.process import LIMPET, environment, eventually, is_running, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_every_fault_strikes_and_no_promise_is_broken(tmp_path):
    file = tmp_path / "results.json"
    result = run("bench", "chaos", "--requests", 3000, "--clients", 32, "--json-file", file)
    assert result.returncode == 0, result.stdout + result.stderr
    figures = json.loads(file.read_text())
    assert figures["requests"] == sum(figures["outcomes"].values()) >= 3000
    assert len(figures["faults"]) == 19
    assert figures["moved"] > 0
    assert figures["outcomes"]["the client hung up"] > 0
    assert figures["files_not_sent"] > 0
    assert figures["name_misses"] > 0
    assert min(figures["memory"]) > 0


async def test_a_sick_engine_is_measured():
    [case] = (case for case in CASES if case.sickness == Condition.CUTS)
    finding = await measure(replace(case, counted_from=0, per_second=10), 0, tally := Tally(), 20)
    assert 0 < finding.failed < finding.requests / 2
    assert "up" in finding.states
    assert tally.violations == []


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_no_process_outlives_it_though_one_is_stopped(tmp_path, how):
    def children():
        found = Path(f"/proc/{bench.pid}/task/{bench.pid}/children").read_text().split()
        return list(map(int, found)) if len(found) > 1 else None

    command = [LIMPET, "bench", "chaos"]
    with subprocess.Popen(command, env=environment(TMPDIR=str(tmp_path))) as bench:
        try:
            started = eventually(children)
            os.kill(started[0], signal.SIGSTOP)
        finally:
            bench.send_signal(how)
    assert bench.returncode != 0
    eventually(lambda: not any(map(is_running, started)))
    assert how == signal.SIGKILL or not any(tmp_path.iterdir())
