"""Builds `/metrics`. No label takes its value from a request, so the series stay bounded."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import get_args

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ..clients.client import Viewer
from ..clients.usage import UsageLedger, UsageTotals
from ..fleet.engine import Engine, State
from ..http.headers import Priority
from ..scheduler.record import Observer, Request, RetryCause
from ..scheduler.scheduler import Scheduler
from ..sliding_counter import SlidingCounter
from .cache_stats import CACHES, FleetCacheStats, cached_share, hit_rate
from .log_writer import dropped_lines
from .model_health import ModelHealth
from .model_load import ModelLoad, model_loads
from .series import Counters, Histogram, Histograms
from .verdict import Finding, Verdict, gravest

_USAGE_HELP = {  # for each field of `UsageTotals`
    "requests": "Finished requests.",
    "wait_seconds": "Their time spent waiting for an engine.",
    "prompt_tokens": "By the usage in replies, the cached ones included.",
    "cached_tokens": "Prompt tokens that came from a cache.",
    "output_tokens": "By the usage in replies.",
    "replies_without_usage": "Answers whose tokens are missing from these counts.",
}
_NAME_COUNTS = {  # These are fields of `Request`.
    "files_not_sent": "Files that went to the engine by name alone.",
    "bytes_not_sent": "The bytes that this saved.",
    "name_misses": "Requests that went again whole, since the engine lacked a named file.",
}
_TROUBLE = {Verdict.DEGRADED: 1, Verdict.FAILING: 2}


class Metrics(Observer, Collector):
    """Counts what the scheduler reports, and reads the gauges from their owners at each scrape."""

    def __init__(
        self,
        scheduler: Scheduler,
        caches: FleetCacheStats,
        health: ModelHealth,
        usage: UsageLedger,
        config_fault: Callable[[], str | None],
        worker_pids: Callable[[], dict[str, int] | None],
    ) -> None:
        """`worker_pids` gives each worker's process id by name, or None if there are no workers."""
        self.recent_decisions = SlidingCounter()
        self.recent_names = SlidingCounter()  # has the keys of `_NAME_COUNTS`
        self._scheduler = scheduler
        self._fleet = scheduler.fleet
        self._caches = caches
        self._health = health
        self._usage = usage
        self._config_fault = config_fault
        self._worker_pids = worker_pids
        self._engine_names: set[str] = set()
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
        self._names = {name: Counters(name, text, "engine") for name, text in _NAME_COUNTS.items()}
        self._counters = self._decisions, self._retries, self._requests, *self._names.values()
        self._on_fleet_change()
        self._fleet.observers.append(self._on_fleet_change)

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
        self._count_usage(request)
        if request.first_byte_after is not None:
            self._first_byte.series[engine].observe(request.first_byte_after)
        if request.files_not_sent or request.name_misses:
            for name, counters in self._names.items():
                counters.series[engine,] += getattr(request, name)
                self.recent_names.add(name, getattr(request, name))

    def render(self, viewer: Viewer) -> bytes:
        any_wait = Histograms("queue_wait", "Time spent waiting for an engine.")
        any_wait.series[""] = Histogram.merged(self._wait.series.values())
        histograms = self._first_byte, self._duration, any_wait, self._wait
        families: list[Counters | Histograms] = [*self._counters, *histograms]
        counted = "".join(line for family in families for line in family.lines())
        text = counted.encode() + generate_latest(self)
        text += generate_latest(_ClientMetrics(self._usage, viewer))
        self._drop_departed_series()
        return text

    def collect(self) -> Iterator[Metric]:
        queue = self._scheduler.queue
        budget = self._scheduler.budget
        yield self._by_engine(Gauge, "engine_healthy", "1 while it is up.", lambda e: e.healthy)
        yield self._by_engine(Gauge, "engine_drained", "1 while drained.", lambda e: e.is_withdrawn)
        yield self._by_engine(
            Gauge, "engine_asleep", "1 while it sleeps.", lambda e: e.state is State.ASLEEP
        )
        yield self._by_engine(Gauge, "in_flight_requests", "Its load.", lambda e: e.in_flight)
        yield self._by_engine(Gauge, "in_flight_limit", "The most it gets now.", queue.limit_of)
        yield self._by_engine(Counter, "ejections", "Times ejected.", lambda e: e.ejections)
        meaning = "1 while files may go to it by name."
        yield self._by_engine(Gauge, "engine_takes_names", meaning, self._takes_names)
        yield Gauge("limpet_queued_requests", "Waiting for an engine.", self._scheduler.waiting)
        admission = self._scheduler.admission
        yield Gauge("limpet_open_conversations", "Those with room in a KV cache.", admission.open)
        held = len(list(admission.tickets))
        yield Gauge("limpet_waiting_conversations", "Those that wait for such room.", held)
        yield Gauge("limpet_buffered_bytes", "Reserved for request bodies.", budget.in_use)
        yield Gauge("limpet_buffer_waiting_requests", "Waiting to be read.", budget.waiting)
        yield Gauge("limpet_paused", "1 while requests are held.", queue.is_paused)
        meaning = "1 while a broken config or key file leaves the earlier keys in force."
        yield Gauge("limpet_config_broken", meaning, bool(self._config_fault()))
        yield _dropped_lines()
        yield from _process_metrics(self._worker_pids())
        yield from _model_metrics(model_loads(self._scheduler, self._caches))
        yield _trouble_metric(self._health.findings())
        yield from _prompt_metrics(self._caches)
        yield from _cache_metrics(self._caches)

    def _takes_names(self, engine: Engine) -> bool:
        modalities, _ = self._scheduler.sent_files.describe(engine)
        return bool(modalities)

    def _count_usage(self, request: Request) -> None:
        client = request.client.name
        model = request.hints.model if request.hints else None
        totals = self._usage.add_request(client, model, request.queued_for)
        if request.uncached:
            self._usage.uncached[request.uncached].add(client)
        if not request.runs_model:
            return  # A fetched stored response repeats the usage of the request that made it.
        if request.usage:
            totals.add_tokens(request.usage)
        elif request.first_byte_after is not None and request.engine_status == 200:
            totals.replies_without_usage += 1

    def _on_fleet_change(self) -> None:
        self._usage.set_models(self._scheduler.catalog.listed)
        # Prometheus sees no increase in a series that starts at 1, so start the rare ones at 0.
        for name in {engine.name for engine in self._fleet.engines} - self._engine_names:
            self._engine_names.add(name)
            for cause in get_args(RetryCause):
                self._retries.series.setdefault((name, cause), 0)
            for counters in self._names.values():
                counters.series.setdefault((name,), 0)

    def _drop_departed_series(self) -> None:
        """Forgets engines that have left. New pods get new names, so the series would pile up."""
        present = {engine.name for engine in (*self._fleet.engines, *self._fleet.leaving)}
        departed = self._engine_names - present
        if departed:
            for counters in self._counters:
                for labels in [labels for labels in counters.series if labels[0] in departed]:
                    del counters.series[labels]
            for name in departed:
                self._first_byte.series.pop(name, None)
                self._duration.series.pop(name, None)
        self._engine_names = present

    def _by_engine(
        self,
        kind: type[Gauge | Counter],
        name: str,
        meaning: str,
        value: Callable[[Engine], float],
    ) -> Metric:
        family = kind(f"limpet_{name}", meaning, labels=["engine"])
        for engine in self._fleet.engines:
            family.add_metric([engine.name], value(engine))
        return family


