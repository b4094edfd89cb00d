"""`limpet status` prints a running router's status as a summary and tables."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.text import Text

from limpet.router.telemetry.status_schema import (
    HourlyChart,
    PromptTokens,
    RequestCounts,
    RouterStatus,
)
from limpet.router.telemetry.verdict import counted, span
from limpet.tools.sources import Given

from .options import options_of
from .router_status import Target, fetch_status
from .terminal import condition, plain, show, table

_NAMES_SHOWN = 3
_COLOURS = {
    "serving": "green",
    "starting": "default",
    "asleep": "default",
    "failing": "red",
    "not ready": "red",
}
_BARS = "▁▂▃▄▅▆▇█"


@click.command()
@options_of(Target)
@click.option("--json", "as_json", is_flag=True, help="Print /status.json as it is.")
def status(as_json: bool, **flags: Any) -> None:
    """Show a running router's condition, engines, load, cache savings, decisions and clients."""
    target = Given(flags).parse(Target)
    router, body = fetch_status(target)
    if as_json:
        click.echo(json.dumps(json.loads(body), indent=2))
    else:
        fleet = (_engines, _conversations, _waiting, _batches, _model_loads, _aliases)
        parts = (*fleet, _history, _caches, _names, _uncached, _decisions, _usage)
        show(_summary(target, router), *filter(None, (part(router) for part in parts)))


def _summary(target: Target, router: RouterStatus) -> RenderableType:
    verdict = plain(router.verdict, f"bold {_colour(router.verdict)}")
    cause_colour = "" if router.verdict == "serving" else _colour(router.verdict)
    up = sum(engine.healthy for engine in router.members)
    in_flight = sum(engine.in_flight for engine in router.engines)
    return Group(
        Text.assemble(plain(target.name), " is ", verdict, plain(f" ({router.policy} policy)")),
        *(plain(cause, cause_colour) for cause in router.causes),
        plain(_outcomes(router)),
        plain(_savings(router)),
        plain("Engines cache much of that by themselves. For Limpet's gain, run `limpet replay`."),
        plain(
            f"{up} of {counted(len(router.members), 'engine')} up, "
            f"{in_flight:,} in flight, "
            f"{router.queued_requests:,} queued, {router.buffered_bytes / 2**20:.1f} MiB held"
        ),
    )


def _colour(verdict: str) -> str:
    return _COLOURS.get(verdict, "yellow")


def _outcomes(router: RouterStatus) -> str:
    requests = router.requests
    share = f" ({_percent(requests.failed_share)})" if requests.failed else ""
    counts = [f"{requests.served:,} served", f"{requests.failed:,} failed{share}"]
    others = {"refused (4xx)": requests.refused, "abandoned": requests.abandoned}
    counts += [f"{count:,} {outcome}" for outcome, count in others.items() if count]
    return f"Requests in the last {router.window_seconds / 60:g} minutes: {', '.join(counts)}"


def _savings(router: RouterStatus) -> str:
    tokens = router.prompt_tokens
    members = router.members
    reporting = sum(engine.prompt_tokens is not None for engine in members)
    share = f"{_share(tokens)} of {tokens.total:,}" if tokens.total else "-"
    engines = counted(len(members), "engine")
    gap = f" (counted by {reporting} of {engines})" if reporting < len(members) else ""
    minutes = router.window_seconds / 60
    return f"Prompt tokens not computed in the last {minutes:g} minutes: {share}{gap}"


def _engines(router: RouterStatus) -> RenderableType:
    outcomes = ("Served", "Failed", "Retried")
    numbers = ("Weight", *outcomes, "In flight", "Limit", "Not computed", "Image cache")
    rows = table("Engine", "State", *numbers, "Models", numbers=numbers)
    for engine in router.engines:
        rows.add_row(
            plain(engine.name),
            condition(engine),
            f"{engine.weight:g}",
            *_outcome_cells(engine.requests),
            f"{engine.in_flight:,}",
            "-" if engine.limit is None else f"{engine.limit:,}",
            _share(engine.prompt_tokens),
            plain(f"{engine.mm_cache or ''} {_percent(engine.hit_rate.mm)}".strip()),
            _first_few(engine.models),
        )
    troubles = (
        plain(f"{engine.name}: {why}", "yellow" if engine.missed else "")
        for engine in router.engines
        if (why := engine.outage or engine.trouble)
    )
    return Group(rows, *troubles)


def _outcome_cells(requests: RequestCounts) -> tuple[RenderableType, ...]:
    failed = plain(_percent(requests.failed_share), "red" if requests.failed else "")
    return f"{requests.served:,}", failed, f"{requests.retried:,}"


def _first_few(names: Sequence[str]) -> Text:
    others = names[_NAMES_SHOWN:]
    return plain(", ".join(names[:_NAMES_SHOWN]) + (f", {len(others)} more" if others else ""))


def _conversations(router: RouterStatus) -> RenderableType | None:
    held = router.conversations
    if not (held.open or held.waiting):
        return None
    return plain(f"Conversations: {held.open:,} open, {held.waiting:,} waiting. {held.why}")


def _waiting(router: RouterStatus) -> RenderableType | None:
    if not router.waiting:
        return None
    numbers = ("Waiting", "Oldest wait")
    rows = table("Client", "Priority", *numbers, numbers=numbers)
    for each in router.waiting:
        oldest = span(each.oldest_wait_seconds)
        rows.add_row(plain(each.client), plain(each.priority), f"{each.requests:,}", oldest)
    return rows


