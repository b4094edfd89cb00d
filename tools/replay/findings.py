"""Says in words what the figures mean, and what to change."""

from collections.abc import Sequence
from dataclasses import dataclass

from .calibration import FEWEST_TIMED, Calibration
from .capacity import Capacity, Need, Trial
from .fleets import Fleet
from .gain import Gain, Outcome
from .simulation import POOLED, HitRates
from .traffic import Traffic

_WORTHWHILE = 0.03  # the least gain in hit rate that counts as help
_SAVING = 0.05  # the least share of GPU time that does
_SHORTER_WAIT = 0.2
_ENOUGH_FOR_A_P90 = 500  # requests
_MUCH_CPU = 0.2  # the least share of the API servers' CPU time that is worth naming
_STEADY = 60  # seconds; in less, engines that are too few have not yet fallen far behind
_MUCH_RE_ENCODING = 0.1
_MANY_SLIDE = 0.1  # of the requests
_MOST_SLIDE = 0.5
_POOR_FIT = 0.3
_WARM_UP = 1  # GPU-seconds that go on each engine's first sight of a popular image
_ONE_ENGINE = "with one engine there is nothing to choose. Try a larger --engines"
_ENOUGH, _ENOUGH_PER_ENGINE = 100, 10  # requests: with fewer, empty caches and chance decide


@dataclass(frozen=True)
class Verdict:
    """What the figures mean, for people and for programs."""

    text: str
    would_help: bool  # routing alone, with the requests in the order given
    is_firm: bool
    batch_would_help: bool = False


def judge(traffic: Traffic, fleets: Sequence[Fleet], rates: HitRates) -> Verdict:
    """Whether Limpet would help, and why."""
    if not traffic.requests:
        text = "There are no requests to replay: Limpet can help only those that run a model."
        return Verdict(text, would_help=False, is_firm=False)
    doubt = _on_too_few(fleets)
    would = "might" if doubt else "would"
    if obstacle := _find_obstacle(traffic, fleets, rates):
        text = f"{doubt}Limpet {would} not help: {obstacle}.{_on_signatures(traffic)}"
        return Verdict(text, would_help=False, is_firm=not doubt)
    size = max(rates, key=lambda size: _gain(rates[size]))
    sticky, blind = rates[size]["sticky"], rates[size]["round-robin"]
    verdict = (
        f"{doubt}Limpet {would} help{', most' if len(rates) > 1 else ''} "
        f"with caches of {size:,} images: "
        f"{sticky:.1%} hits against round robin's {blind:.1%}, "
        f"so {(sticky - blind) / (1 - blind):.0%} fewer images to encode."
    )
    if idle := [f"{size:,}" for size, row in rates.items() if _gain(row) < _WORTHWHILE]:
        verdict += f" It gains little or nothing with caches of {', '.join(idle)}."
    verdict += " That holds for a cache that hits in any order, which vLLM's does not."
    return Verdict(verdict + _on_signatures(traffic), would_help=True, is_firm=not doubt)


def judge_gain(traffic: Traffic, fleets: Sequence[Fleet], gain: Gain) -> Verdict:
    """Whether Limpet would help on the GPU engine, and why."""
    ours, theirs = gain.sticky, gain.least_loaded
    saved = gain.gpu_seconds_saved / theirs.gpu_seconds
    wait = f"a p90 wait of {_wait(ours)} against least-loaded's {_wait(theirs)}"
    waits_less = _waits_less(ours, theirs, gain.requests)
    waits_more = _waits_less(theirs, ours, gain.requests)
    is_only_ours_overloaded = ours.is_overloaded and not theirs.is_overloaded
    would_help = (saved >= _SAVING or waits_less) and not is_only_ours_overloaded
    doubt = _on_too_few(fleets)
    would, is_firm = "might" if doubt else "would", not doubt
    batch = _on_batch(gain, would)
    subject = f"{'In the order given, routing alone' if batch else 'Limpet'} {would}"
    if would_help and saved >= _SAVING:
        verdict = (
            f"{subject} help: it saves {gain.gpu_seconds_saved:,.1f} GPU-seconds, "
            f"{saved:.0%} of the work on prompts, {'but ' * waits_more}with {wait}."
        )
    elif would_help:
        cost = "saves little" if saved > 0 else "saves no"
        cost = f"takes {-saved:.0%} more" if saved <= -_SAVING else cost
        verdict = f"{subject} help, though it {cost} GPU time: it gives {wait}."
    elif waits_more or saved <= -_SAVING:
        verdict = (
            f"{subject} do worse: it takes {abs(saved):.0%} {'less' if saved > 0 else 'more'} "
            f"GPU time on prompts, with {wait}."
        )
    elif not traffic.images and not any(r.hints.blocks for f in fleets for r in f.requests):
        verdict = "Replay cannot tell: the input shows neither images nor text. Record a new log."
        doubt, is_firm = "", False
    else:
        verdict = f"{subject} not help: {_explain_no_gain(fleets, gain)}."
    advice = _on_cpu(gain) + _on_overload(gain) + _on_sliding_window(gain) + _on_image_first(gain)
    advice += _on_encoder(gain) + _on_signatures(traffic)
    return Verdict(doubt + batch + verdict + advice, would_help, is_firm, bool(batch))