def _process_metrics(workers: dict[str, int] | None) -> Iterable[Metric]:
    """With workers, gives each process its own series, since any one of them can fill its core."""
    if workers is None:
        return ProcessCollector(registry=None).collect()
    families: dict[str, Metric] = {}
    for process, pid in {"scheduler": os.getpid(), **workers}.items():
        for each in ProcessCollector(pid=partial(str, pid), registry=None).collect():
            [sample] = each.samples
            empty = Metric(each.name, each.documentation, each.type)
            family = families.setdefault(each.name, empty)
            family.add_sample(sample.name, {"process": process}, sample.value)
    return families.values()


def _dropped_lines() -> Metric:
    meaning = "Lines lost because a log was blocked or could not be written."
    family = Counter("limpet_dropped_log_lines", meaning, labels=["log"])
    for name, count in dropped_lines.items():
        family.add_metric([name], count)
    return family


def _prompt_metrics(caches: FleetCacheStats) -> list[Metric]:
    labels = ["engine"]
    recently = "Share of prompt tokens not computed, over the last 5 minutes."
    tokens = Counter("limpet_prompt_tokens", "By the engine's own count.", labels=labels)
    cached = Counter("limpet_cached_prompt_tokens", "Those it did not compute.", labels=labels)
    shares = Gauge("limpet_cached_prompt_ratio", recently, labels=labels)
    for engine, stats in caches.stats.items():
        if stats.counts_tokens:
            tokens.add_metric([engine.name], stats.total["prompt_tokens"])
            cached.add_metric([engine.name], stats.total["cached_tokens"])
            if (share := cached_share(stats.recent.totals())) is not None:
                shares.add_metric([engine.name], share)
    overall = cached_share(caches.fleet_recent.totals())
    return [tokens, cached, shares, Gauge("limpet_fleet_cached_prompt_ratio", recently, overall)]


