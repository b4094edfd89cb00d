"""`limpet admin`"""

import asyncio
import json
import ssl
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote

import aiohttp
import click
import uvloop
from pydantic import AfterValidator, BaseModel, Field
from yarl import URL

from limpet.router.config.key import Key
from limpet.router.http.routes import LOAD_ADAPTER, UNLOAD_ADAPTER
from limpet.tools.sources import Given

from .options import options_of
from .router_status import base_url, explain_failure
from .terminal import printable

_CONNECTS_WITHIN = 10
_LOOK_EVERY = 0.2


class Routers(BaseModel):
    """Those to tell. What the admin API changes is one router's alone, so each must hear."""

    router: list[Annotated[str, AfterValidator(base_url)]] = Field(
        default=["http://127.0.0.1:8000"], description="A router's URL. Repeat for each."
    )
    admin_key: Key | None = Field(default=None, description="Their admin key.")


class _Call(NamedTuple):
    """A call of the admin API, and what to say when it succeeds."""

    path: str
    success: str | Callable[[Any], str]
    model: str | None = None
    method: str = "POST"
    body: dict[str, Any] | None = None
    awaited: str | None = None  # an engine that must then become idle


class _Failed(Exception):
    """Its text follows the router's name in the report."""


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
    _tell_all(flags, _Call("admin/pause", "paused, and idle", model))


@admin.command()
@_model_option
@options_of(Routers)
def resume(model: str | None, **flags: Any) -> None:
    """Let held requests go."""
    _tell_all(flags, _Call("admin/resume", "resumed", model))


@admin.command()
@click.argument("engine")
@options_of(Routers)
def drain(engine: str, **flags: Any) -> None:
    """Give ENGINE no new requests, and return once it has finished its others."""
    path = _of_engine(engine, "drain")
    _tell_all(flags, _Call(path, f"{engine} is drained, and idle", awaited=engine))


@admin.command()
@click.argument("engine")
@options_of(Routers)
def undrain(engine: str, **flags: Any) -> None:
    """Give ENGINE requests again, unless it is stale."""
    success = partial(_describe_engine, engine, "is undrained")
    _tell_all(flags, _Call(_of_engine(engine, "resume"), success))


@admin.command()
@click.argument("engine")
@options_of(Routers)
def vouch(engine: str, **flags: Any) -> None:
    """Declare that ENGINE holds its model's newest weights, so that it may serve."""
    success = partial(_describe_engine, engine, "counts as holding the newest weights")
    _tell_all(flags, _Call(_of_engine(engine, "vouch"), success))


@admin.command("confirm-edit")
@options_of(Routers)
def confirm_edit(**flags: Any) -> None:
    """Let an edit of `limpet up`'s file go on, although it loses the trained weights."""
    _tell_all(flags, _Call("admin/confirm-edit", "the edit is confirmed"))


@admin.command("reset-caches")
@options_of(Routers)
def reset_caches(**flags: Any) -> None:
    """Empty every engine's caches."""
    _tell_all(flags, _Call("admin/reset-caches", "the caches are empty"))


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
    _tell_all(flags, _Call("admin/adapters", _describe_adapters, method="GET"))


@adapters.command()
@click.argument("name")
@click.argument("path")
@_base_option
@options_of(Routers)
def load(name: str, path: str, model: str | None, **flags: Any) -> None:
    """Load the adapter at PATH on the engines' machines, in place of any other called NAME."""
    body = {"lora_name": name, "lora_path": path, "load_inplace": True}
    _tell_all(flags, _Call(_of_model(model, LOAD_ADAPTER), f"{name} is loaded", body=body))


@adapters.command()
@click.argument("name")
@_base_option
@options_of(Routers)
def unload(name: str, model: str | None, **flags: Any) -> None:
    """Unload the adapter called NAME."""
    call = _Call(
        _of_model(model, UNLOAD_ADAPTER), f"no engine has {name}", body={"lora_name": name}
    )
    _tell_all(flags, call)


def _of_engine(engine: str, verb: str) -> str:
    return f"admin/engines/{quote(engine, safe='')}/{verb}"


