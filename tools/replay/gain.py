"""Compares Limpet with a plain balancer on the same requests, and says which means saved what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from limpet.tools.reporting.statistics import percentile

from .job import OPEN_PER_ENGINE, plan, sample
from .playing import LIMPET, PLAIN_BALANCER, Run
from .prompts import count_sliding_windows, put_images_first
from .records import Request
from .scenario import Scenario
from .workload import Senders

# Each adds one of Limpet's means to the one before, so the differences add up to the whole saving.
_MEANS = {
    "placement": LIMPET._replace(in_order=True, sends_names=False),
    "order": LIMPET._replace(sends_names=False),
    "names": LIMPET,
}


@dataclass(frozen=True)
class Outcome:
    """One router's simulated figures, over all fleets."""

    gpu_seconds: float  # on prompts: no router changes how many tokens the answers have
    api_cpu_seconds: float
    cached_share: float  # of prompt tokens
    p90_wait_seconds: float  # for a first token
    is_overloaded: bool
    imbalance: float  # the busiest engines' GPU-seconds over the mean
    re_encoding_seconds: float


@dataclass(frozen=True)
class Saving:
    """How much less work there is than behind a plain balancer. It may be negative."""

    gpu_seconds: float
    api_cpu_seconds: float


@dataclass(frozen=True)
class Gain:
    """Limpet against least-loaded, on the same requests and engines."""

    requests: int
    repeated_share: float  # of prompt tokens: what an endless cache would hit
    sliding_share: float  # of requests: those that have dropped an earlier turn's image
    least_loaded: Outcome
    sticky: Outcome
    image_first: Outcome | None  # under sticky, if images repeat after text that differs
    batch: Outcome | None  # as `limpet batch` would send them, unless some come from a log
    is_reordered: bool  # whether that is another order than the file's
    is_decoding_measured: bool  # Otherwise the API servers' figures rest on usual times.
    saved_by: dict[str, Saving]  # in all the input, even if only a stretch of it was simulated

    @property
    def gpu_seconds_saved(self) -> float:
        return self.least_loaded.gpu_seconds - self.sticky.gpu_seconds


def measure_gain(scenarios: Sequence[Scenario], on_progress: Callable[[float], None]) -> Gain:
    """`on_progress` is told each further share of the work that is done."""
    steps = []
    for router in (PLAIN_BALANCER, *_MEANS.values()):
        steps.append([scenario.play(router) for scenario in scenarios])
        on_progress(0.2)
    blind, *_, sticky = steps
    reordered = list(map(_with_images_first, scenarios, sticky))
    on_progress(0.1)

    # A log's requests came when their senders wanted them, so nobody could have sorted them.
    is_job = not any(request.stay for each in scenarios for request in each.fleet.requests)
    plans = [plan(scenario.fleet.requests) for scenario in scenarios] if is_job else []
    as_job = list(map(_play_job, scenarios, plans, blind))
    on_progress(0.1)

    requests = sum(len(scenario.stretch) for scenario in scenarios)
    return Gain(
        requests=requests,
        repeated_share=1 - sum(r.distinct_tokens for r in blind) / sum(r.tokens for r in blind),
        sliding_share=sum(count_sliding_windows(each.stretch) for each in scenarios) / requests,
        least_loaded=_add_up(blind),
        sticky=_add_up(sticky),
        image_first=None if reordered == sticky else _add_up(reordered),
        batch=_add_up(as_job) if is_job else None,
        is_reordered=any(
            p != each.fleet.requests for p, each in zip(plans, scenarios, strict=False)
        ),
        is_decoding_measured=all(each.is_decoding_measured for each in scenarios),
        saved_by={
            means: _saving(scenarios, without, runs)
            for means, without, runs in zip(_MEANS, steps, steps[1:], strict=False)
        },
    )


def _with_images_first(scenario: Scenario, as_given: Run) -> Run:
    moved = put_images_first(scenario.stretch)
    return replace(scenario, stretch=moved).play(LIMPET) if moved else as_given


def _play_job(scenario: Scenario, planned: Sequence[Request], like: Run) -> Run:
    """A sample of a long job is not the other rows' requests, so it is scaled to their tokens."""
    senders = Senders({}, OPEN_PER_ENGINE * len(scenario.fleet.engines))
    stretch = sample(planned, len(scenario.stretch))
    run = replace(scenario, stretch=stretch, senders=senders).play(LIMPET)
    scale = like.tokens / run.tokens
    return replace(
        run,
        work=[seconds * scale for seconds in run.work],
        cpu_seconds=run.cpu_seconds * scale,
        hits=round(run.hits * scale),
        tokens=like.tokens,
        re_encoding_seconds=run.re_encoding_seconds * scale,
    )


def _saving(scenarios: Sequence[Scenario], without: Sequence[Run], runs: Sequence[Run]) -> Saving:
    gpu_seconds = 0.0
    cpu_seconds = 0.0
    for scenario, before, after in zip(scenarios, without, runs, strict=True):
        scale = len(scenario.fleet.requests) / len(scenario.stretch)
        gpu_seconds += scale * (sum(before.work) - sum(after.work))
        cpu_seconds += scale * (before.cpu_seconds - after.cpu_seconds)
    return Saving(gpu_seconds, cpu_seconds)


def _add_up(runs: Sequence[Run]) -> Outcome:
    work = sum(sum(run.work) for run in runs)
    return Outcome(
        gpu_seconds=work,
        api_cpu_seconds=sum(run.cpu_seconds for run in runs),
        cached_share=sum(run.hits for run in runs) / sum(run.tokens for run in runs),
        p90_wait_seconds=percentile([wait for run in runs for wait in run.waits], 90),
        is_overloaded=any(run.is_overloaded for run in runs),
        imbalance=sum(max(run.work) * len(run.work) for run in runs) / work,
        re_encoding_seconds=sum(run.re_encoding_seconds for run in runs),
    )
