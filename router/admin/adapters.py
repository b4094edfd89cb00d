"""Keeps the LoRA adapters of a model the same on all of its vLLM servers."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ..fleet.adapter_history import Paths, marked, stamp_at, stamp_of
from ..fleet.fleet import Fleet
from ..fleet.listing import Listing, Listings
from ..fleet.served_model import ServedModel, Server
from ..http.errors import Refusal
from ..http.routes import LOAD_ADAPTER, UNLOAD_ADAPTER
from .broadcast import Caller, FleetCall, Result

log = logging.getLogger(__name__)

_OUTDATED = "it holds an adapter that was replaced or unloaded"


class Adapters:
    """Passes loads and unloads on, and keeps traffic from a server that missed one.

    It also brings such a server up to date, but only while `may_change_engines` allows.
    """

    def __init__(
        self, fleet: Fleet, caller: Caller, may_change_engines: Callable[[], bool]
    ) -> None:
        self._fleet = fleet
        self._caller = caller
        self._may_change_engines = may_change_engines
        self._lock = asyncio.Lock()  # Every server must get two changes in the same order.

    async def change(
        self, call: FleetCall, model: ServedModel, servers: list[Server]
    ) -> list[Result]:
        """Passes a load or an unload on, and records which servers missed it."""
        name = call.fields["lora_name"]
        async with self._lock:
            earlier = {s.adapters.paths[name] for s in model.servers if name in s.adapters.paths}
            stamp = model.adapters.new_stamp(name)
            model.changing_adapter = name
            try:
                path, results = await self._send(call, model, servers, stamp, earlier)
            finally:
                model.changing_adapter = None
        done = {each.server for each in results if not each.error or _was_unloaded(call, each)}
        if all(each.error for each in results) and not (done and earlier):
            return results  # Nothing has changed.
        model.adapters.on_change(name, stamp, path, earlier, call.fields)
        with self._fleet.one_change():
            for server in set(model.servers) - done:
                server.adapters.is_owed = True
                listing = server.engine.listing
                if name in server.adapters.paths or (listing and name in listing.paths):
                    self._set_stale(server, True)
        return results

    def on_return(self, server: Server, listing: Listing) -> None:
        """Notes that a server has joined or was away, before it is given any request."""
        engine = server.engine
        model = server.model
        # A server that was running when the router started may lack an adapter on purpose.
        if engine.since > model.first_seen or engine.has_started or engine.trouble:
            server.adapters.is_owed = True
        server.adapters.revision = None
        # Peers that are admitted at the same moment must be judged against what this one holds.
        for name, path in listing.paths.items():
            if stamp_of(path) is not None and name != model.changing_adapter:
                model.adapters.on_listed(name, path, None, None)

    async def check(self, server: Server, listing: Listing) -> bool:
        """Judges a server by its list, and mends what it can. Returns whether to list it again."""
        held = server.adapters
        history = server.model.adapters
        is_unchanged = _are_same(listing.paths, held.paths)
        if is_unchanged and held.revision == history.revision:
            held.paths = listing.paths
            return False
        if not (is_unchanged or held.is_new or held.has_restarted):
            # Either somebody has changed its adapters, or it has restarted.
            await self._caller.check_for_restart(server)
        revision = history.revision
        # The list that the health check read may be from before the latest change.
        paths = await self._read_paths(server) if revision else listing.paths
        if paths is None or revision != history.revision:
            if history.outdated(listing.paths):
                self._set_stale(server, True)
            return paths is not None
        _record_list(server, paths)
        return await self._catch_up(server, paths) or not _are_same(paths, listing.paths)

    async def _send(
        self, call: FleetCall, model: ServedModel, servers: list[Server], stamp: int, held: set[str]
    ) -> tuple[str | None, list[Result]]:
        """Returns the path that the servers were given, and what they said."""
        if call.route == UNLOAD_ADAPTER:
            return None, await self._caller.pass_on(call, servers)
        name = call.fields["lora_name"]
        path = call.fields["lora_path"]
        body = json.dumps(call.fields | {"lora_path": marked(path, stamp)}).encode()
        results = await self._caller.pass_on(replace(call, body=body), servers)
        may_be_on_a_hub = not path.startswith(("/", "~", "."))
        if not (may_be_on_a_hub and all(each.error for each in results)):
            return marked(path, stamp), results
        # A name on a hub takes no mark. So it is sent as it is, unless it has been used before.
        history = model.adapters
        is_held = path in held or path == (history.load_of(name) or {}).get("lora_path")
        if (is_held and call.fields.get("load_inplace")) or history.was_replaced(name, path):
            message = (
                "vLLM would answer from the old adapter's cache. "
                "Load the new one from a folder, or under another name."
            )
            raise Refusal(409, "same_adapter", message)
        return path, await self._caller.pass_on(call, servers)

    async def _catch_up(self, server: Server, paths: Paths) -> bool:
        """Mends the adapters that are outdated or missing. Returns whether it tried any."""
        held = server.adapters
        history = server.model.adapters
        revision = history.revision
        outdated = history.outdated(paths)
        missing = history.missing(paths) if held.is_owed else []
        if outdated:
            self._set_stale(server, True)
        names = [*outdated, *missing] if self._may_change_engines() else []
        mended = [name for name in names if await self._mend(server, name, name in paths)]
        if names and revision != history.revision:
            # A change came meanwhile, and what the server was just given may be out of date.
            self._set_stale(server, True)
        elif {*outdated, *names} <= set(mended):
            held.is_owed = False
            held.revision = None if names else revision
            self._set_stale(server, False)
        return bool(names)

    async def _mend(self, server: Server, name: str, is_held: bool) -> bool:
        """Repeats the newest load, or else unloads. Returns False if an outdated one may remain."""
        held = server.adapters
        if name == server.model.changing_adapter and not server.is_away:
            return False  # The change that is under way goes to it, and must not be overwritten.
        if load := server.model.adapters.load_of(name):
            result = await self._caller.post(server, LOAD_ADAPTER, load | {"load_inplace": is_held})
            if not result.error:
                held.paths = {**held.paths, name: load["lora_path"]}
                return True
            if not result.lacks_route:
                log.warning("%s cannot load the adapter %r: %s", server.name, name, result.error)
        if not is_held:
            return True  # It does not list the adapter, so it gets no requests for it.
        if (await self._caller.post(server, UNLOAD_ADAPTER, {"lora_name": name})).error:
            return False
        # Its next list must not read as if somebody had unloaded the adapter from the fleet.
        held.paths = {key: path for key, path in held.paths.items() if key != name}
        return True

    async def _read_paths(self, server: Server) -> Paths | None:
        result = await self._caller.read(server, "/v1/models")
        return None if result.error else Listings().read(json.dumps(result.body).encode()).paths

    def _set_stale(self, server: Server, is_stale: bool) -> None:
        self._fleet.set_lack(server.engine, "adapters", _OUTDATED if is_stale else None)


def _record_list(server: Server, paths: Paths) -> None:
    """Tells the model's history which adapters the server gained or lost since its last list."""
    model = server.model
    held = server.adapters
    before = None if held.is_new or held.has_restarted else held.paths
    started = None
    if held.is_new and server.start_time:
        with suppress(ValueError):
            started = stamp_at(float(server.start_time)) or None
    held.paths = paths
    held.is_new = False
    held.has_restarted = False
    for name, path in paths.items():
        if name != model.changing_adapter:
            model.adapters.on_listed(name, path, before, started)
    for name, path in (before or {}).items():
        if name in paths or name == model.changing_adapter:
            continue
        if not any(name in peer.adapters.paths for peer in model.present_servers):
            model.adapters.on_gone(name, path)


def _was_unloaded(call: FleetCall, result: Result) -> bool:
    """A 404 for an unload means that the server is already without the adapter."""
    return call.route == UNLOAD_ADAPTER and result.status == 404 and not result.lacks_route


def _are_same(paths: Paths, others: Paths) -> bool:
    """Lists that are alike share one object, which spares comparing hundreds of adapters."""
    return paths is others or paths == others
