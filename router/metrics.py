"""What Prometheus sees. No label takes a value from a client."""

from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .fleet import Fleet

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._fleet = fleet
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            "limpet_requests",
            "Finished requests.",
            ["engine", "route", "status"],
            registry=registry,
        )
        self.decisions = Counter(
            "limpet_decisions", "Choices of an engine.", ["engine", "reason"], registry=registry
        )
        self.first_byte = Histogram(
            "limpet_time_to_first_byte_seconds",
            "From a request's arrival to the first byte of the reply's body.",
            ["engine"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "limpet_request_duration_seconds",
            "From a request's arrival to the end of the reply.",
            ["engine"],
            buckets=_SECONDS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        healthy = GaugeMetricFamily(
            "limpet_engine_healthy", "1 while an engine can serve.", labels=["engine"]
        )
        in_flight = GaugeMetricFamily(
            "limpet_in_flight_requests", "Requests that an engine is serving.", labels=["engine"]
        )
        for engine in self._fleet.engines:
            healthy.add_metric([engine.name], engine.healthy)
            in_flight.add_metric([engine.name], engine.in_flight)
        yield from (healthy, in_flight)
