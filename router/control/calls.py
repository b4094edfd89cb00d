"""Takes a call that was written for one vLLM server, and makes it on all of a model's."""

import asyncio
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..fleet.engine import Engine
from ..fleet.exposition import Reading
from ..fleet.fleet import Fleet, until_idle
from ..fleet.listing import Listing
from ..fleet.prober import Prober
from ..http.errors import Refusal
from ..http.routes import LOAD_ADAPTER, UNLOAD_ADAPTER
from ..upstream.pool import Pool
from .adapters import Adapters
from .broadcast import Caller, Result, report
from .weights import Model, Weights

log = logging.getLogger(__name__)

_LOADS_WEIGHTS = re.compile(r"(re)?load_weights|update_(weight|named_param)")  # a worker's method


class FleetCall(NamedTuple):
    """With no `model`, it is for the only one, or for the one that has the adapter."""

    method: str
    route: str
    query: str = ""
    body: bytes = b""
    model: str | None = None


class Control:
    """Makes such calls, and brings a server that was away up to date before it takes requests."""

    def __init__(self, fleet: Fleet, pool: Pool, prober: Prober, patience: float) -> None:
        self._fleet, self._prober, self._caller = fleet, prober, Caller(pool, patience)
        self.weights, self._adapters = Weights(fleet, pool), Adapters(fleet, self._caller)
        self._started = WeakKeyDictionary[Engine, bytes]()
        self._calls: set[asyncio.Task[list[Result]]] = set()
        prober.on_listing, prober.prepare = self._adapters.on_listing, self._prepare

    def close(self) -> None:
        for task in self._calls:
            task.cancel()

    async def answer(self, call: FleetCall) -> tuple[dict[str, Any], int]:
        fields = _fields_of(call)
        model, servers = self._servers_for(call.model, str(fields.get("lora_name", "")))
        if call.method == "POST":
            log.info("The admin API sends %s to %d engines", call.route, len(servers))
        # It goes on if its caller leaves, or nobody would know which engines have changed.
        self._calls.add(task := asyncio.create_task(self._make(call, fields, model, servers)))
        task.add_done_callback(self._calls.discard)
        return report(await asyncio.shield(task))

    def on_reading(self, engine: Engine, reading: Reading) -> None:
        """Notices a restart that was over between two probes."""
        if reading.started and not engine.rank:
            if self._started.get(engine, reading.started) != reading.started:
                self._adapters.on_restart(engine)
                self.weights.on_restart(engine, reading.started)
            self._started[engine] = reading.started

    async def _prepare(self, server: Engine, listing: Listing, body: bytes) -> bool:
        has_changed = await self._adapters.catch_up(server, listing, body)
        await self.weights.check(server, listing)
        return has_changed

    async def _make(
        self, call: FleetCall, fields: dict[str, Any], model: Model, servers: list[Engine]
    ) -> list[Result]:
        route = call.route
        if route in (LOAD_ADAPTER, UNLOAD_ADAPTER):
            results = await self._adapters.change(servers, route, fields)
            await self._prober.relist()
            return results
        if route == "/sleep":
            return await self._sleep(call, servers)
        if route == "/init_weight_transfer_engine" and len(servers) > 1:
            return await self._join_in_order(call, fields, servers)
        results = await self._broadcast(call, servers)
        method = str(fields.get("method")) if route == "/collective_rpc" else ""
        if route == "/wake_up":
            self._set_asleep([each for each in results if not _still_sleeps(each)], False)
        elif route == "/start_weight_update":
            self.weights.on_start(model, results)
        elif route in ("/update_weights", "/finish_weight_update") or _LOADS_WEIGHTS.match(method):
            await self.weights.on_part(model, results, is_last=route == "/finish_weight_update")
        return results

    async def _sleep(self, call: FleetCall, servers: list[Engine]) -> list[Result]:
        """vLLM aborts what it is running, so that finishes first unless the call names a `mode`."""
        engines = [engine for server in servers for engine in self._fleet.ranks_of(server)]
        with self._fleet.holding(engines):
            if "mode=" not in call.query:
                await until_idle(engines)
            self._set_asleep(results := await self._broadcast(call, servers), True)
        return results

    def _set_asleep(self, results: Sequence[Result], is_asleep: bool) -> None:
        """Their gauges have the last word, but the next reading may be seconds away."""
        with self._fleet.one_change():
            for result in results:
                for engine in () if result.error else self._fleet.ranks_of(result.server):
                    self._fleet.set_asleep(engine, is_asleep)

    async def _join_in_order(
        self, call: FleetCall, fields: dict[str, Any], servers: list[Engine]
    ) -> list[Result]:
        """Each server numbers its GPUs from `rank_offset`, so each needs an offset of its own."""
        info = fields.get("init_info")
        if not (isinstance(info, dict) and type(offset := info.get("rank_offset")) is int):
            return await self._broadcast(call, servers)
        sizes = await self._caller.broadcast(servers, "GET", "/get_world_size")
        if any(each.error for each in sizes):
            return sizes
        bodies = []
        for size in sizes:
            bodies.append(json.dumps(fields | {"init_info": info | {"rank_offset": offset}}))
            offset += size.body["world_size"]
        calls = (
            self._caller.call(server, "POST", call.route, body.encode())
            for server, body in zip(servers, bodies, strict=True)
        )
        return await asyncio.gather(*calls)

    async def _broadcast(self, call: FleetCall, servers: Sequence[Engine]) -> list[Result]:
        target = call.route + (call.query and f"?{call.query}")
        return await self._caller.broadcast(servers, call.method, target, call.body)

    def _servers_for(self, model: str | None, adapter: str) -> tuple[Model, list[Engine]]:
        groups: dict[Model, list[Engine]] = {}
        for server, *_ in self._fleet.servers.values():
            if server.listing:
                groups.setdefault(server.listing.bases, []).append(server)
        if not groups:
            raise Refusal(503, "not_ready", "No engine has started.", {"Retry-After": "2"})

        def listing(name: str) -> list[Model]:
            return [
                key
                for key, servers in groups.items()
                if any(each.listing and name in each.listing.models for each in servers)
            ]

        chosen = listing(model) if model else listing(adapter) or list(groups)
        if not chosen:
            raise Refusal(404, "model_not_found", f"No engine serves {str(model)[:200]!r}.")
        if len(chosen) > 1:
            message = (
                "The call could be for several models. "
                "Name one in the path, as in /admin/models/MODEL/v1/load_lora_adapter."
            )
            raise Refusal(400, "ambiguous_model", message)
        return chosen[0], groups[chosen[0]]


def _still_sleeps(result: Result) -> bool:
    """With `tags`, vLLM wakes only in part."""
    return isinstance(result.body, dict) and result.body.get("status") == "sleeping"


def _fields_of(call: FleetCall) -> dict[str, Any]:
    """A body that the router need not read is left for the engines to judge."""
    fields = {}
    with suppress(ValueError, TypeError, RecursionError):
        fields = {**json.loads(call.body)}
    needed = {LOAD_ADAPTER: ("lora_name", "lora_path"), UNLOAD_ADAPTER: ("lora_name",)}
    for name in needed.get(call.route, ()):
        if not (fields.get(name) and isinstance(fields[name], str)):
            raise Refusal(400, "invalid_adapter", f"The body must be JSON, with text in `{name}`.")
    return fields
