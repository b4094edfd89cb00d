"""Turns measurements into findings, with no I/O and no clock."""

from collections.abc import Iterator

from .cache_verdicts import judge_caches
from .findings import Finding, Level, exit_status, merge, some_of
from .fleet_verdicts import judge_likeness, judge_ranks, judge_routing
from .measurements import Measurements


def judge(measured: Measurements) -> list[Finding]:
    findings = list(_findings(measured))
    if not exit_status(findings) and not any(engine.at_once for engine in measured.engines):
        findings.append(Finding(Level.UNCHECKED, "no-engines", "No engine could be timed."))
    return merge(findings)


def _findings(measured: Measurements) -> Iterator[Finding]:
    engines = [engine for engine in measured.engines if not engine.is_left_out]
    left_out = tuple(engine.name for engine in measured.engines if engine.is_left_out)
    if not engines:
        others = some_of(sorted({str(engine.model) for engine in measured.engines}))
        message = f"No engine lists that model. Try {others}." if others else "There is no engine."
        yield Finding(Level.UNCHECKED, "no-engines", message)
        return
    if left_out:
        yield Finding(Level.WARNING, "models", "It does not list that model.", engines=left_out)
    if measured.routing:
        yield from judge_routing(measured.routing)
    yield from judge_ranks(engines)
    for engine in engines:
        if engine.failure:
            message = f"The check could not finish: {engine.failure}."
            yield Finding(Level.UNCHECKED, "request-failed", message, engines=(engine.name,))
        yield from judge_caches(engine)
    yield from judge_likeness(engines)
