"""Takes a call that was written for one vLLM server, and makes it on all servers of a model."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from ..fleet.served_model import ServedModel, Server
from ..http.errors import Refusal
from ..http.routes import LOAD_ADAPTER, UNLOAD_ADAPTER
from ..placement.policy import Policy
from ..scheduler.sent_files import SentFiles
from .broadcast import NO_SUCH_ROUTE, Answer, Caller, FleetCall, NotSent, Result, report
from .engine_load import joined_metrics
from .inventory import Inventory
from .pauses import Pauses
from .weights import is_update

log = logging.getLogger(__name__)

# The prefix cache goes last, or stale entries of the other two could fill it again.
RESET_ROUTES = ("/reset_mm_cache", "/reset_encoder_cache", "/reset_prefix_cache")
_RESET_TIMEOUT = 60  # This is in seconds.
_NEEDED_FIELDS = {LOAD_ADAPTER: ("lora_name", "lora_path"), UNLOAD_ADAPTER: ("lora_name",)}


class ModelCalls:
    """Chooses the servers for each call, and hands it to the part that records its effect."""

    def __init__(
        self,
        caller: Caller,
        inventory: Inventory,
        policy: Policy,
        sent_files: SentFiles,
        relist: Callable[[], Awaitable[None]],
    ) -> None:
        self.inventory = inventory
        self._caller = caller
        self._pauses = Pauses(inventory.fleet, caller)
        self._policy = policy
        self._sent_files = sent_files
        self._relist = relist
        self._tasks: set[asyncio.Task[list[Result]]] = set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def answer(self, call: FleetCall) -> Answer:
        for name in _NEEDED_FIELDS.get(call.route, ()):
            if not call.text(name):
                message = f"The body must be JSON, with text in `{name}`."
                raise Refusal(400, "invalid_adapter", message)
        model = self._model_for(call)
        servers = model.listed_servers
        if call.method == "POST":
            log.info("The admin API sends %s to %d engines", call.route, len(servers))

        # The call goes on if its caller leaves, or nobody would know which engines have changed.
        task = asyncio.create_task(self._make(call, model, servers))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            document, status = report(await asyncio.shield(task))
            if call.route == "/get_world_size" and status == 200 and not call.is_off("include_dp"):
                document["world_size"] = await self.inventory.ranks.count_workers(servers)
        except NotSent as error:
            return report(error.results)
        return document, status

    async def metrics(self, model: str) -> bytes:
        """Returns the load of a model's servers, under vLLM's own names."""
        servers = self.model_named(model).present_servers
        results = await asyncio.gather(*(self._caller.read(each, "/metrics") for each in servers))
        return joined_metrics(results)

    def model_named(self, name: str) -> ServedModel:
        return self._model_for(FleetCall("GET", "", model=name))

    async def reset_caches(self) -> Answer:
        """Makes all three of vLLM's cache calls, on every server of every model."""
        caller = replace(self._caller, timeout=_RESET_TIMEOUT)

        async def reset(server: Server) -> dict[str, Any]:
            routes = {}
            for route in RESET_ROUTES:
                call = FleetCall("POST", route)
                result = await caller.send(call, server)
                self._forget_emptied_cache(call, result)
                routes[route] = {"status": result.status, "error": _why_not_emptied(result)}
            is_done = not any(each["error"] for each in routes.values())
            return {"name": server.name, "success": is_done, "routes": routes}

        reports = await asyncio.gather(*map(reset, self.inventory.servers.values()))
        is_done = all(each["success"] for each in reports)
        return {"success": is_done, "engines": reports}, 200 if is_done else 502

    async def _make(
        self, call: FleetCall, model: ServedModel, servers: list[Server]
    ) -> list[Result]:
        if call.route in (LOAD_ADAPTER, UNLOAD_ADAPTER):
            results = await self.inventory.adapters.change(call, model, servers)
            await self._relist()
            return results
        if is_update(call):
            return await self.inventory.weights.update(call, model, servers)
        ranks = self.inventory.ranks
        if call.route == "/init_weight_transfer_engine":
            return await ranks.join(call, model, servers)
        if call.route == "/collective_rpc":
            return await ranks.pass_on(call, model, servers)
        handlers = {
            "/pause": self._pauses.pause,
            "/resume": self._pauses.resume,
            "/sleep": self._pauses.sleep,
            "/wake_up": self._pauses.wake_up,
        }
        results = await handlers.get(call.route, self._caller.pass_on)(call, servers)
        for result in results:
            self._forget_emptied_cache(call, result)
        return results

    def _forget_emptied_cache(self, call: FleetCall, result: Result) -> None:
        """Placement must not keep a request waiting for a cache that no longer holds its prompt."""
        for engine in () if _why_not_emptied(result) else result.server.ranks:
            if _empties_prefix_cache(call):
                self._policy.forget(engine.name)
            if _empties_processor_cache(call):
                self._sent_files.on_cache_reset(engine)

    def _model_for(self, call: FleetCall) -> ServedModel:
        models = [model for model in self.inventory.models.values() if model.listed_servers]
        if not models:
            raise Refusal(503, "not_ready", "No engine has started.", {"Retry-After": "2"})
        name = call.model or call.text("lora_name") or ""
        chosen = [model for model in models if model.answers_to(name)]
        if call.model and not chosen:
            raise Refusal(404, "model_not_found", f"No engine serves {call.model[:200]!r}.")
        chosen = chosen or models
        if len(chosen) > 1:
            message = (
                "The call could be for several models. "
                "Name one in the path, as in /admin/models/MODEL/v1/load_lora_adapter."
            )
            raise Refusal(400, "ambiguous_model", message)
        return chosen[0]


def _empties_prefix_cache(call: FleetCall) -> bool:
    """A weight update is not among these calls, since vLLM keeps its cache through one."""
    if call.route == "/sleep":
        return call.parameters.get("level") != "0"
    if call.route == "/pause":
        return not call.is_off("clear_cache")
    return call.route in ("/reset_prefix_cache", "/release_kv_cache_memory")


def _empties_processor_cache(call: FleetCall) -> bool:
    empties_all = _empties_prefix_cache(call) and call.route != "/reset_prefix_cache"
    return empties_all or call.route == "/reset_mm_cache"


def _why_not_emptied(result: Result) -> str | None:
    if result.status == 404:
        return NO_SUCH_ROUTE
    if not result.error and result.field("success") is False:
        return "it declined, as it does while requests run; drain it and try again"
    return result.error
