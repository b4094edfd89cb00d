"""The fleet benchmark's results, as a table, as JSON and as a plot."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from limpet.tools.reporting.plots import colour_of, new_figure, require_plotting, save
from limpet.tools.reporting.tables import print_table, write_json

from ..contenders import BenchError
from .results import (
    LOGPROB_TOLERANCE,
    Result,
    against_best_peer,
    differing_answers,
    differing_logprobs,
    gain,
)
from .settings import AGENT_CASES, BATCH, CLIP_CASES, PEERS, VLLM_DP, Case, FleetBenchSettings
from .traffic import LONG_ANSWER, SHORT_ANSWER

_TITLES = {
    "repeats": f"Pages repeat, {SHORT_ANSWER}-token answers",
    "unique": "No page repeats",
    "long": f"Pages repeat, {LONG_ANSWER}-token answers",
    "in-a-row": "A page's questions in a row",
    "shuffled": "Questions shuffled",
    "by-question": "For each question, for each page",
    "clips": "Questions on clips, shuffled",
    "copies": "Copies at once of each clip",
    "unique-clips": "No clip repeats",
    "agents": "Agents with screenshots",
    "many-agents": "More agents than fit",
    "window-agents": "Agents with a sliding window",
}
_SIZES = {"pages", "clips", "questions", "agents", "turns", "pause", "clients"}


def check_can_report(settings: FleetBenchSettings) -> None:
    """Fails now if the results could not be written, rather than after a long run."""
    if settings.json_file and not settings.json_file.parent.is_dir():
        raise BenchError(f"cannot write {settings.json_file}: no such folder")
    if settings.plot_file:
        require_plotting(settings.plot_file)


def report_latest(fleet: str, results: Sequence[Result], settings: FleetBenchSettings) -> None:
    """Keeps what has been measured, in case the benchmark is killed before it ends."""
    last = results[-1]
    rate = f"{last.requests_per_second:.3f} requests/s"
    print(f"{last.case}, {last.contender}: {rate}", file=sys.stderr)
    _write_json(fleet, results, settings)


def report(fleet: str, results: Sequence[Result], settings: FleetBenchSettings) -> None:
    sizes = dict.fromkeys(_size_of(result.case, settings) for result in results)
    title = f"{fleet}, {' or '.join(sizes)}"
    _print_rows(
        f"{title}. Hits and shares are by the engines' own counters.",
        [_row(result, results) for result in results],
    )
    if any(each.contender in PEERS or each.api_server_cpu_seconds for each in results):
        _print_rows(
            "CPU time, and each figure over the best that any peer reached for it.",
            [_cost_row(result, results) for result in results],
        )
    print(_verdict("Answers that differ", differing_answers, results))
    logprobs = f"First logprobs that differ by over {LOGPROB_TOLERANCE}"
    print(_verdict(logprobs, differing_logprobs, results))
    _write_json(fleet, results, settings)
    if settings.plot_file:
        plot(settings.plot_file, title, results)


def _size_of(case: Case, settings: FleetBenchSettings) -> str:
    load = settings.for_case(case)
    if case in AGENT_CASES:
        return f"{load.clients} clients, {load.agents} agents of {load.turns} turns"
    files = f"{load.clips} clips" if case in CLIP_CASES else f"{load.pages} pages"
    return f"{load.clients} clients, {files}"


def _print_rows(title: str, rows: Sequence[dict[str, str]]) -> None:
    """Leaves out the columns that are empty."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    print_table(title, columns, [[row[name] for name in columns] for row in rows])


def _cost_row(result: Result, results: Sequence[Result]) -> dict[str, str]:
    ratios = against_best_peer(result, results)
    return {
        "case": result.case,
        "router": result.contender,
        "API servers' CPU, s": _cell("{:.1f}", result.api_server_cpu_seconds),
        "router's CPU, s": _cell("{:.1f}", result.router_cpu_seconds),
        "agents ÷ KV caches": _cell("{:.1f}x", result.kv_demand),
        "requests/s ÷ peer": _cell("{:.2f}x", ratios["requests_per_second"]),
        "median wait ÷ peer": _cell("{:.2f}x", ratios["p50_first_token_seconds"]),
        "API CPU ÷ peer": _cell("{:.2f}x", ratios["api_server_cpu_seconds"]),
        "requests/s ÷ least-loaded": _cell("{:.2f}x", gain(result, "least-loaded", results)),
        "logprobs differ": _cell("{}", differing_logprobs(result, results)),
    }