def describe_calibration(calibration: Calibration) -> str:
    if calibration.error is None:
        return (
            "Not calibrated: the engines are a guess at a 7B model on one large GPU, whatever "
            "yours are. So only the ratios mean anything, and not the seconds or the numbers of "
            "engines. For those, --calibrate-on the file of `limpet check --times-file`, or give "
            f"an access log from this version with {FEWEST_TIMED} or more whole answers that were "
            "streamed or had their tokens counted."
        )
    source = "`limpet check`" if calibration.source == "limpet check" else "an access log"
    model = f" for {calibration.model!r}" if calibration.model else ""
    text = (
        f"Calibrated{model} on the times of {calibration.timed_requests:,} requests, "
        f"from {source}. The simulated engine is off by {calibration.error:.0%} at the median."
    )
    if calibration.error > _POOR_FIT:
        text += (
            " That is a poor fit, so take the seconds as rough. Other traffic may have shared the "
            "engine: give every router's log, or run `limpet check --times-file` when it is quiet."
        )
    return text


def describe_capacity(capacity: Capacity, target: float) -> str:
    def needs(need: Need) -> str:
        if need.engines:
            return f"needs {need.engines:,} engine{'s' * (need.engines > 1)}"
        best = min(need.trials, key=lambda trial: (trial.is_overloaded, trial.p90_wait_seconds))
        return f"misses it with every number that was tried (at best {_wait(best)})"

    seconds = capacity.traffic_seconds
    is_burst = seconds is not None and seconds < _STEADY
    scope = f" in one burst of {seconds:.1f} s" if is_burst else ""
    text = (
        f"For a p90 wait of {target:g} s{scope}, Limpet {needs(capacity.sticky)}, "
        f"and a least-loaded balancer {needs(capacity.least_loaded)}."
    )
    if not capacity.sticky.engines and capacity.sticky.trials[-1].has_ample_engines:
        text += (
            "\nMore engines would stand idle, since the prompts take that long by themselves. "
            "It takes a faster engine or smaller prompts."
        )
    elif is_burst:
        text += (
            "\nTraffic that keeps up this rate may need far more engines. To size for that, give "
            "several minutes of it."
        )
    if left_out := capacity.low_priority_left_out:
        text += f"\nThat leaves out {left_out:,} requests of low priority, which take what is left."
    if not capacity.is_calibrated:
        text += "\nThose are guessed engines, and not yours: calibrate before you order any."
    return text


def _waits_less(one: Outcome, other: Outcome, requests: int) -> bool:
    if one.is_overloaded != other.is_overloaded:
        return other.is_overloaded
    is_shorter = one.p90_wait_seconds <= (1 - _SHORTER_WAIT) * other.p90_wait_seconds
    return is_shorter and requests >= _ENOUGH_FOR_A_P90


def _wait(outcome: Outcome | Trial) -> str:
    return f"{outcome.p90_wait_seconds:.2f} s{' and growing' * outcome.is_overloaded}"


def _on_cpu(gain: Gain) -> str:
    whole = gain.least_loaded.api_cpu_seconds
    saved = whole - gain.sticky.api_cpu_seconds
    if saved <= _MUCH_CPU * whole:
        return ""
    share = f"{saved / whole:.0%} of the API servers' CPU time"
    if gain.is_decoding_measured:
        return f"\nApart from GPU time, Limpet saves {share}."
    return (
        f"\nIf your files take the usual time to decode, Limpet also saves {share}. "
        "`limpet check --times-file` measures that time, if --engine names a vLLM."
    )


def _on_overload(gain: Gain) -> str:
    if not (gain.sticky.is_overloaded or gain.least_loaded.is_overloaded):
        return ""
    where = "with Limpet" if gain.sticky.is_overloaded else "behind least-loaded"
    if gain.sticky.is_overloaded and gain.least_loaded.is_overloaded:
        where = "either way"
    return (
        f"\nThis fleet is overloaded {where}: requests arrive faster than it serves them. "
        "--p90-wait finds how many engines would do."
    )


