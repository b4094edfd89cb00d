"""What Prometheus sees. No request can add a value to a label."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..clients.client import Viewer
from ..clients.usage import Totals, UsageLedger
from ..fleet.engine import Engine, State
from ..http.headers import Priority
from ..scheduler.record import Observer, Request, RetryCause
from ..scheduler.scheduler import Scheduler
from .cache_stats import CACHES, FleetCacheStats, cached_share, hit_rate
from .log_writer import dropped_lines
from .model_health import ModelHealth
from .model_load import ModelLoad, model_loads
from .series import Counters, Histogram, Histograms
from .sliding_counter import SlidingCounter
from .verdict import Finding, Verdict, gravest


class Metrics(Observer, Collector):
    """Counts what the scheduler reports, and reads the gauges from their owners at each scrape."""

    def __init__(
        self,
        scheduler: Scheduler,
        caches: FleetCacheStats,
        health: ModelHealth,
        config_fault: Callable[[], str | None],
    ) -> None:
        self.workers: Callable[[], dict[str, int]] | None = None  # each one's process id
        self._scheduler = scheduler
        fleet = self._fleet = scheduler.fleet
        self._scheduler = scheduler
        self._queue, self._budget = scheduler.queue, scheduler.budget
        self._caches, self._health, self._config_fault = caches, health, config_fault
        self.recent_decisions = SlidingCounter()
        self.usage = UsageLedger(fleet, scheduler.catalog)
        self._registry = CollectorRegistry()
        self._named: set[str] = set()
        self._decisions = Counters("decisions", "Choices of an engine.", "engine", "reason")
        self._retries = Counters(
            "retries", "Requests taken back from an engine.", "engine", "cause"
        )
        self._requests = Counters("requests", "Finished requests.", "engine", "route", "status")
        self._first_byte = Histograms(
            "time_to_first_byte", "From arrival to the first byte of the reply's body.", "engine"
        )
        self._duration = Histograms(
            "request_duration", "From arrival to the end of the reply.", "engine"
        )
        self._wait = Histograms("priority_wait", "Time spent waiting for an engine.", "priority")
        self._wait.series.update({priority: Histogram() for priority in Priority})
        self._counters = self._decisions, self._retries, self._requests
        self._registry.register(self)
        fleet.observers.append(self._zero_new_series)

    def on_attempt(self, request: Request) -> None:
        self._decisions.series[request.engine, request.reason] += 1
        self.recent_decisions.add(request.reason)

    def on_retry(self, request: Request, cause: RetryCause) -> None:
        self._retries.series[request.engine, cause] += 1

    def on_finish(self, request: Request) -> None:
        engine = request.engine
        self._requests.series[engine, request.route, request.status] += 1
        self._duration.series[engine].observe(request.age)
        self._wait.series[request.priority].observe(request.queued_for)
        self.usage.record(request)
        if request.first_byte_after is not None:
            self._first_byte.series[engine].observe(request.first_byte_after)

    def render(self, viewer: Viewer) -> bytes:
        any_wait = Histograms("queue_wait", "Time spent waiting for an engine.")
        any_wait.series[""] = Histogram.merged(self._wait.series.values())
        families = *self._counters, self._first_byte, self._duration, any_wait, self._wait
        counted = "".join(line for family in families for line in family.lines())
        text = counted.encode() + generate_latest(self._registry)
        text += generate_latest(ClientMetrics(self.usage, viewer))
        self._drop_departed_series()
        return text

    def collect(self) -> Iterator[Metric]:
        gauge, counter, budget = GaugeMetricFamily, CounterMetricFamily, self._budget
        limit_of = self._queue.limit_of
        yield self._by_engine(gauge, "engine_healthy", "1 while it is up.", lambda e: e.healthy)
        yield self._by_engine(gauge, "engine_drained", "1 while drained.", lambda e: e.is_withdrawn)
        yield self._by_engine(
            gauge, "engine_asleep", "1 while it sleeps.", lambda e: e.state is State.ASLEEP
        )
        yield self._by_engine(gauge, "in_flight_requests", "Its load.", lambda e: e.in_flight)
        yield self._by_engine(gauge, "in_flight_limit", "The most it gets now.", limit_of)
        yield self._by_engine(counter, "ejections", "Times ejected.", lambda e: e.ejections)
        yield gauge("limpet_queued_requests", "Waiting for an engine.", self._scheduler.waiting)
        yield gauge("limpet_buffered_bytes", "Reserved for request bodies.", budget.in_use)
        yield gauge("limpet_buffer_waiting_requests", "Waiting to be read.", budget.waiting)
        yield gauge("limpet_paused", "1 while requests are held.", self._queue.is_paused)
        meaning = "1 while a broken config or key file leaves the earlier keys in force."
        yield gauge("limpet_config_broken", meaning, bool(self._config_fault()))
        yield _dropped_lines()
        yield from _process_metrics(self.workers() if self.workers else None)
        yield from model_metrics(model_loads(self._scheduler, self._caches))
        yield trouble_metric(self._health.findings())
        yield from _prompt_metrics(self._caches)
        yield from _cache_metrics(self._caches)

    def _zero_new_series(self) -> None:
        """Prometheus sees no increase in a series that starts at 1, so a first retry would hide."""
        for name in {engine.name for engine in self._fleet.engines} - self._named:
            self._named.add(name)
            for cause in get_args(RetryCause):
                self._retries.series.setdefault((name, cause), 0)

    def _drop_departed_series(self) -> None:
        """Pods get new names, so keeping every engine's series would grow without bound."""
        present = {engine.name for engine in (*self._fleet.engines, *self._fleet.leaving)}
        if departed := self._named - present:
            for counters in self._counters:
                for labels in [labels for labels in counters.series if labels[0] in departed]:
                    del counters.series[labels]
            for name in departed:
                self._first_byte.series.pop(name, None)
                self._duration.series.pop(name, None)
        self._named = present

    def _by_engine(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        meaning: str,
        value: Callable[[Engine], float],
    ) -> Metric:
        family = kind(f"limpet_{name}", meaning, labels=["engine"])
        for engine in self._fleet.engines:
            family.add_metric([engine.name], value(engine))
        return family


