"""Makes one call of the admin API on several routers, for `limpet admin`."""

import asyncio
import json
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from yarl import URL

from limpet.router.http.routes import UNLOAD_ADAPTER

_CONNECT_TIMEOUT = 10
_POLL_INTERVAL = 0.2


class Call(NamedTuple):
    """A call of the admin API."""

    path: str
    model: str | None = None
    method: str = "POST"
    body: dict[str, Any] | None = None
    awaited: str | None = None  # an engine that must be idle before the call counts as done


class Refused(Exception):
    """A router answered, but did not do as it was told. The message says why."""


async def call_each(
    routers: Sequence[str], key: str, call: Call, report: Callable[[str, Any], None]
) -> int:
    """Returns the number of routers that failed. `report` gets each one's reply, or its error.

    The routers are called at the same time, since an engine may never be idle while one of them
    still sends it requests.
    """

    async def has_failed(router: str) -> bool:
        try:
            document = await _call_one(session, router, call)
        except (Refused, aiohttp.ClientError, TimeoutError, UnicodeError) as error:
            report(router, error)
            return True
        report(router, document)
        return False

    async with aiohttp.ClientSession(
        headers={"x-api-key": key},
        # There is no total timeout, since a pause lasts as long as the slowest request.
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT),
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(), limit=0),
    ) as session:
        return sum(await asyncio.gather(*map(has_failed, routers)))


def engine_path(engine: str, verb: str) -> str:
    return f"admin/engines/{quote(engine, safe='')}/{verb}"


def model_path(model: str | None, route: str) -> str:
    return f"admin/models/{quote(model, safe='')}{route}" if model else route.lstrip("/")


def engine_rows(engine: str, document: Any) -> list[Any]:
    """Returns an engine's row of a router's list of engines, or a row for each of its ranks."""
    rows = document["engines"]
    return [row for row in rows if engine in (row["name"], row["name"].rpartition("@")[0])]


async def _call_one(session: aiohttp.ClientSession, router: str, call: Call) -> Any:
    url = URL(f"{router.rstrip('/')}/{call.path}", encoded=True)
    query = {} if call.model is None else {"model": call.model}
    document = await _ask(session, call.method, url.with_query(query), call.body)
    while call.awaited and any(row["in_flight"] for row in engine_rows(call.awaited, document)):
        await asyncio.sleep(_POLL_INTERVAL)
        document = await _ask(session, "GET", URL(router) / "admin/engines")
    return document


async def _ask(session: aiohttp.ClientSession, method: str, url: URL, sent: Any = None) -> Any:
    # The key is for this address alone, so no redirect is followed.
    async with session.request(method, url, json=sent, allow_redirects=False) as reply:
        body = await reply.read()
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        document = json.loads(body)
        if reply.status == 200 and document.keys() & {"engines", "paused", "adapters"}:
            return document
        if causes := "; ".join(_causes(document, may_be_gone=url.path.endswith(UNLOAD_ADAPTER))):
            raise Refused(causes)
        return document
    raise Refused(f"it does not answer as a Limpet router: HTTP {reply.status}")


def _causes(document: Any, *, may_be_gone: bool) -> Iterator[str]:
    """Yields each error in a router's reply.

    With `may_be_gone`, an engine's 404 is no error: another router has just unloaded the adapter.
    """
    if "engines" not in document:
        yield document["error"]["message"]
        return
    for engine in document["engines"]:
        if may_be_gone and engine["status"] == 404 and "error" in engine["body"]:
            continue
        results = engine["routes"].values() if "routes" in engine else [engine]
        errors = dict.fromkeys(each["error"] for each in results if each["error"])
        yield from (f"{engine['name']}: {error}" for error in errors)
