"""A replay's results, as text, as JSON and as a plot."""

from dataclasses import asdict, dataclass
from pathlib import Path

from limpet.tools.reporting.plots import colour_of, new_figure, save
from limpet.tools.reporting.tables import print_table, write_json

from .findings import Verdict
from .gain import Gain
from .settings import ReplaySettings
from .simulation import POLICIES, POOLED, HitRates
from .traffic import Traffic

_LABELS = {
    "round-robin": "round robin",
    "least-loaded": "least-loaded",
    "sticky": "sticky",
    POOLED: "one pooled cache",
}
_LINE_STYLES = {"round-robin": "o-", "least-loaded": "x:", "sticky": "o-", POOLED: "--"}


@dataclass(frozen=True)
class Result:
    """All that a replay reports, as text or as JSON."""

    traffic: Traffic
    bad_lines: int
    unserved: int
    hit_rates: HitRates
    verdict: Verdict
    assumptions: list[str]
    gain: Gain | None = None
    no_model: int = 0
    failed: int = 0


def report(result: Result, settings: ReplaySettings) -> None:
    _print(result)
    write_json(settings.json_file, _document(result))
    if settings.plot_file and result.hit_rates:
        _plot(settings.plot_file, result)
    elif settings.plot_file:
        print("With no images, there is nothing to plot.")


def _print(result: Result) -> None:
    traffic = result.traffic
    print(f"Requests: {traffic.requests:,} ({traffic.requests_with_images:,} with images)")
    if traffic.images:
        print(
            f"Images: {traffic.images:,} ({traffic.distinct_images:,} distinct), "
            f"so {traffic.repeat_rate:.1%} are repeats"
        )
    if result.bad_lines:
        print(f"Bad lines, left out: {result.bad_lines:,}")
    if result.unserved:
        print(f"Requests that no engine took, left out: {result.unserved:,}")
    if result.no_model:
        print(f"Requests that run no model, such as /tokenize, left out: {result.no_model:,}")
    if result.failed:
        print(f"Requests that got an error, left out: {result.failed:,}")
    if result.gain:
        _print_gain(result.gain)
    elif result.hit_rates:
        print_table(
            "\nSimulated image hit rate:",
            ["images in each cache", *_LABELS.values()],
            [
                [f"{size:,}", *(f"{row[name]:.1%}" for name in _LABELS)]
                for size, row in result.hit_rates.items()
            ],
        )
    print(result.verdict.text)
    if result.assumptions:
        print("\nAssumed:", *result.assumptions, sep="\n- ")


def _print_gain(gain: Gain) -> None:
    outcomes = {
        "least-loaded": gain.least_loaded,
        "Limpet": gain.sticky,
        "Limpet, image first": gain.image_first,
        "limpet batch": gain.batch,
    }
    print_table(
        "\nSimulated on a model of a GPU engine:",
        ["", "GPU-seconds on prompts", "tokens cached", "p90 first token", "busiest / mean"],
        [
            [
                name,
                f"{outcome.gpu_seconds:,.1f}",
                f"{outcome.cached_share:.1%}",
                # A job keeps a queue on purpose, and nobody waits for one of its lines.
                "-" if outcome is gain.batch else f"{outcome.p90_wait_seconds:.2f} s",
                f"{outcome.imbalance:.2f}",
            ]
            for name, outcome in outcomes.items()
            if outcome
        ],
    )


def _document(result: Result) -> dict[str, object]:
    document = asdict(result)
    verdict = document.pop("verdict")
    document |= {"verdict": verdict.pop("text"), **verdict}
    if result.gain:
        document["gain"]["gpu_seconds_saved"] = result.gain.gpu_seconds_saved
    rows = [{"cache_images": size} | row for size, row in result.hit_rates.items()]
    repeats = {"repeat_rate": result.traffic.repeat_rate}
    return {**document.pop("traffic"), **repeats, **document, "hit_rates": rows}


def _plot(path: Path, result: Result) -> None:
    figure, sizes = new_figure(7, 4.2), list(result.hit_rates)
    axes = figure.subplots()
    for name in (*POLICIES, POOLED):
        rates = [100 * row[name] for row in result.hit_rates.values()]
        style = _LINE_STYLES[name] if len(sizes) > 1 else "o"
        axes.plot(sizes, rates, style, color=colour_of(name), label=_LABELS[name], clip_on=False)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.set(xlabel="Images in each engine's cache", ylabel="Image hit rate, %", ylim=(0, 100))
    axes.set_title(f"Simulated replay of {result.traffic.requests:,} requests")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(_LABELS), frameon=False)
    save(figure, path)
