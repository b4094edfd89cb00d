"""Makes one call on many servers, and answers for them all as one server would."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from ..dialects.metrics import Exposition
from ..fleet.served_model import Server
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool

Answer = tuple[dict[str, Any], int]  # This is a JSON document and its status.

NO_SUCH_ROUTE = (
    "it has no such route. vLLM has those for adapters with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
    "and the others in its development mode, with VLLM_SERVER_DEV_MODE=1"
)
_READING_TIMEOUT = 10  # This is for a question that changes nothing, in seconds.
_LONGEST_QUOTE = 500
_FALSE = ("false", "f", "no", "n", "off", "0")  # vLLM reads each of these in a query as false.


@dataclass(frozen=True)
class FleetCall:
    """A call to pass on. With no `model`, it is for the only one, or the one with the adapter."""

    method: str
    route: str
    query: str = ""
    body: bytes = b""
    model: str | None = None

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields of its body. A body that is no JSON object has none, and engines judge it."""
        with suppress(ValueError, TypeError, RecursionError):
            return {**json.loads(self.body)}
        return {}

    @cached_property
    def parameters(self) -> dict[str, str]:
        return dict(parse_qsl(self.query))

    def is_off(self, name: str) -> bool:
        """Whether its query turns off that parameter, which is on by default."""
        return self.parameters.get(name, "").lower() in _FALSE

    def text(self, name: str) -> str | None:
        """Returns that field of its body, if the field holds text."""
        value = self.fields.get(name)
        return value if isinstance(value, str) else None


class Result(NamedTuple):
    """What one server said to a call."""

    server: Server
    status: int | None = None
    body: Any = None  # This is parsed JSON, or else text.
    error: str | None = None
    is_unreachable: bool = False  # It could not be reached, so nothing was sent.

    @property
    def lacks_route(self) -> bool:
        return self.error == NO_SUCH_ROUTE

    def field(self, name: str) -> Any:
        return self.body.get(name) if isinstance(self.body, dict) else None


class NotSent(Exception):
    """No server got the call, because some failed to answer a question that had to come first."""

    def __init__(self, results: list[Result]) -> None:
        self.results = results


@dataclass(frozen=True)
class Caller:
    """Calls servers with the router's key. A failure is a result, and never an exception."""

    pool: ConnectionPool
    timeout: float

    async def pass_on(self, call: FleetCall, servers: Iterable[Server]) -> list[Result]:
        """Calls all servers at once, since those of a weight transfer wait for each other."""
        return await asyncio.gather(*(self.send(call, server) for server in servers))

    async def send(self, call: FleetCall, server: Server) -> Result:
        """Skips a server that is away, since a frozen process would hold up the whole reply."""
        engine = server.engine
        if server.is_away:
            error = f"it is {engine.state}" + (f": {engine.trouble}" if engine.trouble else "")
            return Result(server, error=error, is_unreachable=True)
        target = f"{call.route}?{call.query}" if call.query else call.route
        return await self._fetch(server, call.method, target, call.body, self.timeout)

    async def post(self, server: Server, route: str, fields: dict[str, Any]) -> Result:
        return await self._fetch(server, "POST", route, json.dumps(fields).encode(), self.timeout)

    async def read(self, server: Server, route: str) -> Result:
        return await self._fetch(server, "GET", route, b"", _READING_TIMEOUT)

    async def check_for_restart(self, server: Server, *, was_away: bool = False) -> None:
        """Reads its start time. If it was away, it has restarted unless that time is unchanged."""
        result = await self.read(server, "/metrics")
        text = "" if result.error else str(result.body)
        start_time = Exposition(text.encode()).reading().started
        if was_away and not (start_time and server.start_time):
            server.on_restart()
        server.on_start_time(start_time)

    async def _fetch(
        self, server: Server, method: str, target: str, body: bytes, timeout: float
    ) -> Result:
        try:
            status, reply = await fetch(
                self.pool, server.engine, target, timeout, method=method, body=body
            )
        except Unreachable as error:
            return Result(server, error=str(error), is_unreachable=True)
        except (Died, TimeoutError) as error:
            return Result(server, error=str(error) or "it did not answer in time")
        content = reply.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            content = json.loads(content)
        return Result(server, status, content, _fault(status, content))


def report(results: Sequence[Result]) -> Answer:
    """Gives each server's result, beside the fields that a script reads in one server's reply."""
    failed = [each for each in results if each.error]
    document = _merge([each.body for each in results if not each.error])
    document["success"] = not failed and document.get("success", True)
    document["engines"] = [
        {"name": server.name, "status": status, "body": body, "error": error}
        for server, status, body, error, _ in results
    ]
    if not failed:
        return document, 200
    first = failed[0]
    statuses = {each.status for each in results}
    count = f"{len(failed)} of {len(results)} engines failed"
    message = f"{count}. {first.server.name}: {first.error}"
    status = first.status if len(statuses) == 1 and first.status and first.status >= 400 else 502
    return document | {"error": {"message": message, "code": "engines_failed"}}, status


def _merge(bodies: Sequence[Any]) -> dict[str, Any]:
    """Joins the replies' fields. Counts are summed, and else only what all agree on is kept."""
    if not (bodies and all(isinstance(body, dict) for body in bodies)):
        return {}
    merged: dict[str, Any] = {}
    for name in bodies[0]:
        values = [body.get(name) for body in bodies]
        kinds = set(map(type, values))
        if kinds == {bool}:
            merged[name] = all(values)
        elif kinds == {int} and name == "aborted":
            merged[name] = sum(values)
        elif kinds == {list} and name in ("results", "mismatches"):
            merged[name] = [item for value in values for item in value]
    return _in_common(bodies) | merged


def _in_common(objects: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the fields on which all agree, at any depth."""
    common = {}
    for name, first in objects[0].items():
        values: list[Any] = [each.get(name) for each in objects]
        if values.count(first) == len(values):
            common[name] = first
        elif all(isinstance(value, dict) for value in values):
            common[name] = _in_common(values)
    return common


def _fault(status: int, content: Any) -> str | None:
    if status < 300:
        return None
    with suppress(TypeError, KeyError):
        return str(content["error"]["message"])[:_LONGEST_QUOTE]
    if status in (404, 405):
        return NO_SUCH_ROUTE
    return f"it answered {status}: {str(content)[:_LONGEST_QUOTE]}"
