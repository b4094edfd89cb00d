"""`limpet where` ranks a running router's engines for an image, with the router's own code."""

import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import RenderableType

from limpet.router.fleet.catalog import ModelIndex
from limpet.router.fleet.engine import State
from limpet.router.media.digest import digest_file, digest_media, digest_salt, salted
from limpet.router.media.hints import RoutingHints
from limpet.router.placement.policy import Choice
from limpet.router.placement.rendezvous import rank
from limpet.router.placement.sticky import Sticky
from limpet.router.telemetry.status_schema import EngineStatus
from limpet.tools.sources import Given

from .options import options_of
from .router_status import Target, fetch_status
from .terminal import condition, plain, printable, show, table

_URL = re.compile(r"data:|[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_CAVEAT = "A session id, a uuid, a cache salt, other images, earlier turns or load can move it."


@click.command()
@click.argument("image")
@click.option("--model", help="The model that the request names. Needed if engines differ.")
@options_of(Target)
def where(image: str, model: str | None, **flags: Any) -> None:
    """Show which engine an image goes to.

    IMAGE is a file, keyed as if it were sent inline, or a URL, which is keyed by its text and never
    fetched. The answer is for a request with only that image. A session id, a uuid, other images,
    earlier turns or load can move a request, and its x-limpet-reason header then says why.

    Each named client has homes of its own, so give that client's key.
    """
    target = Given(flags).parse(Target)
    key = digest_media(image) if _URL.match(image) else _key_of_file(Path(image))
    router, _ = fetch_status(target)
    if router.cache_salt:
        key = salted(key, digest_salt(router.cache_salt))
    ranking = rank(key, _engines_for(model and router.aliases.get(model, model), router.members))
    usable = [engine for engine in ranking if engine.has_room]

    choice = None
    if router.policy != "sticky":
        verdict = f"This router's policy is {router.policy}, which ignores the ranking."
    elif not usable:
        verdict = "No engine can take it now, so it would wait."
    else:
        choice = Sticky()(RoutingHints(media=(key,)), len(ranking)).choose(ranking, usable)
        assert choice is not None, "only a pinned request waits while an engine has room"
        verdict = f"It would go to {choice.engine.name} now ({choice.reason})."
    caveats = [plain(_CAVEAT, "dim")] if choice else []
    show(plain(f"Key {key:016x}"), _ranking(ranking, choice), plain(verdict, "bold"), *caveats)


def _key_of_file(path: Path) -> int:
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                return digest_file(memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))
        path.stat()
        cause = "the file is empty" if path.is_file() else "it is not a regular file"
    except OSError as error:
        cause = str(error.strerror)
    raise click.UsageError(f"cannot read {printable(str(path)[:200])}: {cause}")


def _engines_for(model: str | None, engines: list[EngineStatus]) -> Sequence[EngineStatus]:
    if not engines:
        raise click.ClickException("The router has no engines.")
    index = ModelIndex(engines, _models_of)
    if model is None:
        if len({frozenset(engine.models) for engine in engines if engine.models}) <= 1:
            return engines
        problem = "the engines differ, so name one"
    elif (serving := index.get(model)) is not None:
        return serving
    elif len(index.models) == 1 and not index.wildcards:
        return engines  # The engines may accept names for their one model that they do not list.
    else:
        problem = "no engine serves it"
    raise click.UsageError(f"--model: {problem}. {printable(index.describe_models())}")


def _models_of(engine: EngineStatus) -> frozenset[str] | None:
    return None if engine.state == State.STARTING else frozenset(engine.models)


def _ranking(
    ranking: Sequence[EngineStatus], choice: Choice[EngineStatus] | None
) -> RenderableType:
    numbers = ("Rank", "Weight", "In flight")
    rows = table("Rank", "Engine", "State", "Weight", "In flight", "", numbers=numbers)
    for place, engine in enumerate(ranking, 1):
        marks = {"home": place == 1, "goes here now": choice and engine is choice.engine}
        rows.add_row(
            str(place),
            plain(engine.name),
            condition(engine),
            f"{engine.weight:g}",
            f"{engine.in_flight:,}",
            plain(", ".join(mark for mark, applies in marks.items() if applies), "bold"),
        )
    return rows
