"""What `limpet check` concludes from given measurements."""

from dataclasses import replace
from itertools import product

import pytest

from limpet.tools.check import report
from limpet.tools.check.findings import exit_status
from limpet.tools.check.measurements import (
    AtOnce,
    EngineRecord,
    Later,
    Measurements,
    Routing,
    Sample,
)
from limpet.tools.check.verdicts import judge

QUICK, SLOW = 0.03, 0.2


def samples(seconds, cached=992, tokens=1000):
    each = seconds if isinstance(seconds, tuple) else [seconds] * 3
    return [Sample(one, tokens, cached) for one in each]


def at_once(new=0.4, same=QUICK, question=QUICK, cached=992, tokens=1000):
    opening = None if cached is None else min(cached, 16)
    return AtOnce(
        samples(new, opening, tokens),
        samples(same, cached, tokens),
        samples(question, cached, tokens),
    )


def later(same=QUICK, question=QUICK, fixed=QUICK, cached=992, was_cut_short=False):
    kinds = (samples(seconds, cached) for seconds in (same, question, fixed))
    return Later(20, 20_000, was_cut_short, Sample(0.4, 1000), 16, *kinds)


def engine(name="a", **facts):
    sound = {"model": "m", "owner": "vllm", "version": "0.35.0", "at_once": at_once()}
    return EngineRecord(name, name.partition("@")[0], **sound | facts)


def findings(*engines, routing=None):
    return judge(Measurements(list(engines), routing))


def verdicts(*engines, routing=None):
    return [f"{each.level} {each.code}" for each in findings(*engines, routing=routing)]


UNREPORTED = at_once(cached=None)
NO_SAVING = at_once(same=0.4, question=0.4, cached=None)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, []),
        ({"later": later()}, []),
        ({"cache_hits": {"mm": 6, "prefix": 5000}, "at_once": UNREPORTED}, []),
        ({"cache_hits": {"mm": 0, "prefix": 5000}}, ["fault image-cache"]),
        ({"prefix_caching": False, "at_once": UNREPORTED}, ["fault prefix-cache"]),
        ({"cache_hits": {"prefix": 0}, "at_once": UNREPORTED}, ["fault prefix-cache"]),
        ({"at_once": at_once(cached=0)}, ["fault prefix-cache"]),
        # Only the chat template's opening hit, whatever other clients add to the counter.
        ({"at_once": at_once(cached=16), "cache_hits": {"prefix": 99}}, ["fault prefix-cache"]),
        ({"at_once": at_once(cached=0), "block_size": 1056}, ["warning block-size"]),
        ({"at_once": UNREPORTED}, ["unclear prefix-cache"]),
        ({"at_once": NO_SAVING}, ["unclear timing"]),
        ({"at_once": at_once(0.004, 0.001, 0.003), "later": later()}, ["unclear timing"]),
        ({"at_once": at_once(new=(9, 0.4, 0.4)), "later": later(question=SLOW)}, ["fault encoder"]),
        ({"at_once": at_once(question=SLOW)}, ["fault encoder"]),
        ({"at_once": at_once(question=(SLOW, SLOW, QUICK))}, []),
        ({"at_once": at_once(same=(QUICK, SLOW, QUICK), question=SLOW)}, []),
        ({"later": later(was_cut_short=True)}, ["unclear encoder"]),
        ({"later": later(question=SLOW, was_cut_short=True)}, ["fault encoder"]),
        ({"later": later(0.4, 0.4, 0.4, cached=16)}, ["warning evicted"]),
        ({"later": later(0.4, 0.4, 0.4)}, ["unclear encoder"]),
        ({"at_once": None, "failure": "it cannot be reached"}, ["unchecked request-failed"]),
    ],
)
def test_one_engines_caches(facts, expected):
    assert verdicts(engine(**facts)) == expected


def test_every_pattern_of_slow_later_requests():
    """Noise can slow any of the nine. It passes for the encoder only if it mimics it exactly."""
    patterns = list(product((QUICK, SLOW), repeat=3))
    for same, question, fixed in product(patterns, repeat=3):
        found = verdicts(engine(later=later(same, question, fixed)))
        if SLOW not in question:
            assert found == []
        elif QUICK not in question and (SLOW not in same or SLOW not in fixed):
            assert found == ["fault encoder"]
        else:
            assert found == ["unclear encoder"]


def test_one_stalled_request_is_never_a_fault():
    for stalled in range(18):
        times = [0.4] * 3 + [QUICK] * 15
        times[stalled] += 30
        kinds = [tuple(times[start : start + 3]) for start in range(0, 18, 3)]
        noisy = engine(at_once=at_once(*kinds[:3]), later=later(*kinds[3:]))
        assert verdicts(noisy, engine("b")) in ([], ["unclear encoder"])


@pytest.mark.parametrize(
    ("owner", "version", "start"),
    [
        ("vllm", "0.35.0", "Set --encoder-cache-size to"),
        ("vllm", "1.0.0rc1", "Set --encoder-cache-size to"),
        ("vllm", "0.32.0+cpu", "Raise --max-num-batched-tokens"),
        ("vllm", "0.9.2", "Raise --max-num-batched-tokens"),
        ("vllm", "0.33.1", "Set --encoder-cache-size (vLLM 0.35), or else"),
        ("vllm", "dev", "Set --encoder-cache-size (vLLM 0.35), or else"),
        ("limpet", None, "Raise --mm-cache-gb"),
        ("sglang", None, "Enlarge the engine's cache"),
    ],
)
def test_the_encoders_remedy_fits_the_engine(owner, version, start):
    [found] = findings(engine(owner=owner, version=version, later=later(question=SLOW)))
    assert found.remedy.startswith(start)


