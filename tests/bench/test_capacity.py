import json

from tests.bench.test_overhead import pytestmark as pytestmark
from tests.cli.process import run


def test_every_figure_is_measured(tmp_path):
    file = tmp_path / "results.json"
    small = ("--workers", 2, "--streams", 8, "--tokens", 8, "--engines", 2)
    quickly = ("--seconds", 0.2, "--rounds", 1, "--json-file", file)
    result = run("bench", "capacity", *small, *quickly, PATH="/usr/bin")
    assert result.returncode == 0, result.stderr
    figures = json.loads(file.read_text())
    assert figures["busiest_process_cores"]["one process"] == figures["cores"]["one process"]
    assert 0 < figures["busiest_process_cores"]["workers"] < figures["cores"]["workers"]
    assert min(figures["projected_tokens_per_second"].values()) > 0
    assert list(figures["start_up"]) == ["1", "2", "5"]
