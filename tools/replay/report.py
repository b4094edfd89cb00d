"""A replay's results, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace

from limpet.tools.reporting.tables import print_table, write_json

from .calibration import Calibration
from .capacity import Capacity, Trial
from .findings import Verdict, describe_calibration, describe_capacity
from .gain import Gain, Outcome, Saving
from .plots import plot_hits, plot_waits
from .settings import ReplaySettings
from .simulation import LABELS, HitRates
from .traffic import Traffic

_MEANS = {
    "placement": "sending each file or long text to one engine",
    "order": "grouping waiting requests, and admitting conversations",
    "names": "sending a file once, and then only its name",
}


@dataclass(frozen=True)
class Result:
    """All that a replay reports, as text or as JSON."""

    traffic: Traffic
    bad_lines: int
    unserved: int
    hit_rates: HitRates
    verdict: Verdict
    assumptions: list[str]
    gain: Gain | None
    calibrations: Sequence[Calibration]  # for each fleet
    capacities: Sequence[Capacity]
    no_model: int
    failed: int


def report(result: Result, settings: ReplaySettings) -> None:
    _print(result, settings.p90_wait or 0)
    write_json(settings.json_file, _document(result))
    if settings.plot_file and settings.p90_wait and result.capacities:
        plot_waits(settings.plot_file, result.capacities, settings.p90_wait)
    elif settings.plot_file and result.hit_rates:
        plot_hits(settings.plot_file, result.hit_rates, result.traffic.requests)
    elif settings.plot_file:
        print("With no images, there is nothing to plot.")


def _print(result: Result, target: float) -> None:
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
    for text in dict.fromkeys(map(describe_calibration, result.calibrations)):
        print(f"\n{text}")
    if result.gain:
        _print_gain(result.gain)
    elif result.hit_rates:
        print_table(
            "\nSimulated image hit rate:",
            ["images in each cache", *LABELS.values()],
            [
                [f"{size:,}", *(f"{row[name]:.1%}" for name in LABELS)]
                for size, row in result.hit_rates.items()
            ],
        )
    print(result.verdict.text)
    for capacity in result.capacities:
        _print_capacity(capacity, target, names_model=len(result.capacities) > 1)
    if result.assumptions:
        print("\nAssumed:", *result.assumptions, sep="\n- ")


def _print_gain(gain: Gain) -> None:
    outcomes = {
        "least-loaded": gain.least_loaded,
        "Limpet": gain.sticky,
        "Limpet, image first": gain.image_first,
        "limpet batch": gain.batch,
    }
    columns = "GPU-seconds on prompts", "API CPU-seconds", "tokens cached", "p90 first token"
    print_table(
        "\nSimulated on a model of vLLM:",
        ["", *columns, "busiest / mean"],
        [
            [
                name,
                f"{outcome.gpu_seconds:,.1f}",
                f"{outcome.api_cpu_seconds:,.1f}",
                f"{outcome.cached_share:.1%}",
                # A job keeps a queue on purpose, and nobody waits for one of its lines.
                "-" if outcome is gain.batch else _wait(outcome),
                f"{outcome.imbalance:.2f}",
            ]
            for name, outcome in outcomes.items()
            if outcome
        ],
    )
    savings = {_MEANS[means]: saving for means, saving in gain.saved_by.items()}
    savings["all three"] = Saving(
        sum(each.gpu_seconds for each in savings.values()),
        sum(each.api_cpu_seconds for each in savings.values()),
    )
    # A short input would show as zeros in hours.
    largest = max(abs(figure) for saving in savings.values() for figure in astuple(saving))
    unit, seconds = ("hours", 3600) if largest >= 3600 else ("seconds", 1)
    print_table(
        "What Limpet saves over all of the input, against least-loaded (a minus is a cost):",
        ["by", f"GPU-{unit}", f"API CPU-{unit}"],
        [
            [by, *(f"{figure / seconds:z,.2f}" for figure in astuple(saving))]
            for by, saving in savings.items()
        ],
    )


def _wait(outcome: Outcome | Trial) -> str:
    return "overloaded" if outcome.is_overloaded else f"{outcome.p90_wait_seconds:.2f} s"


def _print_capacity(capacity: Capacity, target: float, *, names_model: bool) -> None:
    def cells(trials: Sequence[Trial]) -> dict[int, str]:
        return {trial.engines: _wait(trial) for trial in trials}

    theirs, ours = cells(capacity.least_loaded.trials), cells(capacity.sticky.trials)
    of_model = f" of {capacity.models[0]!r}" if names_model and capacity.models else ""
    print_table(
        f"\nThe simulated p90 wait{of_model}, for each number of engines that was tried:",
        ["engines", "least-loaded", "Limpet"],
        [[str(n), theirs.get(n, ""), ours.get(n, "")] for n in sorted(theirs.keys() | ours)],
    )
    print(describe_capacity(capacity, target))


def _document(result: Result) -> dict[str, object]:
    calibrations = [replace(each, counted=()) for each in result.calibrations]
    document = asdict(replace(result, calibrations=calibrations))
    for each in document["calibrations"]:
        del each["counted"]
    verdict = document.pop("verdict")
    document |= {"verdict": verdict.pop("text"), **verdict}
    if result.gain:
        document["gain"]["gpu_seconds_saved"] = result.gain.gpu_seconds_saved
    rows = [{"cache_images": size} | row for size, row in result.hit_rates.items()]
    repeats = {"repeat_rate": result.traffic.repeat_rate}
    return {**document.pop("traffic"), **repeats, **document, "hit_rates": rows}