def _process_metrics(workers: dict[str, int] | None) -> Iterable[Metric]:
    """With workers, each process has its own series, since any one of them can fill its core."""
    if workers is None:
        return ProcessCollector(registry=None).collect()
    families: dict[str, Metric] = {}
    for process, pid in {"scheduler": os.getpid(), **workers}.items():
        for each in ProcessCollector(pid=partial(str, pid), registry=None).collect():
            empty, [sample] = Metric(each.name, each.documentation, each.type), each.samples
            family = families.setdefault(each.name, empty)
            family.add_sample(sample.name, {"process": process}, sample.value)
    return families.values()


def _dropped_lines() -> Metric:
    meaning = "Lines lost because a log was blocked or could not be written."
    family = CounterMetricFamily("limpet_dropped_log_lines", meaning, labels=["log"])
    for name, count in dropped_lines.items():
        family.add_metric([name], count)
    return family


def _prompt_metrics(caches: FleetCacheStats) -> list[Metric]:
    labels, counter, gauge = ["engine"], CounterMetricFamily, GaugeMetricFamily
    recently = "Share of prompt tokens not computed, over the last 5 minutes."
    tokens = counter("limpet_prompt_tokens", "By the engine's own count.", labels=labels)
    cached = counter("limpet_cached_prompt_tokens", "Those it did not compute.", labels=labels)
    shares = gauge("limpet_cached_prompt_ratio", recently, labels=labels)
    for engine, stats in caches.stats.items():
        if stats.counts_tokens:
            tokens.add_metric([engine.name], stats.total["prompt_tokens"])
            cached.add_metric([engine.name], stats.total["cached_tokens"])
            if (share := cached_share(stats.recent.totals())) is not None:
                shares.add_metric([engine.name], share)
    overall = cached_share(caches.fleet_recent.totals())
    return [tokens, cached, shares, gauge("limpet_fleet_cached_prompt_ratio", recently, overall)]