def _on_sliding_window(gain: Gain) -> str:
    if gain.sliding_share < _MANY_SLIDE:
        return ""
    return (
        f"\n{gain.sliding_share:.0%} of the requests drop an image of an earlier turn, as an agent "
        "does that keeps only its last few screenshots. All that follows that image has then "
        "moved, so the turn loses its whole prefix, on any engine.\nDrop old screenshots several "
        "at a time: let the history grow from 5 to 10, say, and then cut it back to 5."
    )


def _on_too_few(fleets: Sequence[Fleet]) -> str:
    """Goes by the fleet with the most requests, since that one sways the figures."""
    fleet = max(fleets, key=lambda fleet: len(fleet.requests))
    enough = max(_ENOUGH, _ENOUGH_PER_ENGINE * len(fleet.engines))
    if len(fleet.requests) >= enough:
        return ""
    return (
        f"Too few requests for a verdict: give {enough:,} or more"
        f"{' of one model' * (len(fleets) > 1)}. With these, empty caches and chance decide much, "
        "so what follows is only a hint.\n"
    )


def _on_batch(gain: Gain, would: str) -> str:
    if gain.batch is None or not gain.is_reordered:
        return ""
    work, blind = gain.batch.gpu_seconds, gain.least_loaded.gpu_seconds
    unsorted = min(gain.sticky.gpu_seconds, blind)
    if unsorted - work < _SAVING * blind:
        return ""
    otherwise = min(unsorted, (gain.image_first or gain.sticky).gpu_seconds)
    share = "Most" if unsorted - work > blind - otherwise else "Part"
    return (
        f"{share} of the gain is in the order of the requests.\nIf they are a job that can run in "
        f"any order, `limpet batch` {would} help: it sends those that share an image or a long "
        f"text together, and saves {blind - work:,.1f} GPU-seconds against least-loaded, "
        f"{1 - work / blind:.0%} of the work on prompts.\n"
    )


def _explain_no_gain(fleets: Sequence[Fleet], gain: Gain) -> str:
    if all(len(fleet.engines) == 1 for fleet in fleets):
        return _ONE_ENGINE
    if gain.sliding_share >= _MOST_SLIDE:
        return "each turn changes the start of its prompt"
    if gain.repeated_share < _SAVING:
        return "almost no prompt starts as an earlier one did"
    if gain.repeated_share - gain.least_loaded.cached_share < _SAVING:
        return "least-loaded already finds nearly all that repeats in a cache"
    return "prompts repeat too far apart for the caches, or too close together for one engine"


def _on_image_first(gain: Gain) -> str:
    if gain.image_first is None:
        return ""
    saved = gain.sticky.gpu_seconds - gain.image_first.gpu_seconds
    if saved < _SAVING * gain.sticky.gpu_seconds:
        return ""
    return (
        "\nImages repeat after text that differs, such as a question, and vLLM reuses only a "
        f"prompt's identical start.\nPut the image first: that saves {saved:,.1f} GPU-seconds, "
        f"{saved / gain.sticky.gpu_seconds:.0%} of the work with Limpet.\n"
        "The built-in engine's image cache hits in any order."
    )


def _on_encoder(gain: Gain) -> str:
    seconds = gain.sticky.re_encoding_seconds
    share = seconds / gain.sticky.gpu_seconds
    if share < _MUCH_RE_ENCODING or seconds < _WARM_UP:
        return ""
    return (
        f"\nWith Limpet, {share:.0%} of the work on prompts is the vision encoder running again on "
        "images that it has seen.\nPut a sentence or two of fixed text right after each image: "
        "vLLM skips the encoder once that hits the prefix cache too."
    )


def _find_obstacle(traffic: Traffic, fleets: Sequence[Fleet], rates: HitRates) -> str | None:
    if not traffic.images:
        return "no request has an image. Without --cache-images, shared text counts too"
    if traffic.distinct_images == traffic.images:
        return "no image repeats"
    if traffic.repeat_rate < _WORTHWHILE:
        return "almost no image repeats"
    if all(len(fleet.engines) == 1 for fleet in fleets):
        return _ONE_ENGINE
    if any(_gain(row) >= _WORTHWHILE for row in rates.values()):
        return None
    if all(row[POOLED] < _WORTHWHILE for row in rates.values()):
        return "images repeat too far apart for caches of this size"
    return "round robin already hits about as often, or more"


def _gain(row: dict[str, float]) -> float:
    return row["sticky"] - row["round-robin"]


def _on_signatures(traffic: Traffic) -> str:
    if traffic.re_signed_images <= _WORTHWHILE * traffic.images:
        return ""
    return (
        f"\nRe-signed URLs hide repeats: {traffic.re_signed_images / traffic.images:.1%} of images "
        "are an earlier URL with a new signature. Send the bytes, or reuse each signed URL."
    )
