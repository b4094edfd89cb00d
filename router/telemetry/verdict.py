"""The router's condition in a word, and why. The page, the CLI and the alerts only repeat it."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from ..admin.changeover import RolloutProgress
from ..fleet.engine import Engine, State

# An engine that is loading looks just like a dead one or a mistyped port. Only time tells.
_TIME_TO_START = 30
_MOST_MODELS_NAMED = 5


class Verdict(StrEnum):
    """The first of these that applies."""

    STOPPING = "stopping"
    PAUSED = "paused"
    STARTING = "starting"
    NOT_READY = "not ready"
    FAILING = "failing"
    DEGRADED = "degraded"
    ASLEEP = "asleep"
    SERVING = "serving"


class Finding(NamedTuple):
    """A sentence on one thing that is amiss, and the verdict that it alone would give."""

    verdict: Verdict
    cause: str


def judge(
    engines: Sequence[Engine],
    by_model: Mapping[str, list[Finding]],
    models_in_use: Collection[str],
    *,
    started: float,
    is_ready: bool,
    is_stopping: bool,
    refuses_everyone: bool,
    paused_since: float | None,
    config_fault: str | None,
    unapplied_edits: Iterable[str],
    change: RolloutProgress | None,
    discovery_faults: Iterable[str],
) -> tuple[Verdict, list[str]]:
    """The verdict, and its causes with the gravest first."""
    if is_stopping:
        return Verdict.STOPPING, ["It is finishing the requests in hand, and will then exit."]

    now, findings = time.monotonic(), []
    if paused_since is not None:
        cause = f"Paused {span(now - paused_since)} ago. New requests wait until it is resumed."
        findings.append(Finding(Verdict.PAUSED, cause))
    if not is_ready:
        findings.append(_on_readiness(engines, is_new=now - started <= _TIME_TO_START))
    if refuses_everyone:
        findings.append(Finding(Verdict.FAILING, "No client is listed, so every key is refused."))
    findings += _on_models(by_model, models_in_use)
    if config_fault:
        effect = "The config is broken, so its earlier keys and engines are still in force"
        findings.append(Finding(Verdict.DEGRADED, f"{effect}: {config_fault}."))
    findings += (Finding(Verdict.DEGRADED, sentence) for sentence in unapplied_edits)
    findings += (Finding(Verdict.DEGRADED, fault) for fault in discovery_faults)
    findings += [_on_change(change)] if change else []
    findings += _on_engines([engine for engine in engines if not engine.is_withdrawn], len(engines))
    findings.sort(key=_rank)
    return gravest(findings), [cause for _, cause in findings]


def judge_model(engines: Sequence[Engine], findings: list[Finding]) -> Verdict:
    """By its own requests and engines. A pause, say, is the whole router's affair."""
    if engines and not any(engine.is_reachable or engine.holds for engine in engines):
        return Verdict.NOT_READY
    wanted = [engine for engine in engines if not engine.is_withdrawn]
    return gravest(findings + _on_engines(wanted, len(engines)))


def gravest(findings: Iterable[Finding]) -> Verdict:
    return min(findings, key=_rank, default=Finding(Verdict.SERVING, "")).verdict


def is_missed(engine: Engine) -> bool:
    """Whether it ought to be up, and is not."""
    if engine.is_withdrawn or engine.state in (State.UP, State.ASLEEP, State.LEAVING):
        return False
    return engine.has_started or seconds_out(engine) > _TIME_TO_START


def seconds_out(engine: Engine) -> float:
    """How long an engine that is not up has been so."""
    return time.monotonic() - engine.since


def describe_outage(engine: Engine) -> str:
    """For how long an engine has not been up, and why."""
    summary = f"not up for {span(seconds_out(engine))}"
    return f"{summary}: {engine.trouble}" if engine.trouble else summary


def span(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _rank(finding: Finding) -> int:
    return list(Verdict).index(finding.verdict)


def _on_readiness(engines: Sequence[Engine], *, is_new: bool) -> Finding:
    if not engines:
        return Finding(Verdict.STARTING if is_new else Verdict.NOT_READY, "It has no engines.")
    if all(engine.is_drained for engine in engines):
        return Finding(Verdict.NOT_READY, "Every engine is drained.")
    if not any(map(is_missed, engines)):
        return Finding(Verdict.STARTING, "It waits for its engines to start.")
    if any(engine.capacity for engine in engines):
        return Finding(Verdict.NOT_READY, "It waits for every engine to start.")
    return Finding(Verdict.NOT_READY, "No engine can serve.")


def _on_change(change: RolloutProgress) -> Finding:
    if change.state == "waiting":
        cause = "An edit of the config waits, since it would lose the trained weights."
        return Finding(Verdict.DEGRADED, f"{cause} To accept that, run: {change.command}")
    step = f"{change.done} of {counted(change.total, 'engine')} done"
    step += f", and now {change.engine}" if change.engine else ""
    if change.state == "rolling":
        return Finding(Verdict.SERVING, f"An edit of the config is taking effect: {step}.")
    effect = f"is being undone ({step})" if change.state == "undoing" else "is not in force"
    return Finding(Verdict.DEGRADED, f"An edit of the config {effect}: {change.cause}.")


def _on_models(by_model: Mapping[str, list[Finding]], in_use: Collection[str]) -> list[Finding]:
    """A model that fails only degrades a fleet in which another is serving."""
    troubled = sorted(filter(None, by_model.values()), key=lambda each: min(map(_rank, each)))
    findings = [finding for each in troubled[:_MOST_MODELS_NAMED] for finding in each]
    if rest := troubled[_MOST_MODELS_NAMED:]:
        cause = f"Not shown: {counted(len(rest), 'more model')}."
        findings.append(Finding(Verdict.SERVING, cause))
    if all(gravest(by_model[model]) is Verdict.FAILING for model in in_use):
        return findings
    return [
        Finding(Verdict.DEGRADED if verdict is Verdict.FAILING else verdict, cause)
        for verdict, cause in findings
    ]


def _on_engines(wanted: Sequence[Engine], total: int) -> list[Finding]:
    findings = []
    if absent := [each for each in wanted if each.state not in (State.UP, State.ASLEEP)]:
        missed = list(filter(is_missed, absent))
        verdict = Verdict.DEGRADED if missed else Verdict.SERVING
        if len(absent) > 1:
            findings.append(Finding(verdict, f"{len(absent)} of {total} engines are not up."))
        longest = max(missed or absent, key=seconds_out)
        cause = f"{longest.name} is {longest.state}, {describe_outage(longest)}."
        findings.append(Finding(verdict, cause))
    if paused := [engine for engine in wanted if engine.is_paused]:
        models = sorted({name for each in paused if each.listing for name in each.listing.bases})
        names = ", ".join(models[:_MOST_MODELS_NAMED]) or "a model"
        cause = (
            f"Requests for {names} wait, since it is paused on {counted(len(paused), 'engine')}."
        )
        findings.append(
            Finding(Verdict.PAUSED if len(paused) == len(wanted) else Verdict.SERVING, cause)
        )
    if asleep := sum(engine.state is State.ASLEEP for engine in wanted):
        cause = f"{counted(asleep, 'engine')} {'is' if asleep == 1 else 'are'} asleep."
        if any(engine.capacity for engine in wanted):
            findings.append(Finding(Verdict.SERVING, cause))
        else:
            findings.append(Finding(Verdict.ASLEEP, f"{cause} Requests wait until one wakes."))
    return findings
