"""The router's condition in a word, and why. The page and `limpet status` only repeat it."""

import time
from collections.abc import Sequence
from enum import StrEnum

from ..fleet.engine import Engine, State
from .outcomes import Tally

# An engine that is loading looks just like a dead one or a mistyped port. Only time tells.
_TIME_TO_START = 30
_DEGRADED_SHARE, _FAILING_SHARE = 0.01, 0.5
_FEWEST_FAILING = 3  # one bad request is all of an idle fleet's traffic


class Verdict(StrEnum):
    """The first of these that applies."""

    STOPPING = "stopping"
    PAUSED = "paused"
    NOT_READY = "not ready"
    FAILING = "failing"
    DEGRADED = "degraded"
    SERVING = "serving"


def judge(
    engines: Sequence[Engine],
    latest: Tally,
    *,
    is_ready: bool,
    is_paused: bool,
    is_stopping: bool,
    config_fault: str | None,
) -> tuple[Verdict, list[str]]:
    """The verdict, and a sentence on each thing that is amiss."""
    if is_stopping:
        return Verdict.STOPPING, ["It is finishing the requests in hand, and will then exit."]

    share = latest.failed_share or 0
    absent = [each for each in engines if each.state is not State.UP and not each.is_drained]
    missed = [each for each in absent if each.has_started or seconds_out(each) > _TIME_TO_START]
    findings: list[tuple[Verdict, str]] = []
    if is_paused:
        findings.append((Verdict.PAUSED, "New requests wait until it is resumed."))
    if not is_ready:
        findings.append((Verdict.NOT_READY, _why_not_ready(engines)))
    if share >= _DEGRADED_SHARE:
        is_failing = share > _FAILING_SHARE and latest.failed >= _FEWEST_FAILING
        cause = f"{latest.failed:,} of the last {latest.served + latest.failed:,} requests failed."
        if latest.served + latest.failed == 1:
            cause = "The last request failed."
        findings.append((Verdict.FAILING if is_failing else Verdict.DEGRADED, cause))
    if config_fault:
        effect = "The config is broken, so its earlier keys and engines are still in force"
        findings.append((Verdict.DEGRADED, f"{effect}: {config_fault}."))
    if absent:
        verdict = Verdict.DEGRADED if missed else Verdict.SERVING
        if len(absent) > 1:
            findings.append((verdict, f"{len(absent)} of {len(engines)} engines are not up."))
        longest = max(missed or absent, key=seconds_out)
        findings.append(
            (verdict, f"{longest.name} is {longest.state}, {describe_outage(longest)}.")
        )
    return (findings[0][0] if findings else Verdict.SERVING), [cause for _, cause in findings]


def seconds_out(engine: Engine) -> float:
    """How long an engine that is not up has been so."""
    return time.monotonic() - engine.since


def describe_outage(engine: Engine) -> str:
    """For how long an engine has not been up, and why."""
    summary = f"not up for {_span(seconds_out(engine))}"
    return f"{summary}: {engine.trouble}" if engine.trouble else summary


def _why_not_ready(engines: Sequence[Engine]) -> str:
    if not engines:
        return "It has no engines."
    if all(engine.is_drained for engine in engines):
        return "Every engine is drained."
    if any(engine.capacity for engine in engines):
        return "It waits for every engine to start."
    return "No engine can serve."


def _span(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
