"""Makes one call on many servers, and answers for them all as one server would."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..fleet.engine import Engine, State
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool

ABSENT = (State.STARTING, State.DOWN, State.LISTING)
READING_TIMEOUT = 10  # This is for a question that changes nothing, in seconds.
_LONGEST_QUOTE = 500
_NO_SUCH_ROUTE = (
    "it has no such route. vLLM has those for adapters with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
    "and the others with VLLM_SERVER_DEV_MODE=1"
)


@dataclass(frozen=True)
class FleetCall:
    """With no `model`, it is for the only one, or for the one that has the adapter."""

    method: str
    route: str
    query: str = ""
    body: bytes = b""
    model: str | None = None

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Its body. One that is not a JSON object has none, and is left for engines to judge."""
        with suppress(ValueError, TypeError, RecursionError):
            return {**json.loads(self.body)}
        return {}


class Result(NamedTuple):
    """What one server said. A server of several ranks is known by its first."""

    server: Engine
    status: int | None = None
    body: Any = None  # JSON, or else text
    error: str | None = None
    is_unreachable: bool = False  # It could not be reached, so nothing was sent.

    @property
    def lacks_route(self) -> bool:
        return self.error == _NO_SUCH_ROUTE


@dataclass(frozen=True)
class Caller:
    """Calls servers with the router's key. A failure is a result, and never an exception."""

    pool: ConnectionPool
    timeout: float

    async def call(self, server: Engine, method: str, target: str, body: bytes = b"") -> Result:
        try:
            status, reply = await fetch(
                self.pool, server, target, self.timeout, method=method, body=body
            )
        except Unreachable as error:
            return Result(server, error=str(error), is_unreachable=True)
        except (Died, TimeoutError) as error:
            return Result(server, error=str(error) or "it did not answer in time")
        content = reply.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            content = json.loads(content)
        return Result(server, status, content, _fault(status, content))

    async def broadcast(
        self, servers: Iterable[Engine], method: str, target: str, body: bytes = b""
    ) -> list[Result]:
        """All at once, since the engines of a weight transfer wait for each other."""

        async def call(server: Engine) -> Result:
            if server.state in ABSENT:  # a frozen one would hold up the reply
                return Result(server, error=f"it is {server.state}", is_unreachable=True)
            return await self.call(server, method, target, body)

        return await asyncio.gather(*map(call, servers))

    async def pass_on(self, call: FleetCall, servers: Iterable[Engine]) -> list[Result]:
        target = call.route + (call.query and f"?{call.query}")
        return await self.broadcast(servers, call.method, target, call.body)


def report(results: Sequence[Result]) -> tuple[dict[str, Any], int]:
    """Each server's result, beside the fields that a script reads in one server's reply."""
    failed = [each for each in results if each.error]
    document = _merge([each.body for each in results if not each.error])
    document["success"] = not failed and document.get("success", True)
    document["engines"] = [
        {"name": server.location.name, "status": status, "body": body, "error": error}
        for server, status, body, error, _ in results
    ]
    if not failed:
        return document, 200
    first, statuses = failed[0], {each.status for each in results}
    count = f"{len(failed)} of {len(results)} engines failed"
    message = f"{count}. {first.server.location.name}: {first.error}"
    status = first.status if len(statuses) == 1 and first.status and first.status >= 400 else 502
    return document | {"error": {"message": message, "code": "engines_failed"}}, status


def _merge(bodies: Sequence[Any]) -> dict[str, Any]:
    if not (bodies and all(isinstance(body, dict) for body in bodies)):
        return {}
    merged: dict[str, Any] = {}
    for name, first in bodies[0].items():
        values = [body.get(name) for body in bodies]
        kinds = set(map(type, values))
        if kinds == {bool}:
            merged[name] = all(values)
        elif kinds == {int} and name in ("world_size", "aborted"):
            merged[name] = sum(values)
        elif kinds == {list} and name in ("results", "mismatches"):
            merged[name] = [item for value in values for item in value]
        elif values.count(first) == len(values):
            merged[name] = first
    return merged


def _fault(status: int, content: Any) -> str | None:
    if status < 300:
        return None
    with suppress(TypeError, KeyError):
        return str(content["error"]["message"])[:_LONGEST_QUOTE]
    if status in (404, 405):
        return _NO_SUCH_ROUTE
    return f"it answered {status}: {str(content)[:_LONGEST_QUOTE]}"