def _history(router: RouterStatus) -> RenderableType | None:
    history = router.history
    if len(history.requests) < 2:
        return None
    lost = [sum(pair) for pair in zip(history.failed, history.given_up, strict=False)]
    shares = [share or 0 for share in history.cached_share]
    rows = table("Each minute", "Peak", "When", "Up to now", numbers=("Peak",))
    for name, values, form in (
        ("Requests", history.requests, "{:,}"),
        ("Longest wait", history.longest_wait_seconds, "{:,.1f} s"),
        ("Failed or given up", lost, "{:,}"),
        ("Not computed", shares, "{:.1%}"),
    ):
        peak = form.format(max(values, default=0))
        rows.add_row(name, peak, _time_of_peak(history, values), _bars(values))
    return rows


def _time_of_peak(history: HourlyChart, values: Sequence[float]) -> str:
    """Returns the latest minute with the highest value, in this machine's time zone."""
    if not any(values):
        return "-"
    ago = list(reversed(values)).index(max(values))
    began = time.localtime(history.latest_since - ago * history.step_seconds)
    return f"{time.strftime('%H:%M', began)} ({f'{ago} min ago' if ago else 'now'})"


def _bars(values: Sequence[float]) -> str:
    """Draws a bar for each value. Heights round up, so that only a zero gets the lowest bar."""
    bars = _BARS if (sys.stdout.encoding or "").lower().startswith("utf") else "_.:-=+*#"
    peak = max(values, default=0) or 1
    return "".join(bars[ceil(max(0, value) / peak * (len(bars) - 1))] for value in values)


def _batches(router: RouterStatus) -> RenderableType | None:
    numbers = ("Lines", "Succeeded", "Failed")
    rows = table("Batch", "Client", "Status", *numbers, "Waits because", numbers=numbers)
    for batch in router.batches:
        names = map(plain, (batch.id, batch.client, batch.status))
        counts = (f"{count:,}" for count in (batch.total, batch.completed, batch.failed))
        rows.add_row(*names, *counts, plain(batch.obstacle or "", "yellow"))
    return rows if router.batches else None


def _model_loads(router: RouterStatus) -> RenderableType | None:
    if not router.models:
        return None
    numbers = ("Engines up", "Saturation")
    rows = table("Model", "Verdict", *numbers, "Waiting", numbers=numbers)
    for model in router.models:
        waiting = ", ".join(f"{n:,} {priority}" for priority, n in model.waiting.items() if n)
        saturation = _percent(model.saturation)
        verdict = plain(model.verdict, _colour(model.verdict))
        rows.add_row(
            plain(model.name), verdict, f"{model.engines_up:,}", saturation, plain(waiting or "0")
        )
    return rows


def _aliases(router: RouterStatus) -> RenderableType | None:
    if not router.aliases:
        return None
    listed = {model for engine in router.members for model in engine.models}
    rows = table("Alias", "Stands for", "", numbers=())
    for alias, model in sorted(router.aliases.items()):
        note = "" if model in listed else "no engine lists this model"
        rows.add_row(plain(alias), plain(model), plain(note, "yellow"))
    return rows


def _usage(router: RouterStatus) -> RenderableType | None:
    if not router.usage:
        return None
    numbers = ("Requests", "Mean wait", "Prompt", "Cached", "Output", "No usage")
    rows = table("Client", "Model", *numbers, numbers=numbers)
    for used in router.usage:
        counts = (used.prompt_tokens, used.cached_tokens, used.output_tokens)
        rows.add_row(
            plain(used.client),
            plain(used.model),
            f"{used.requests:,}",
            f"{used.wait_seconds / used.requests:.2f} s",
            *(f"{count:,}" for count in (*counts, used.replies_without_usage)),
        )
    note = "Since the router started."
    if any(used.replies_without_usage for used in router.usage):
        note += " Tokens leave out replies with no usage, such as streams without include_usage."
    return Group(rows, plain(note, "dim"))


def _caches(router: RouterStatus) -> RenderableType:
    if not router.caches:
        return "No engine reports on its caches."
    rows = table("Cache", "Hits", "Meaning", numbers=("Hits",))
    for name, cache in router.caches.items():
        rows.add_row(plain(name), _percent(cache.hit_rate), plain(cache.meaning, "dim"))
    return rows


def _names(router: RouterStatus) -> RenderableType | None:
    """Engines that say the same share a row, since a fleet may have hundreds."""
    if not any(engine.kind == "vllm" for engine in router.members):
        return None
    groups = defaultdict(list)
    for engine in router.members:
        groups[", ".join(engine.by_name.modalities), engine.by_name.why_not].append(engine.name)
    rows = table("Engines", "Sent by name", "Why not", numbers=())
    for (modalities, why_not), names in groups.items():
        rows.add_row(_first_few(names), plain(modalities or "nothing"), plain(why_not or "", "dim"))
    saved = router.by_name
    files = f"{counted(saved.files_not_sent, 'file')} ({saved.bytes_not_sent / 2**20:,.1f} MiB)"
    missed = counted(saved.name_misses, "request")
    return Group(rows, plain(f"{files} went by name. {missed} had to go again whole.", "dim"))


def _uncached(router: RouterStatus) -> RenderableType | None:
    if not router.uncached:
        return None
    rows = table("Client", "Uncached", "Why, and the remedy", numbers=("Uncached",))
    for each in router.uncached:
        rows.add_row(plain(each.client), f"{each.requests:,}", plain(each.remedy, "yellow"))
    return rows


def _decisions(router: RouterStatus) -> RenderableType:
    if not (total := sum(router.decisions.values())):
        return "No recent requests."
    rows = table("Reason", "Attempts", "Share", "Meaning", numbers=("Attempts", "Share"))
    for reason, count in router.decisions.items():
        meaning = plain(router.reasons.get(reason, ""), "dim")
        rows.add_row(plain(reason), f"{count:,}", _percent(count / total), meaning)
    return rows


def _share(tokens: PromptTokens | None) -> str:
    return _percent(tokens.cached_share if tokens else None)


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"
