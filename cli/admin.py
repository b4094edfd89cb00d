"""`limpet admin`"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import click
import uvloop
from pydantic import AfterValidator, BaseModel, Field
from yarl import URL

from limpet.router.config.key import Key
from limpet.router.http.routes import LOAD_ADAPTER, UNLOAD_ADAPTER
from limpet.tools.admin import Call, Refused, call_each, engine_path, engine_rows, model_path
from limpet.tools.sources import Given

from .options import options_of
from .router_status import base_url, explain_failure
from .terminal import printable


class Routers(BaseModel):
    """The routers to call. Routers share no state, so a change must be sent to each of them."""

    router: list[Annotated[str, AfterValidator(base_url)]] = Field(
        default=["http://127.0.0.1:8000"], description="A router's URL. Repeat for each."
    )
    admin_key: Key | None = Field(default=None, description="Their admin key.")


_model_option: Callable[[Any], Any] = click.option(
    "--model", help="Only this model's engines. By default, the whole fleet."
)


@click.group()
def admin() -> None:
    """Steer one router or several. Exits with 1 unless all of them did as they were told."""


@admin.command()
@_model_option
@options_of(Routers)
def pause(model: str | None, **flags: Any) -> None:
    """Hold new requests, and return once none is on an engine."""
    _tell_all(flags, Call("admin/pause", model), "paused, and idle")


@admin.command()
@_model_option
@options_of(Routers)
def resume(model: str | None, **flags: Any) -> None:
    """Let held requests go."""
    _tell_all(flags, Call("admin/resume", model), "resumed")


@admin.command()
@click.argument("engine")
@options_of(Routers)
def drain(engine: str, **flags: Any) -> None:
    """Give ENGINE no new requests, and return once it has finished its others."""
    path = engine_path(engine, "drain")
    _tell_all(flags, Call(path, awaited=engine), f"{engine} is drained, and idle")


@admin.command()
@click.argument("engine")
@options_of(Routers)
def undrain(engine: str, **flags: Any) -> None:
    """Give ENGINE requests again, unless it is stale."""
    success = partial(_describe_engine, engine, "is undrained")
    _tell_all(flags, Call(engine_path(engine, "resume")), success)


@admin.command()
@click.argument("engine")
@options_of(Routers)
def vouch(engine: str, **flags: Any) -> None:
    """Declare that ENGINE holds its model's newest weights, so that it may serve."""
    success = partial(_describe_engine, engine, "counts as holding the newest weights")
    _tell_all(flags, Call(engine_path(engine, "vouch")), success)


@admin.command("confirm-edit")
@options_of(Routers)
def confirm_edit(**flags: Any) -> None:
    """Let an edit of `limpet up`'s file go on, although it loses the trained weights."""
    _tell_all(flags, Call("admin/confirm-edit"), "the edit is confirmed")


@admin.command("reset-caches")
@options_of(Routers)
def reset_caches(**flags: Any) -> None:
    """Empty every engine's caches."""
    _tell_all(flags, Call("admin/reset-caches"), "the caches are empty")


@admin.group()
def adapters() -> None:
    """List, load or unload LoRA adapters on every engine of a model."""


_base_option: Callable[[Any], Any] = click.option(
    "--model", help="The base model. It is needed only in a fleet of several."
)


@adapters.command("list")
@options_of(Routers)
def list_adapters(**flags: Any) -> None:
    """Show each adapter, and the engines that have it."""
    _tell_all(flags, Call("admin/adapters", method="GET"), _describe_adapters)


@adapters.command()
@click.argument("name")
@click.argument("path")
@_base_option
@options_of(Routers)
def load(name: str, path: str, model: str | None, **flags: Any) -> None:
    """Load the adapter at PATH on the engines' machines, in place of any other called NAME."""
    body = {"lora_name": name, "lora_path": path, "load_inplace": True}
    _tell_all(flags, Call(model_path(model, LOAD_ADAPTER), body=body), f"{name} is loaded")


@adapters.command()
@click.argument("name")
@_base_option
@options_of(Routers)
def unload(name: str, model: str | None, **flags: Any) -> None:
    """Unload the adapter called NAME."""
    call = Call(model_path(model, UNLOAD_ADAPTER), body={"lora_name": name})
    _tell_all(flags, call, f"no engine has {name}")


def _describe_engine(engine: str, outcome: str, document: Any) -> str:
    """Says so if the engine still gets no requests because it is stale."""
    causes = [row["trouble"] for row in engine_rows(engine, document) if row["state"] == "stale"]
    return f"{engine} {outcome}" + (f", but is stale: {causes[0]}" if causes else "")


def _describe_adapters(document: Any) -> str:
    rows = (
        f"{each['name']} (of {each['model']}) on {', '.join(each['engines'])}"
        for each in document["adapters"]
    )
    return "; ".join(rows) or "no adapters"


def _tell_all(flags: dict[str, Any], call: Call, success: str | Callable[[Any], str]) -> None:
    """Prints a line for each router. `success` is that line, or makes it from the reply."""
    routers = Given(flags).parse(Routers)
    if not routers.admin_key:
        raise click.UsageError("give --admin-key, or set LIMPET_ADMIN_KEY")

    def report(router: str, outcome: Any) -> None:
        if isinstance(outcome, Refused):
            line = f"FAILED: {outcome}"
        elif isinstance(outcome, Exception):
            line = f"FAILED: it {explain_failure(outcome)}"
        else:
            line = success if isinstance(success, str) else success(outcome)
        click.echo(printable(f"{URL(router).with_user(None)}: {line}"))

    urls = list(dict.fromkeys(routers.router))
    failures = uvloop.run(call_each(urls, routers.admin_key.get_secret_value(), call, report))
    if failures:
        click.echo(f"It failed on {failures} of {len(urls)} routers.", err=True)
        sys.exit(1)
