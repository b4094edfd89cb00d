"""Keeps the LoRA adapters of a model the same on all of its vLLM servers."""

import asyncio
import json
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..fleet.listing import Listing
from ..http.errors import Refusal
from ..http.routes import LOAD_ADAPTER, UNLOAD_ADAPTER
from .adapter_paths import is_marked, marked
from .broadcast import ABSENT, Caller, Result

log = logging.getLogger(__name__)

_LACK, _MISSED = "adapters", "it missed a change of an adapter"
_PATIENCE_FOR_A_LIST = 5


@dataclass
class _Standing:
    """How far one server may be behind its peers."""

    is_behind: bool
    missed: set[str] = field(default_factory=set)  # the adapters that changed without it


class Adapters:
    """What a server should have is what its peers list, so every router comes to the same."""

    def __init__(self, fleet: Fleet, caller: Caller) -> None:
        self._fleet, self._caller = fleet, caller
        self._standings = WeakKeyDictionary[Engine, _Standing]()
        self._listed_since = WeakKeyDictionary[Engine, float]()
        # For a model with no server left up: the last list, and since when its server had listed.
        self._last_lists: dict[frozenset[str], tuple[bytes, float]] = {}
        self._options: dict[str, dict[str, Any]] = {}  # of each load, which no list shows
        self._removed: set[tuple[str, str]] = set()  # unmarked names and paths, which caches keep
        self._lock = asyncio.Lock()  # so that every server gets two changes in the same order
        self._changes = 0

    async def change(
        self, servers: Sequence[Engine], route: str, body: dict[str, Any]
    ) -> list[Result]:
        name, model = body["lora_name"], servers[0].listing and servers[0].listing.bases
        async with self._lock:
            # One that is catching up meanwhile may yet be given the earlier adapter.
            in_step = {each for each in servers if not self._is_behind(each)}
            earlier = self._paths_of(name)
            results = await self._send(servers, route, body)
        if all(each.error for each in results):
            return results
        self._changes += 1
        self._removed.update((name, path) for path in earlier if not is_marked(path))
        self._options.pop(name, None)
        if route == LOAD_ADAPTER:
            self._options[name] = body
        for server, status, _, error in results:
            if error and not (route == UNLOAD_ADAPTER and status == 404):
                in_step.discard(server)
        for server in set(self._standings) - in_step:
            if server.listing is None or server.listing.bases == model:
                self._fall_behind(server, name)
        return results

    def on_restart(self, server: Engine) -> None:
        if standing := self._standings.get(server):
            standing.is_behind = True

    def on_listing(self, server: Engine, listing: Listing, body: bytes) -> None:
        if not (self._is_behind(server) or server.state in ABSENT):
            self._last_lists[listing.bases] = body, self._listed_since[server]

    async def catch_up(self, server: Engine, listing: Listing, body: bytes) -> bool:
        """Returns whether it may have changed the server's list."""
        if listing.kind != "vllm":
            self._fleet.set_lack(server, _LACK, None)
            return False
        standing = self._standings.setdefault(server, _Standing(True))
        if not (standing.is_behind or server.state in ABSENT):
            return False
        standing.is_behind, own = True, _adapters_in(body)
        changes, wanted = self._changes, await self._of_peers(server, listing)
        outdated = standing.missed & (own.keys() - wanted.keys())
        for name, path in wanted.items():
            if own.get(name) == path:
                continue
            load = {"lora_name": name, "lora_path": path, "load_inplace": name in own}
            result = await self._post(server, LOAD_ADAPTER, self._options.get(name, {}) | load)
            if result.error and name in own and (is_marked(path) or name in standing.missed):
                outdated.add(name)
            if result.error and not result.lacks_route:
                log.warning("%s cannot load the adapter %r: %s", server.name, name, result.error)
        unloads = [await self._post(server, UNLOAD_ADAPTER, {"lora_name": n}) for n in outdated]
        if any(each.error for each in unloads):
            self._fleet.set_lack(server, _LACK, "it holds an adapter that was replaced or unloaded")
        elif changes != self._changes:
            self._fleet.set_lack(server, _LACK, _MISSED)  # its next probe tries again
        else:
            self._standings[server] = _Standing(False)
            self._listed_since.setdefault(server, time.monotonic())
            self._fleet.set_lack(server, _LACK, None)
        return bool(outdated) or not wanted.items() <= own.items()

    async def _send(
        self, servers: Sequence[Engine], route: str, body: dict[str, Any]
    ) -> list[Result]:
        if route == LOAD_ADAPTER:
            path = body["lora_path"]
            new = json.dumps(body | {"lora_path": marked(path)}).encode()
            results = await self._caller.broadcast(servers, "POST", route, new)
            may_be_on_a_hub = not path.startswith(("/", "~", "."))  # whose names take no mark
            if not (may_be_on_a_hub and all(each.error for each in results)):
                return results
            name = body["lora_name"]
            is_in_place = body.get("load_inplace") and path in self._paths_of(name)
            if is_in_place or (name, path) in self._removed:
                message = (
                    "vLLM would answer from the old adapter's cache. "
                    "Load the new one from a folder, or under another name."
                )
                raise Refusal(409, "same_adapter", message)
        return await self._caller.broadcast(servers, "POST", route, json.dumps(body).encode())

    def _paths_of(self, name: str) -> set[str]:
        lists = (_adapters_in(body) for body, _ in self._last_lists.values())
        return {each[name] for each in lists if name in each}

    def _is_behind(self, server: Engine) -> bool:
        return server not in self._standings or self._standings[server].is_behind

    def _fall_behind(self, server: Engine, name: str) -> None:
        standing = self._standings[server]
        standing.is_behind = True
        standing.missed.add(name)
        if server.state in ABSENT or (server.listing and name in server.listing.models):
            self._fleet.set_lack(server, _LACK, _MISSED)

    async def _of_peers(self, server: Engine, listing: Listing) -> Mapping[str, str]:
        """Engines that a router finds running when it starts are left as they are."""
        is_new = server.has_started or bool(server.trouble)
        peers = {
            peer.listing: peer
            for peer, since in self._listed_since.items()
            if peer.listing and peer.listing.bases == listing.bases and peer.is_reachable
            if not self._is_behind(peer) and (is_new or since < server.since)
        }
        quick = replace(self._caller, patience=_PATIENCE_FOR_A_LIST)
        lists = await quick.broadcast(peers.values(), "GET", "/v1/models")
        if bodies := [json.dumps(each.body).encode() for each in lists if not each.error]:
            return {name: path for body in bodies for name, path in _adapters_in(body).items()}
        last, since = self._last_lists.get(listing.bases, (b"", 0))
        return _adapters_in(last) if is_new or since < server.since else {}

    async def _post(self, server: Engine, route: str, body: dict[str, Any]) -> Result:
        return await self._caller.call(server, "POST", route, json.dumps(body).encode())


def _adapters_in(body: bytes) -> dict[str, str]:
    """Each one's path, from a list of models."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        cards = json.loads(body)["data"]
        return {card["id"]: card["root"] for card in cards if card.get("parent")}
    return {}
