"""Takes a call that was written for one vLLM server, and makes it on all of a model's."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..fleet.listing import Model
from ..http.errors import Refusal
from ..http.routes import LOAD_ADAPTER, UNLOAD_ADAPTER
from . import pauses
from .broadcast import Caller, FleetCall, Result, report
from .inventory import Inventory
from .updates import is_update

log = logging.getLogger(__name__)

_NEEDED_FIELDS = {LOAD_ADAPTER: ("lora_name", "lora_path"), UNLOAD_ADAPTER: ("lora_name",)}


class Control:
    """Chooses the servers for each call, and hands it to the part that follows its effect."""

    def __init__(
        self,
        fleet: Fleet,
        caller: Caller,
        inventory: Inventory,
        relist: Callable[[], Awaitable[None]],
    ) -> None:
        self.inventory = inventory
        self.weights = inventory.weights
        self._fleet = fleet
        self._caller = caller
        self._relist = relist
        self._calls: set[asyncio.Task[list[Result]]] = set()

    def close(self) -> None:
        for task in self._calls:
            task.cancel()

    async def answer(self, call: FleetCall) -> tuple[dict[str, Any], int]:
        for name in _NEEDED_FIELDS.get(call.route, ()):
            if not (call.fields.get(name) and isinstance(call.fields[name], str)):
                message = f"The body must be JSON, with text in `{name}`."
                raise Refusal(400, "invalid_adapter", message)
        model, servers = self._servers_for(call.model, str(call.fields.get("lora_name", "")))
        if call.method == "POST":
            log.info("The admin API sends %s to %d engines", call.route, len(servers))
        # It goes on if its caller leaves, or nobody would know which engines have changed.
        self._calls.add(task := asyncio.create_task(self._make(call, model, servers)))
        task.add_done_callback(self._calls.discard)
        return report(await asyncio.shield(task))

    async def _make(self, call: FleetCall, model: Model, servers: list[Engine]) -> list[Result]:
        if call.route in (LOAD_ADAPTER, UNLOAD_ADAPTER):
            results = await self.inventory.adapters.change(call, model, servers)
            await self._relist()
            return results
        if call.route in pauses.ROUTES:
            return await self.inventory.pauses.make(call, servers)
        if is_update(call):
            return await self.inventory.updates.make(call, model, servers)
        if call.route == "/init_weight_transfer_engine" and len(servers) > 1:
            return await self._join_in_order(call, servers)
        return await self._caller.pass_on(call, servers)

    async def _join_in_order(self, call: FleetCall, servers: list[Engine]) -> list[Result]:
        """Each server numbers its GPUs from `rank_offset`, so each needs an offset of its own."""
        fields = call.fields
        info = fields.get("init_info")
        if not (isinstance(info, dict) and type(offset := info.get("rank_offset")) is int):
            return await self._caller.pass_on(call, servers)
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