@pytest.mark.parametrize(("fixed", "end"), [(0.04, "then took 40 ms."), (SLOW, "did not help.")])
def test_fixed_text_is_advised_only_if_it_helped(fixed, end):
    [found] = findings(engine(later=later(question=SLOW, fixed=fixed)))
    assert found.remedy.endswith(end)


@pytest.mark.parametrize(("given", "actual"), list(product([None, 1, 2, 4], [1, 2, 4])))
def test_every_pair_of_sizes(given, actual):
    names = [f"a@{rank}" for rank in range(given)] if given else ["a"]
    found = findings(*(engine(name, ranks_given=given, ranks_found=actual) for name in names))
    if (given or 1) == actual:
        assert found == []
    else:
        [fault] = found
        assert (fault.level, fault.code, fault.engines) == ("fault", "data-parallel-size", ("a",))
        assert fault.remedy.endswith(f"to {actual}." if actual > 1 else "out --data-parallel-size.")


def test_ranks_that_cannot_be_counted_are_unclear():
    ranks = [engine(f"a@{rank}", ranks_given=2) for rank in range(2)]
    assert verdicts(*ranks) == ["unclear data-parallel-size"]


def test_misses_behind_hidden_ranks_are_not_blamed_on_a_cache():
    scattered = engine(ranks_found=4, at_once=at_once(cached=0))
    assert verdicts(scattered) == ["fault data-parallel-size"]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"model": "n", "at_once": at_once(new=9, tokens=2000)}, ["warning models"]),
        ({"is_left_out": True, "model": "n", "at_once": None}, ["warning models"]),
        ({"at_once": at_once(tokens=2000)}, ["fault prompt-tokens"]),
        ({"max_model_len": 4096}, ["fault max-model-len"]),
        ({"weights": "/other"}, ["warning weights"]),
        ({"version": "0.32.0"}, ["warning versions"]),
        ({"version": None}, []),
        ({"at_once": at_once(new=0.9)}, ["warning speed"]),
        ({"at_once": at_once(new=(0.9, 0.9, 0.7))}, []),
    ],
)
def test_engines_that_differ(facts, expected):
    usual = {"max_model_len": 2048, "weights": "/m"}
    assert verdicts(engine("a", **usual), engine("b", **usual | facts)) == expected


def visit(engines, reason="home"):
    return [Sample(QUICK, 1000, engine=name, reason=reason) for name in engines]


@pytest.mark.parametrize(
    ("routing", "expected"),
    [
        (Routing("sticky", 2, [visit("aaa"), visit("bbb", "spread")]), []),
        (Routing("sticky", 2, [visit("aaa"), visit("aba")]), ["fault routing"]),
        (Routing("sticky", 2, [visit("aab", "spilled"), visit("aba")]), ["fault routing"]),
        (Routing("sticky", 2, [visit("aab", "spilled")]), ["unclear routing"]),
        (Routing("sticky", 2, []), ["unchecked routing"]),
        (Routing("least-loaded", 2, [visit("aaa")]), ["fault routing"]),
        (Routing("round-robin", 1, []), []),
    ],
)
def test_where_repeats_went(routing, expected):
    assert verdicts(engine(), routing=routing) == expected


def test_a_fault_outranks_what_could_not_be_checked():
    off, dead = engine(prefix_caching=False), engine("b", at_once=None, failure="it is down")
    doubtful = engine("c", at_once=NO_SAVING, version="0.1")
    fleets = [[engine(), doubtful], [off], [dead], [dead, off], []]
    assert [exit_status(findings(*fleet)) for fleet in fleets] == [0, 1, 3, 1, 3]


def test_a_large_fleet_gets_one_finding_for_one_cause():
    [found] = findings(*(engine(f"e{n}", prefix_caching=False) for n in range(200)))
    assert len(found.engines) == 200


def test_the_report_gives_each_saving_from_the_best_time():
    tried = engine("b", later=later(question=(0.3, SLOW, 0.25)))
    measured = Measurements([replace(engine(), at_once=at_once(new=0.5)), tried])
    [saving] = report.savings(measured)
    assert saving.title == "m on b, one of 2 engines that take 400 ms to 500 ms for a new image"
    assert saving.rows[0] == ("A new image", "400 ms", "", "2%")
    assert saving.rows[4] == ("A new question, after 20 other images", "200 ms", "50%", "99%")
    assert report.summary(measured, judge(measured)) == (
        "A new question on a known image saves 92% of the wait at once, and 50% of the wait "
        "after other images. 1 fault, with 2 of 2 engines timed."
    )


def test_a_busy_start_does_not_pass_for_a_saving():
    busy = engine(at_once=at_once(new=4), later=later(question=0.4))
    [saving] = report.savings(Measurements([busy]))
    assert (saving.rows[0][1], saving.rows[4][2]) == ("400 ms", "unclear")


def test_noise_is_not_reported_as_a_saving():
    measured = Measurements([engine(at_once=at_once(same=(0.3, 0.5, 0.4), question=0.395))])
    [saving] = report.savings(measured)
    assert [row[2] for row in saving.rows[1:]] == ["unclear", "unclear"]
    assert "saves no clear part of the wait at once." in report.summary(measured, [])