def _cache_metrics(caches: FleetCacheStats) -> list[Metric]:
    labels, counter, gauge = ["engine", "cache"], CounterMetricFamily, GaugeMetricFamily
    hits = counter("limpet_cache_hits", "Hits, by the engine's own count.", labels=labels)
    queries = counter("limpet_cache_queries", "Lookups, by the engine's own count.", labels=labels)
    rates = gauge("limpet_cache_hit_ratio", "Over the last 5 minutes.", labels=labels)
    overall = gauge("limpet_fleet_cache_hit_ratio", "Over the last 5 minutes.", labels=["cache"])
    kinds = gauge(
        "limpet_engine_info",
        "Its kind, and whether its mm cache is an encoder cache or a processor cache.",
        labels=["engine", "kind", "mm_cache"],
    )
    for engine, stats in caches.stats.items():
        kinds.add_metric([engine.name, stats.latest.kind or "", stats.latest.mm_cache or ""], 1)
        recent = stats.recent.totals()
        for cache in CACHES if stats.caches else ():
            hits.add_metric([engine.name, cache], stats.total[f"{cache}_hits"])
            queries.add_metric([engine.name, cache], stats.total[f"{cache}_queries"])
            if (rate := hit_rate(recent, cache)) is not None:
                rates.add_metric([engine.name, cache], rate)
    for cache in CACHES:
        if (rate := hit_rate(caches.fleet_recent.totals(), cache)) is not None:
            overall.add_metric([cache], rate)
    return [hits, queries, rates, overall, kinds]


# Part: The metrics by client and by model, built from plain counts at each scrape.
_MEANINGS = {  # of each field of `Totals`
    "requests": "Finished requests.",
    "wait_seconds": "Their time spent waiting for an engine.",
    "prompt_tokens": "By the usage in replies, the cached ones included.",
    "cached_tokens": "Prompt tokens that came from a cache.",
    "output_tokens": "By the usage in replies.",
    "replies_without_usage": "Answers whose tokens are missing from these counts.",
}
_TROUBLE = {Verdict.DEGRADED: 1, Verdict.FAILING: 2}


@dataclass(frozen=True)
class ClientMetrics(Collector):
    """The series of the clients that one viewer may see."""

    ledger: UsageLedger
    viewer: Viewer

    def collect(self) -> Iterator[Metric]:
        # Prometheus sees no increase up to a series' first sample, so each starts at 0.
        accounts = self.ledger.used() | dict.fromkeys(self.ledger.unused(), Totals())
        for name, meaning in _MEANINGS.items():
            labels = ["client", "model"]
            family = CounterMetricFamily(f"limpet_client_{name}", meaning, labels=labels)
            for (client, model), totals in accounts.items():
                if self.viewer.sees(client):
                    family.add_metric([client, model], getattr(totals, name))
            yield family


def trouble_metric(findings: Mapping[str, list[Finding]]) -> Metric:
    meaning = "By what its clients get: 0 while it serves, 1 if degraded, 2 if failing."
    family = GaugeMetricFamily("limpet_model_trouble", meaning, labels=["model"])
    for model, found in findings.items():
        family.add_metric([model], _TROUBLE.get(gravest(found), 0))
    return family


def model_metrics(loads: Mapping[str, ModelLoad]) -> list[Metric]:
    gauge, labels = GaugeMetricFamily, ["model"]
    waiting = gauge(
        "limpet_model_waiting_requests", "Waiting for an engine.", labels=[*labels, "priority"]
    )
    saturation = gauge("limpet_model_saturation", "1 when its engines are full.", labels=labels)
    engines = gauge("limpet_model_engines", "Those that are up and not drained.", labels=labels)
    for model, load in loads.items():
        saturation.add_metric([model], load.saturation)
        engines.add_metric([model], load.engines_up)
        for priority, count in load.waiting.items():
            waiting.add_metric([model, priority], count)
    return [waiting, saturation, engines]