def _row(result: Result, results: Sequence[Result]) -> dict[str, str]:
    is_job = any(each.contender == BATCH for each in results)
    return {
        "case": result.case,
        "router": result.contender,
        "prompt not computed": _cell("{:.0%}", result.cached_prompt_share),
        "image hits": _cell("{:.0%}", result.image_hit_rate),
        "prefix hits": _cell("{:.0%}", result.prefix_hit_rate),
        "requests/s": _cell("{:.2f}", result.requests_per_second),
        f"÷ {VLLM_DP}": _cell("{:.2f}x", gain(result, VLLM_DP, results)),
        "÷ round robin": _cell("{:.2f}x", gain(result, "round-robin", results)),
        "÷ sticky": _cell("{:.2f}x", gain(result, "sticky", results) if is_job else None),
        "first token p50, s": _cell("{:.2f}", result.p50_first_token_seconds),
        "p90": _cell("{:.2f}", result.p90_first_token_seconds),
        "p99": _cell("{:.2f}", result.p99_first_token_seconds),
        "engines' shares": " ".join(f"{share:.0%}" for share in result.engine_shares),
        "answers differ": _cell("{}", differing_answers(result, results)),
    }


def _cell(form: str, value: float | None) -> str:
    return "" if value is None else form.format(value)


def _verdict(
    subject: str,
    count_differing: Callable[[Result, Sequence[Result]], int | None],
    results: Sequence[Result],
) -> str:
    differing = 0
    compared = 0
    for result in results:
        count = count_differing(result, results)
        if count is not None:
            differing += count
            compared += result.requests
    if not compared:
        return f"{subject}: none could be compared."
    return f"{subject} between contenders: {differing} of {compared} compared."


def _write_json(fleet: str, results: Sequence[Result], settings: FleetBenchSettings) -> None:
    runs = [
        {
            **settings.for_case(result.case).model_dump(include=_SIZES),
            "ratio_to_vllm_dp": gain(result, VLLM_DP, results),
            "ratio_to_round_robin": gain(result, "round-robin", results),
            "ratio_to_sticky": gain(result, "sticky", results),
            "ratio_to_least_loaded": gain(result, "least-loaded", results),
            "ratios_to_best_peer": against_best_peer(result, results),
            "differing_logprobs": differing_logprobs(result, results),
            "differing_answers": differing_answers(result, results),
            **asdict(result),
        }
        for result in results
    ]
    first = settings.for_case(results[0].case) if results else settings
    shown = first.model_dump(include={"pages", "requests", "questions", "clients", "seed"})
    write_json(settings.json_file, {"fleet": fleet, **shown, "runs": runs})


def plot(path: Path, title: str, results: Sequence[Result]) -> None:
    cases = list(dict.fromkeys(result.case for result in results))
    figure = new_figure(width=1.5 + 3.2 * len(cases), height=2.9)
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for case, panel in zip(cases, panels, strict=True):
        own = [result for result in results if result.case == case]
        names, rates = [each.contender for each in own], [each.requests_per_second for each in own]
        bars = panel.barh(names, rates, color=list(map(colour_of, names)))
        baseline = VLLM_DP if VLLM_DP in names else "round-robin"
        gains = (gain(each, baseline, own) for each in own)
        labels = [_cell("{:.2f}\N{MULTIPLICATION SIGN}", each) for each in gains]
        panel.bar_label(bars, labels, padding=3)
        panel.set(title=_TITLES[case], xlabel="requests/s", xlim=(0, 1.25 * max(rates)))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(title, fontsize="small", parse_math=False)
    save(figure, path)
