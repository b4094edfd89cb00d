"""Keeps the LoRA adapters of a model the same on all of its vLLM servers."""

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..fleet.listing import Listing, Listings, Model
from ..http.errors import Refusal
from ..http.routes import LOAD_ADAPTER, UNLOAD_ADAPTER
from .adapter_history import AdapterHistory, Paths, marked, stamp_at, stamp_of
from .broadcast import ABSENT, READING_TIMEOUT, Caller, FleetCall, Result
from .restarts import Restarts

log = logging.getLogger(__name__)

_LACK = "adapters"
_OUTDATED = "it holds an adapter that was replaced or unloaded"


@dataclass
class _Holding:
    """What is known of one server's adapters."""

    model: Model
    paths: Paths = field(default_factory=dict)  # These are from its last list.
    is_new: bool = True  # The history has yet to take in any list of it.
    has_restarted: bool = False  # It has done so since its last list.
    # It joined, was away or missed a load, so it is given the adapters that it lacks.
    is_owed_adapters: bool = False
    # The revision of the history with which `paths` were last found to agree.
    revision: int | None = None


class Adapters:
    """Passes loads and unloads on, and keeps traffic from a server that missed one.

    It also brings such a server up to date, but only while `may_change_engines` allows.
    """

    def __init__(
        self,
        fleet: Fleet,
        caller: Caller,
        restarts: Restarts,
        may_change_engines: Callable[[], bool],
    ) -> None:
        self._fleet = fleet
        self._caller = caller
        self._restarts = restarts
        self._may_change_engines = may_change_engines
        self._histories = defaultdict[Model, AdapterHistory](AdapterHistory)
        self._first_listed: dict[Model, float] = {}
        self._holdings = WeakKeyDictionary[Engine, _Holding]()
        self._lock = asyncio.Lock()  # Every server must get two changes in the same order.
        # Lists show either side of the change that is under way, so that adapter is not judged.
        self._changing: tuple[Model, str] | None = None
        restarts.listeners.append(self._on_restart)

    def has_history(self, model: Model) -> bool:
        return self._histories[model].revision > 0

    def faults(self) -> Iterator[str]:
        """Yields a sentence for each model whose servers differ, if none is known to be newer."""
        servers = (ranks[0] for ranks in self._fleet.servers.values())
        lists = {each.listing: each for each in servers if each.listing and each.capacity}
        first_seen: dict[tuple[Model, str], tuple[str, Engine]] = {}
        faults: dict[Model, str] = {}
        for listing, server in lists.items():
            for name, path in listing.paths.items():
                other_path, other = first_seen.setdefault((listing.bases, name), (path, server))
                if path == other_path or (listing.bases, name) == self._changing:
                    continue
                if not (stamp_of(path) and stamp_of(other_path)):
                    faults[listing.bases] = (
                        f"{other.location.name} and {server.location.name} hold different versions "
                        f"of the adapter {name[:200]!r}, and the newest cannot be told, so both "
                        "serve. Load it again through the router, or start them alike."
                    )
        return iter(faults.values())

    # What this router does.

    async def change(self, call: FleetCall, model: Model, servers: list[Engine]) -> list[Result]:
        name = call.fields["lora_name"]
        history = self._histories[model]
        async with self._lock:
            holdings = [each for each in self._holdings.values() if each.model == model]
            earlier = {each.paths[name] for each in holdings if name in each.paths}
            stamp = history.new_stamp(name)
            self._changing = model, name
            try:
                path, results = await self._send(call, model, servers, stamp, earlier)
            finally:
                self._changing = None
        # A 404 for an unload means that the server is already without the adapter.
        done = {each.server for each in results if not each.error or _is_gone(call, each)}
        if all(each.error for each in results) and not (done and earlier):
            return results
        history.on_change(name, stamp, path, earlier, call.fields)
        with self._fleet.one_change():
            for server, holding in self._holdings.items():
                if holding.model == model and server not in done:
                    holding.is_owed_adapters = True
                    if name in holding.paths or (server.listing and name in server.listing.paths):
                        self._fleet.set_lack(server, _LACK, _OUTDATED)
        return results

    async def _send(
        self, call: FleetCall, model: Model, servers: Sequence[Engine], stamp: int, held: set[str]
    ) -> tuple[str | None, list[Result]]:
        """Returns the path that the servers were given, and what they said."""
        if call.route == UNLOAD_ADAPTER:
            return None, await self._caller.pass_on(call, servers)
        name, path = call.fields["lora_name"], call.fields["lora_path"]
        body = json.dumps(call.fields | {"lora_path": marked(path, stamp)}).encode()
        results = await self._caller.pass_on(replace(call, body=body), servers)
        may_be_on_a_hub = not path.startswith(("/", "~", "."))  # A hub's names take no mark.
        if not (may_be_on_a_hub and all(each.error for each in results)):
            return marked(path, stamp), results
        history = self._histories[model]
        is_held = path in held or path == (history.load_of(name) or {}).get("lora_path")
        if (is_held and call.fields.get("load_inplace")) or history.was_replaced(name, path):
            message = (
                "vLLM would answer from the old adapter's cache. "
                "Load the new one from a folder, or under another name."
            )
            raise Refusal(409, "same_adapter", message)
        return path, await self._caller.pass_on(call, servers)

    # What servers say.

    def on_return(self, server: Engine, listing: Listing) -> None:
        """Notes that it has joined or was away, before it is given any request."""
        model = listing.bases
        holding = self._holdings.get(server)
        if not holding or holding.model != model:
            holding = self._holdings[server] = _Holding(model)
        # A server that was running when the router started may lack an adapter on purpose.
        has_joined = server.since > self._first_listed.setdefault(model, time.monotonic())
        holding.is_owed_adapters |= has_joined or server.has_started or bool(server.trouble)
        holding.revision = None
        # Peers that are admitted at the same moment must be judged against what this one holds.
        for name, path in listing.paths.items():
            if stamp_of(path) is not None and (model, name) != self._changing:
                self._histories[model].on_listed(name, path, None, None)

    async def check(self, server: Engine, listing: Listing) -> bool:
        """Judges a server by its list, and mends what it can. Returns whether to list it again."""
        holding = self._holdings[server]
        history = self._histories[holding.model]
        is_unchanged = _are_same(listing.paths, holding.paths)
        if is_unchanged and holding.revision == history.revision:
            holding.paths = listing.paths
            return False
        if not (is_unchanged or holding.is_new or holding.has_restarted):
            await self._restarts.check(server)  # Either somebody changed it, or it has restarted.
        revision = history.revision
        # The list that the health check read may be from before the latest change.
        own = await self._read_list(server) if revision else listing.paths
        if own is None or revision != history.revision:
            if history.outdated(listing.paths):
                self._fleet.set_lack(server, _LACK, _OUTDATED)
            return own is not None
        self._learn(server, own)
        return await self._catch_up(server, own) or not _are_same(own, listing.paths)

    def _learn(self, server: Engine, own: Paths) -> None:
        holding = self._holdings[server]
        model = holding.model
        history = self._histories[model]
        before = None if holding.is_new or holding.has_restarted else holding.paths
        started = self._restarts.started_at(server) if holding.is_new else None
        holding.paths = own
        holding.is_new = False
        holding.has_restarted = False
        for name, path in own.items():
            if (model, name) != self._changing:
                history.on_listed(name, path, before, stamp_at(started) if started else None)
        for name, path in (before or {}).items():
            if not (name in own or (model, name) == self._changing or self._is_listed(model, name)):
                history.on_gone(name, path)

    async def _catch_up(self, server: Engine, own: Paths) -> bool:
        """Returns whether it tried to change the server."""
        holding = self._holdings[server]
        history = self._histories[holding.model]
        revision = history.revision
        outdated = history.outdated(own)
        missing = history.missing(own) if holding.is_owed_adapters else []
        if outdated:
            self._fleet.set_lack(server, _LACK, _OUTDATED)
        names = [*outdated, *missing] if self._may_change_engines() else []
        mended = [name for name in names if await self._mend(server, name, name in own)]
        if names and revision != history.revision:
            # A change came meanwhile, and what the server was just given may be out of date.
            self._fleet.set_lack(server, _LACK, _OUTDATED)
        elif {*outdated, *names} <= set(mended):
            holding.is_owed_adapters = False
            holding.revision = None if names else revision
            self._fleet.set_lack(server, _LACK, None)
        return bool(names)

    async def _mend(self, server: Engine, name: str, is_held: bool) -> bool:
        """Gives it the newest load, or else unloads its own. Returns False if that one remains."""
        holding = self._holdings[server]
        model = holding.model
        if (model, name) == self._changing and server.state not in ABSENT:
            return False  # The change that is under way goes to it, and must not be overwritten.
        if load := self._histories[model].load_of(name):
            result = await self._post(server, LOAD_ADAPTER, load | {"load_inplace": is_held})
            if not result.error:
                holding.paths = {**holding.paths, name: load["lora_path"]}
                return True
            if not result.lacks_route:
                log.warning("%s cannot load the adapter %r: %s", server.name, name, result.error)
        if not is_held:
            return True  # It does not list the adapter, so it gets no requests for it.
        if (await self._post(server, UNLOAD_ADAPTER, {"lora_name": name})).error:
            return False
        # Its next list must not read as if somebody had unloaded the adapter from the fleet.
        holding.paths = {key: path for key, path in holding.paths.items() if key != name}
        return True

    def _on_restart(self, server: Engine) -> None:
        if (holding := self._holdings.get(server)) and not holding.is_new:
            holding.has_restarted = True
            holding.is_owed_adapters = True
            holding.revision = None

    def _is_listed(self, model: Model, name: str) -> bool:
        return any(
            holding.model == model and name in holding.paths
            for server, holding in self._holdings.items()
            if server.state not in (*ABSENT, State.LEAVING)
        )

    async def _read_list(self, server: Engine) -> Paths | None:
        caller = replace(self._caller, timeout=READING_TIMEOUT)
        result = await caller.call(server, "GET", "/v1/models")
        return None if result.error else Listings().read(json.dumps(result.body).encode()).paths

    async def _post(self, server: Engine, route: str, body: dict[str, Any]) -> Result:
        return await self._caller.call(server, "POST", route, json.dumps(body).encode())


def _is_gone(call: FleetCall, result: Result) -> bool:
    return call.route == UNLOAD_ADAPTER and result.status == 404 and not result.lacks_route


def _are_same(paths: Paths, others: Paths) -> bool:
    """Lists that are alike share one object, which spares comparing hundreds of adapters."""
    return paths is others or paths == others