def _rows_of(engine: str, document: Any) -> list[Any]:
    """Those of that engine, or of that server's ranks, in a list of engines."""
    rows = document["engines"]
    return [row for row in rows if engine in (row["name"], row["name"].rpartition("@")[0])]


def _describe_engine(engine: str, outcome: str, document: Any) -> str:
    """Says so if the engine still gets no requests because it is stale."""
    causes = [row["trouble"] for row in _rows_of(engine, document) if row["state"] == "stale"]
    return f"{engine} {outcome}" + (f", but is stale: {causes[0]}" if causes else "")


def _of_model(model: str | None, route: str) -> str:
    return f"admin/models/{quote(model, safe='')}{route}" if model else route.lstrip("/")


def _describe_adapters(document: Any) -> str:
    rows = (
        f"{each['name']} (of {each['model']}) on {', '.join(each['engines'])}"
        for each in document["adapters"]
    )
    return "; ".join(rows) or "no adapters"


def _tell_all(flags: dict[str, Any], call: _Call) -> None:
    routers = Given(flags).parse(Routers)
    if not routers.admin_key:
        raise click.UsageError("give --admin-key, or set LIMPET_ADMIN_KEY")
    urls = list(dict.fromkeys(routers.router))
    if failures := uvloop.run(_call_each(urls, routers.admin_key.get_secret_value(), call)):
        click.echo(f"It failed on {failures} of {len(urls)} routers.", err=True)
        sys.exit(1)


async def _call_each(urls: list[str], key: str, call: _Call) -> int:
    """All at once, since one router may never be idle while another still sends."""

    async def has_failed(url: str) -> bool:
        try:
            document = await _make(call, session, url)
        except _Failed as failure:
            _say(url, f"FAILED: {failure}")
            return True
        _say(url, call.success if isinstance(call.success, str) else call.success(document))
        return False

    async with aiohttp.ClientSession(
        headers={"x-api-key": key},
        timeout=aiohttp.ClientTimeout(connect=_CONNECTS_WITHIN),  # a pause takes as long as it must
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(), limit=0),
    ) as session:
        return sum(await asyncio.gather(*map(has_failed, urls)))


def _say(router: str, outcome: str) -> None:
    click.echo(printable(f"{URL(router).with_user(None)}: {outcome}"))


async def _make(call: _Call, session: aiohttp.ClientSession, router: str) -> Any:
    url = URL(f"{router.rstrip('/')}/{call.path}", encoded=True)
    query = {} if call.model is None else {"model": call.model}
    document = await _ask(session, call.method, url.with_query(query), call.body)
    while call.awaited and any(row["in_flight"] for row in _rows_of(call.awaited, document)):
        await asyncio.sleep(_LOOK_EVERY)
        document = await _ask(session, "GET", URL(router) / "admin/engines")
    return document


async def _ask(session: aiohttp.ClientSession, method: str, url: URL, sent: Any = None) -> Any:
    try:  # The key is for this address alone, so no redirect is followed.
        async with session.request(method, url, json=sent, allow_redirects=False) as reply:
            status, body = reply.status, await reply.read()
    except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
        raise _Failed(f"it {explain_failure(error)}") from None
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        document = json.loads(body)
        if status == 200 and document.keys() & {"engines", "paused", "adapters"}:
            return document
        if causes := "; ".join(_causes(document, may_be_gone=url.path.endswith(UNLOAD_ADAPTER))):
            raise _Failed(causes)
        return document
    raise _Failed(f"it does not answer as a Limpet router: HTTP {status}")


def _causes(document: Any, *, may_be_gone: bool) -> Iterator[str]:
    """Routers share engines, so one may find that another has just unloaded the adapter."""
    if "engines" not in document:
        yield document["error"]["message"]
        return
    for engine in document["engines"]:
        if may_be_gone and engine["status"] == 404 and "error" in engine["body"]:
            continue
        results = engine["routes"].values() if "routes" in engine else [engine]
        errors = dict.fromkeys(each["error"] for each in results if each["error"])
        yield from (f"{engine['name']}: {error}" for error in errors)
