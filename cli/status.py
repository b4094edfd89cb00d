"""`limpet status`"""

import json
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.text import Text

from .options import Given, options_of
from .router_status import EngineStatus, PromptTokens, Requests, RouterStatus, Target, fetch_status
from .terminal import condition, plain, show, table

_MODELS_SHOWN = 3
_COLOURS = {"serving": "green", "failing": "red", "not ready": "red"}


@click.command()
@options_of(Target)
@click.option("--json", "as_json", is_flag=True, help="Print /status.json as it is.")
def status(as_json: bool, **flags: Any) -> None:
    """Show a running router's condition, engines, load, cache savings, decisions and clients."""
    target = Given(flags).parse(Target)
    router, document = fetch_status(target)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        parts = (_engines, _model_loads, _caches, _uncached, _decisions, _usage)
        show(_summary(target, router), *filter(None, (part(router) for part in parts)))


def _summary(target: Target, router: RouterStatus) -> RenderableType:
    verdict = plain(router.verdict, f"bold {_COLOURS.get(router.verdict, 'yellow')}")
    up = sum(engine.healthy for engine in router.members)
    in_flight = sum(engine.in_flight for engine in router.engines)
    return Group(
        Text.assemble(plain(target.name), " is ", verdict, plain(f" ({router.policy} policy)")),
        *(plain(cause, "yellow") for cause in router.causes),
        plain(_outcomes(router)),
        plain(_savings(router)),
        plain(
            f"{up} of {len(router.members)} engines up, {in_flight:,} in flight, "
            f"{router.queued_requests:,} queued, {router.buffered_bytes / 2**20:.1f} MiB held"
        ),
    )


def _outcomes(router: RouterStatus) -> str:
    requests = router.requests
    share = f" ({_percent(requests.failed_share)})" if requests.failed else ""
    counts = [f"{requests.served:,} served", f"{requests.failed:,} failed{share}"]
    others = {"refused (4xx)": requests.refused, "abandoned": requests.abandoned}
    counts += [f"{count:,} {outcome}" for outcome, count in others.items() if count]
    return f"Requests in the last {router.window_seconds / 60:g} minutes: {', '.join(counts)}"


def _savings(router: RouterStatus) -> str:
    tokens, members = router.prompt_tokens, router.members
    reporting = sum(engine.prompt_tokens is not None for engine in members)
    share = f"{_share(tokens)} of {tokens.total:,}" if tokens.total else "-"
    gap = f" (counted by {reporting} of {len(members)} engines)" if reporting < len(members) else ""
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
            f"{engine.limit:,}",
            _share(engine.prompt_tokens),
            plain(f"{engine.mm_cache or ''} {_percent(engine.hit_rate.mm)}".strip()),
            _models(engine),
        )
    troubles = ((engine.name, engine.outage or engine.trouble) for engine in router.engines)
    return Group(rows, *(plain(f"{name}: {why}", "yellow") for name, why in troubles if why))


def _outcome_cells(requests: Requests) -> tuple[RenderableType, ...]:
    failed = plain(_percent(requests.failed_share), "red" if requests.failed else "")
    return f"{requests.served:,}", failed, f"{requests.retried:,}"


def _models(engine: EngineStatus) -> Text:
    names, others = engine.models[:_MODELS_SHOWN], engine.models[_MODELS_SHOWN:]
    return plain(", ".join(names) + (f", {len(others)} more" if others else ""))


def _model_loads(router: RouterStatus) -> RenderableType | None:
    if not router.models:
        return None
    numbers = ("Engines up", "Saturation")
    rows = table("Model", *numbers, "Waiting", numbers=numbers)
    for model in router.models:
        waiting = ", ".join(f"{n:,} {priority}" for priority, n in model.waiting.items() if n)
        saturation = _percent(model.saturation)
        rows.add_row(plain(model.name), f"{model.engines_up:,}", saturation, plain(waiting or "0"))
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
