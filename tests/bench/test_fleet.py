import json

from tests.cli.process import run
from tests.engine.tiny_model import save_tiny_model


def test_real_engines_hit_when_pages_repeat_and_only_then(tmp_path):
    """Counts, not speed: with one client, every request goes where its policy first says."""
    up = f"--model {save_tiny_model(tmp_path / 'model')} --engines 2 --device cpu"
    file, picture = tmp_path / "results.json", tmp_path / "results.png"
    small = "--pages 5 --requests 8 --clients 1 --contender sticky --contender round-robin"
    outputs = ("--json-file", file, "--plot-file", picture)
    result = run("bench", "fleet", "--up", up, *small.split(), *outputs)
    assert result.returncode == 0, result.stderr

    runs = json.loads(file.read_text())["runs"]
    hits = {(each["case"], each["contender"]): each["image_hit_rate"] for each in runs}
    assert hits["repeats", "sticky"] == hits["long", "sticky"] == 1
    assert 0 < hits["repeats", "round-robin"] < 1
    assert hits["unique", "sticky"] == hits["unique", "round-robin"] == 0
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_an_engine_that_is_not_there_is_named():
    result = run("bench", "fleet", "--engine", "127.0.0.1:1")
    assert result.returncode == 1
    assert result.stderr.startswith("limpet: cannot talk to an engine")
