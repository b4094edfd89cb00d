"""Prints the results, and writes them as JSON."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from limpet.tools.reporting.statistics import percentile
from limpet.tools.reporting.tables import cell, print_table, write_json

from .loads import LOADS
from .results import ApartRun, EqualClientsRun, QuestionsRun, Run, ThroughputRun
from .settings import SharingSettings
from .setups import FLOOD
from .stand_ins import ENGINES, KV_TOKENS_BY_CASE

log = logging.getLogger(__name__)

_MOST_DELAY = 0.25  # on the model's clock: about a step of a busy engine
_PERCENTILES = {"p50": 50, "p90": 90, "max": 100}

Record = dict[str, Any]


def report(runs: Sequence[Run], settings: SharingSettings) -> None:
    with_questions = [run for run in runs if isinstance(run, QuestionsRun)]
    questions = [_questions_record(run, with_questions) for run in with_questions]
    equal = [run for run in runs if isinstance(run, EqualClientsRun)]
    if questions:
        _print_questions(questions, settings)
    if equal:
        _print_equal_clients(equal, settings)
    for each in (apart := [run for run in runs if isinstance(run, ApartRun)]):
        _print_apart(each)
    if costs := [run for run in runs if isinstance(run, ThroughputRun)]:
        _print_throughput(costs)
    for run in runs:
        _warn(run, settings)
    unused = {"speed", "seed"} if settings.has_real_engines else {"up"}
    method = settings.model_dump(mode="json", exclude={"json_file", "engine", *unused})
    records = [*questions, *(_record(run) | {"token_ratio": run.token_ratio} for run in equal)]
    records += map(_record, (*apart, *costs))
    is_simulated = not settings.has_real_engines
    write_json(
        settings.json_file, {"settings": method, "is_simulated": is_simulated, "runs": records}
    )


def _record(run: Run) -> Record:
    return asdict(run) | {"failures": len(run.failures), "is_spoiled": _is_spoiled(run)}


def _questions_record(run: QuestionsRun, runs: Sequence[QuestionsRun]) -> Record:
    floods = {each.routers: each.batch_rate for each in runs if each.case == FLOOD.name}
    flood, waits = floods.get(run.routers), run.first_tokens
    return {
        **_record(run),
        **{
            f"{name}_first_token": percentile(waits, percent) if waits else None
            for name, percent in _PERCENTILES.items()
        },
        "of_flood": run.batch_rate / flood if flood else None,
    }


def _print_questions(records: Sequence[Record], settings: SharingSettings) -> None:
    title = (
        f"{_engines(settings)}A batch from {settings.clients} clients, and a question every "
        f"{settings.question_interval:g} s, for {settings.seconds:g} s.\n"
        "TTFT is of every question, as its client sees it."
    )
    waits = [f"{name} TTFT" for name in _PERCENTILES]
    columns = ["case", "routers", "questions", *waits, "batch req/s", "vs flood", "failed", "delay"]
    rows = (
        [
            *(record["case"], str(record["routers"]), str(len(record["first_tokens"]))),
            *(cell("{:.2f} s", record[f"{name}_first_token"]) for name in _PERCENTILES),
            f"{record['batch_rate']:#.3g}",
            cell("{:.2f}x", record["of_flood"]),
            str(record["failures"]),
            cell("{:.2f} s", record["delay"]),
        ]
        for record in records
    )
    print_table(title, columns, rows)


def _print_equal_clients(runs: Sequence[EqualClientsRun], settings: SharingSettings) -> None:
    title = (
        f"{_engines(settings)}Two equal clients, with {runs[0].many.sockets} / "
        f"{runs[0].few.sockets} sockets, for {settings.seconds:g} s.\n"
        '"Waiting" is the part of the time in which a request of the client had waited over 1 s.'
    )
    columns = ["KV tokens", "clients", "routers", "tokens/s", "ratio", "running", "waiting"]
    print_table(title, [*columns, "in a router", "failed", "delay"], map(_equal_clients_row, runs))


def _print_throughput(runs: Sequence[ThroughputRun]) -> None:
    title = (
        "Simulated engines behind the real router, on a virtual clock. Throughput over that of a "
        "flood, with --max-in-flight 100000.\nThe job is the only client (default), one of two "
        "named ones (named), or sent with x-limpet-priority: low."
    )
    ways = [way for way in runs[0].rates if way != "flood"]
    rows = (
        [
            *(LOADS[run.case].description, f"{run.rates['flood']:#.3g}"),
            *(f"{run.rates[way] / run.rates['flood']:.2f}x" for way in ways),
        ]
        for run in runs
    )
    print_table(title, ["load", "flood, req/s", *ways], rows)


def _print_apart(run: ApartRun) -> None:
    rows = (
        [kind, *(f"{wait:.2f} s ({wait / waits['new']:.2f}x)" for wait in waits.values())]
        for kind, waits in run.first_tokens.items()
    )
    title = "A real engine and two named clients. The median wait for a first token."
    print_table(title, ["prompt", *run.first_tokens["page"]], rows)


def _equal_clients_row(run: EqualClientsRun) -> list[str]:
    many, few = run.many, run.few
    return [
        *(f"{KV_TOKENS_BY_CASE[run.case]:,}", run.setup, str(run.routers)),
        f"{many.tokens_per_second:,.0f} / {few.tokens_per_second:,.0f}",
        cell("{:.2f}x", run.token_ratio),
        f"{many.running:.0f} / {few.running:.0f}",
        f"{many.time_waiting:.0%} / {few.time_waiting:.0%}",
        f"{many.time_waiting_in_router:.0%} / {few.time_waiting_in_router:.0%}",
        str(len(run.failures)),
        cell("{:.2f} s", run.delay),
    ]


def _engines(settings: SharingSettings) -> str:
    if settings.has_real_engines:
        return "Real engines. "
    return (
        f"Simulated engines: {ENGINES} GPU stand-ins behind real routers. Times are on the model's "
        f"clock, and so count real socket delay {settings.speed:g} times over.\n"
        '"Delay" is its p90 from engine to client. Rates are of the last two thirds of a run.\n'
    )


def _is_spoiled(run: Run) -> bool:
    return (run.delay or 0) > _MOST_DELAY


def _warn(run: Run, settings: SharingSettings) -> None:
    where = f"{run.case} with --routers {run.routers}"
    if run.failures:
        log.warning("In %s, the first failure was: %s", where, run.failures[0])
    if _is_spoiled(run):
        log.warning(
            "This machine fell behind the clock in %s, so do not trust that row. "
            "Try a --speed below %g.",
            *(where, settings.speed),
        )
