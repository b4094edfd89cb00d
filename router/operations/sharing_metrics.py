"""The metrics by client and by model, built from plain counts at each scrape."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..clients.viewer import Viewer
from .model_load import ModelLoad
from .usage_ledger import Totals, UsageLedger
from .verdict import Finding, Verdict, gravest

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