def _cache_metrics(caches: FleetCacheStats) -> list[Metric]:
    labels = ["engine", "cache"]
    hits = Counter("limpet_cache_hits", "Hits, by the engine's own count.", labels=labels)
    queries = Counter("limpet_cache_queries", "Lookups, by the engine's own count.", labels=labels)
    rates = Gauge("limpet_cache_hit_ratio", "Over the last 5 minutes.", labels=labels)
    overall = Gauge("limpet_fleet_cache_hit_ratio", "Over the last 5 minutes.", labels=["cache"])
    kinds = Gauge(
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


@dataclass(frozen=True)
class _ClientMetrics(Collector):
    """The series of the clients that one viewer may see."""

    ledger: UsageLedger
    viewer: Viewer

    def collect(self) -> Iterator[Metric]:
        # Prometheus sees no increase up to a series' first sample, so each starts at 0.
        accounts = self.ledger.used() | dict.fromkeys(self.ledger.unused(), UsageTotals())
        for name, meaning in _USAGE_HELP.items():
            labels = ["client", "model"]
            family = Counter(f"limpet_client_{name}", meaning, labels=labels)
            for (client, model), totals in accounts.items():
                if self.viewer.sees(client):
                    family.add_metric([client, model], getattr(totals, name))
            yield family


def _trouble_metric(findings: Mapping[str, list[Finding]]) -> Metric:
    meaning = "By what its clients get: 0 while it serves, 1 if degraded, 2 if failing."
    family = Gauge("limpet_model_trouble", meaning, labels=["model"])
    for model, found in findings.items():
        family.add_metric([model], _TROUBLE.get(gravest(found), 0))
    return family


def _model_metrics(loads: Mapping[str, ModelLoad]) -> list[Metric]:
    labels = ["model"]
    waiting = Gauge(
        "limpet_model_waiting_requests", "Waiting for an engine.", labels=[*labels, "priority"]
    )
    saturation = Gauge("limpet_model_saturation", "1 when its engines are full.", labels=labels)
    engines = Gauge("limpet_model_engines", "Those that are up and not drained.", labels=labels)
    for model, load in loads.items():
        saturation.add_metric([model], load.saturation)
        engines.add_metric([model], load.engines_up)
        for priority, count in load.waiting.items():
            waiting.add_metric([model, priority], count)
    return [waiting, saturation, engines]
