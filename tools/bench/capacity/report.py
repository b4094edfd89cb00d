"""Prints each case's table, and returns its figures for the JSON file."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil
from statistics import median

from limpet.tools.reporting.statistics import percentile
from limpet.tools.reporting.tables import cell, print_table

from .load import Window
from .start_up import ADAPTERS, StartUp

ONE, WORKERS, FEWER_TOKENS = "one process", "workers", "workers, a quarter of the tokens"
HARDEST = "workers, a large fleet"

Runs = Mapping[str, Sequence[Window]]


def _medians(runs: Runs, figure: Callable[[Window], float]) -> dict[str, float]:
    return {name: median(map(figure, windows)) for name, windows in runs.items()}


def _first_per_request(runs: Runs) -> dict[str, float]:
    return _medians(runs, lambda each: each.first_process / each.requests)


def of_streams(runs: Runs, workers: int) -> dict[str, object]:
    rates = _medians(runs, lambda each: each.tokens / each.seconds)
    waits = _medians(runs, lambda each: percentile(each.waits, 90))
    cores = _medians(runs, lambda each: each.cpu / each.seconds)
    busiest = _medians(runs, lambda each: each.busiest / each.seconds)
    scheduler = {name: cost for name, cost in _first_per_request(runs).items() if WORKERS in name}
    print_table(
        "Streams with images. CPU is in cores; in brackets, over that of Limpet in one process.",
        ["router", "tokens/s", "p90 first token", "all CPU", "busiest process", "scheduler"],
        [
            [
                f"limpet, {workers} {name}" if WORKERS in name else name.replace(ONE, "limpet"),
                f"{rates[name]:,.0f}",
                f"{1e3 * waits[name]:.0f} ms",
                f"{cores[name]:.3f} ({cores[name] / cores[ONE]:.2f}x)",
                f"{busiest[name]:.3f} ({busiest[name] / cores[ONE]:.2f}x)",
                cell("{:,.0f} µs a request", 1e6 * scheduler[name] if name in scheduler else None),
            ]
            for name in runs
        ],
    )
    return {
        "tokens_per_second": rates,
        "p90_first_token_seconds": waits,
        "cores": cores,
        "busiest_process_cores": busiest,
        "scheduler_cpu_seconds_per_stream": scheduler,
    }


def of_requests(runs: Runs, engines: int) -> dict[str, object]:
    costs, rates = _first_per_request(runs), _medians(runs, lambda run: run.requests / run.seconds)
    labels = {
        ONE: "a whole text request, in one process",
        WORKERS: "the scheduler's part of it",
        HARDEST: f"its part with {engines} engines, named clients and a queue",
    }
    print_table(
        "CPU for a request. Probes and scrapes are included.",
        ["work", "requests/s", "CPU µs", "÷ the first"],
        [
            [labels[name], f"{rates[name]:,.0f}", f"{1e6 * cost:,.0f}", f"{cost / costs[ONE]:.2f}x"]
            for name, cost in costs.items()
        ],
    )
    return {"cpu_seconds_per_request": costs}


def of_projection(streams: Runs, requests: Runs, tokens: int) -> dict[str, object]:
    """The scheduler's core is the limit, since workers can be added."""
    per_worker = _medians(streams, lambda each: each.tokens / (sum(each.other_processes) or 1))
    costs = _first_per_request(requests)
    limits = {name: tokens / costs[name] for name in (WORKERS, HARDEST)}
    print(f"Projected: a worker fills its core at {per_worker[WORKERS]:,.0f} tokens/s.")
    for name, fleet in ((WORKERS, "a small fleet"), (HARDEST, "the large fleet")):
        print(
            f"Projected: with {fleet}, the scheduler fills its core at {limits[name]:,.0f} "
            f"tokens/s, behind {ceil(limits[name] / per_worker[WORKERS])} workers."
        )
    return {"projected_tokens_per_second": limits | {"one worker": per_worker[WORKERS]}}


def of_start_up(runs: Mapping[int, StartUp]) -> dict[str, object]:
    print_table(
        f"Start-up, with {ADAPTERS} adapters on each engine.",
        ["engines", "until all are up", "longest stall"],
        [
            [str(size), f"{seconds:.2f} s", f"{1e3 * stall:.0f} ms"]
            for size, (seconds, stall) in runs.items()
        ],
    )
    return {"start_up": {size: each._asdict() for size, each in runs.items()}}
