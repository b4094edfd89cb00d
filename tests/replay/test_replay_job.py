"""What replay says of a job's order, and of an input too small to judge."""

from functools import partial

import pytest

from limpet.tools.replay import workload
from tests.bodies import user
from tests.replay.replaying import logged, replay_in


@pytest.fixture
def replay(tmp_path):
    return partial(replay_in, tmp_path, flags="--engines 2")


def asked(page, question):
    image = {"type": "image_url", "image_url": {"url": f"https://a.test/{page}.png"}}
    return {"model": "m", "messages": [user(image, f"Question {question}")], "max_tokens": 1}


def by_question(pages):
    return [asked(page, question) for question in range(4) for page in range(pages)]


def test_a_job_written_question_by_question_is_told_of_its_order(replay):
    written = replay(by_question(60))
    by_page = replay([asked(page, question) for page in range(60) for question in range(4)])
    gain = written.figures["gain"]
    assert gain["batch"]["gpu_seconds"] < 0.7 * gain["sticky"]["gpu_seconds"]
    assert gain["batch"]["gpu_seconds"] == by_page.figures["gain"]["batch"]["gpu_seconds"]
    assert "| limpet batch" in written.out
    assert "gain is in the order" in written.out
    assert "gain is in the order" not in by_page.out
    assert (written.figures["batch_would_help"], by_page.figures["batch_would_help"]) == (1, 0)


def test_a_group_stays_on_one_engine_though_each_question_comes_before_its_image(replay):
    bodies = by_question(60)
    for body in bodies:
        body["messages"][0]["content"].reverse()
    gain = replay(bodies).figures["gain"]
    assert gain["batch"]["re_encoding_seconds"] < 0.2 * gain["sticky"]["re_encoding_seconds"]


def test_repeats_beyond_the_simulated_stretch_still_count(replay, monkeypatch):
    """The stretch has no repeat. Half of the job has none either, and the plan puts that last."""
    monkeypatch.setattr(workload, "MOST_REQUESTS", 2000)
    gain = replay([*(asked(-n, 0) for n in range(1, 3001)), *by_question(750)]).figures["gain"]
    assert gain["sticky"]["cached_share"] < 0.01
    assert gain["batch"]["cached_share"] == pytest.approx(0.75 / 2, abs=0.05)


@pytest.mark.parametrize("bodies", [[], by_question(2)], ids=["alone", "beside bodies"])
def test_a_log_is_not_sorted(replay, bodies):
    result = replay([*(logged(n % 40, n / 10) for n in range(120)), *bodies])
    assert (result.figures["gain"]["batch"], result.figures["batch_would_help"]) == (None, False)
    assert "`limpet batch` has no row" in result.out


@pytest.mark.parametrize(
    ("bodies", "flags", "is_firm"),
    [
        (by_question(9), "--engines 2", False),
        (by_question(9), "--cache-images 16", False),
        ([asked(page, 0) for page in range(36)], "--engines 2", False),
        (by_question(25), "--engines 2", True),
        (by_question(25), "--engines 16", False),
    ],
)
def test_few_requests_get_no_firm_verdict(replay, bodies, flags, is_firm):
    result = replay(bodies, flags=flags)
    assert result.figures["is_firm"] == is_firm
    assert ("Too few requests" in result.out) != is_firm
    assert (" would " in result.figures["verdict"]) == is_firm
