import json
import os
import sys

import pytest

from tests.cli.process import run

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


def test_every_figure_is_measured(tmp_path):
    """With nothing but the system's programs on the PATH, so that no peer slows the run."""
    file = tmp_path / "results.json"
    quickly = ("--seconds", 0.1, "--rounds", 1, "--json-file", file)
    result = run("bench", "overhead", *quickly, PATH=os.defpath)
    assert result.returncode == 0, result.stderr
    figures = json.loads(file.read_text())
    costs = figures["cpu_seconds"]["sticky"]
    assert 0 < costs["text only"] < costs["8 MB image"]
    assert costs["stream event"] > 0
    assert all(body["longest_stall_seconds"] > 0 for body in figures["large_bodies"].values())
    assert figures["request_cpu_seconds_by_engines"]["256"] > 0
    assert all(cost > 0 for cost in figures["named_clients_cpu_seconds"].values())
    for load in ("a new image", "a repeat"):
        assert min(figures["sent_once_cpu_seconds"][load].values()) > 0
    assert min(figures["list_seconds"]["/v1/completions"].values()) > 0
    assert figures["batch_api"]["Batch API"]["job_seconds"] > 0
    assert "Choosing among 256 engines" in result.stdout


def test_one_case_runs_alone(tmp_path):
    file = tmp_path / "results.json"
    result = run("bench", "overhead", "--case", "growth", "--rounds", 1, "--json-file", file)
    assert result.returncode == 0, result.stderr
    assert list(json.loads(file.read_text())) == ["growth_cpu_seconds"]
