import json

import pytest

from tests.cli.process import run


def bench(tmp_path, arguments):
    file = tmp_path / "results.json"
    result = run("bench", "placement", "--json-file", file, *arguments.split())
    assert result.returncode == 0, result.stderr
    runs = json.loads(file.read_text())["runs"]
    return result.stdout, {(one["shape"], one["contender"], one["routers"]): one for one in runs}


def test_sticky_keeps_its_share_of_a_pooled_caches_hits(tmp_path):
    """On the simulated clock, so this is exact and no test of speed."""
    floors = dict.fromkeys(["docqa", "zipf", "logo_page", "page_logo"], (0.95, 0.95))
    floors |= dict.fromkeys(["shuffled", "chat", "agent"], (0.95, 0.9))
    floors |= dict.fromkeys(["rag", "rollouts"], (0.9, 0.9))
    table, runs = bench(
        tmp_path, "--requests 2500 --contender sticky --shape " + " --shape ".join(floors)
    )
    assert table.startswith("Simulated")
    for shape, (one, four) in floors.items():
        assert runs[shape, "sticky", 1]["share_of_pooled"] >= one, shape
        assert runs[shape, "sticky", 4]["share_of_pooled"] >= four, shape


def test_sticky_keeps_up_with_round_robin_where_it_cannot_help(tmp_path):
    _, runs = bench(
        tmp_path,
        "--shape unique --shape hot --contender sticky --contender round-robin",
    )
    rates = {name: one["requests_per_second"] for name, one in runs.items()}
    for shape in ("unique", "hot"):
        assert rates[shape, "sticky", 1] >= 0.96 * rates[shape, "round-robin", 1]
        assert rates[shape, "sticky", 4] >= 0.92 * rates[shape, "round-robin", 4]


def test_live_routers_get_the_hits_that_the_simulation_does(tmp_path):
    small = "--shape chat --contender sticky --routers 2 --clients 2 --requests 60"
    _, simulated = bench(tmp_path, small)
    _, live = bench(tmp_path, f"{small} --live --speed 50")
    key = ("chat", "sticky", 2)
    assert live[key]["hit_rate"] == simulated[key]["hit_rate"] > 0.5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--shape docqa+nope", "not one of"),
        ("--contender smg", "--live"),
        ("--contender lmetric", "needs --workload"),
        ("--workload ocr --shape hot", "--shape cannot go with"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    result = run("bench", "placement", *arguments.split())
    assert result.returncode != 0
    assert cause in result.stderr
