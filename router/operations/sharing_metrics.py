"""The metrics by client and by model, built from plain counts at each scrape."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .model_load import ModelLoad
from .usage_ledger import Totals, UsageLedger

_MEANINGS = {  # of each field of `Totals`
    "requests": "Finished requests.",
    "wait_seconds": "Their time spent waiting for an engine.",
    "prompt_tokens": "By the usage in replies, the cached ones included.",
    "cached_tokens": "Prompt tokens that came from a cache.",
    "output_tokens": "By the usage in replies.",
    "replies_without_usage": "Answers whose tokens are missing from these counts.",
}


def client_metrics(ledger: UsageLedger) -> Iterator[Metric]:
    # Prometheus sees no increase up to a series' first sample, so each starts at 0.
    accounts = ledger.used() | dict.fromkeys(ledger.unused(), Totals())
    for name, meaning in _MEANINGS.items():
        family = CounterMetricFamily(f"limpet_client_{name}", meaning, labels=["client", "model"])
        for account, totals in accounts.items():
            family.add_metric(account, getattr(totals, name))
        yield family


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
