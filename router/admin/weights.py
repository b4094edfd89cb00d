"""Keeps traffic from a server that lacks its model's newest weights."""

import asyncio
import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from secrets import token_hex
from weakref import WeakKeyDictionary

from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..fleet.listing import Model
from ..http.errors import Refusal
from .broadcast import ABSENT, Caller, Result
from .restarts import Restarts

# Part: Tells which of a model's weight versions are the newest. It has no I/O.
#
# A version is the text that vLLM gives at `/weight_info`. It is `default` after a start, a stamp if
# a
# router passed an update on, and any other text if the trainer named it. Stamps hold the time, so
# any
# router can order them. Names are ordered only by seeing an engine go from one to the next.
DEFAULT = "default"

_STAMP = re.compile(r"limpet-(\d{13})-[0-9a-f]{6}")
_OLDER_VERSIONS_KEPT = 4096


class Versions:
    """Owns `newest`, which is empty before any update, and has several if they cannot be ordered.

    A version stays the newest until another replaces it, even if no engine holds it any more.
    """

    def __init__(self) -> None:
        self.newest: set[str] = set()
        self._older: dict[str, None] = {}  # An ordered set, so that the oldest can be dropped.
        self._latest_stamp = ""
        self._has_passed_update = False

    def is_behind(self, version: str | None) -> bool:
        return bool(self.newest) and version not in self.newest

    def new_stamp(self) -> str:
        """Returns a stamp later than any seen, even if another router's clock is ahead."""
        latest = _STAMP.fullmatch(self._latest_stamp)
        milliseconds = max(time.time_ns() // 10**6, int(latest[1]) + 1 if latest else 0)
        return f"limpet-{milliseconds:013d}-{token_hex(3)}"

    def on_update(self, version: str) -> None:
        """Records that this router passed the version on, so it replaces all others."""
        self._retire(set(self.newest))
        self._has_passed_update = version != DEFAULT
        if version != DEFAULT:
            self._add(version)

    def on_statement(self, version: str, before: str | None, held: Iterable[str | None]) -> None:
        """Records that an engine has gone from `before`, if that is known, to `version`.

        `held` are the versions that the model's engines held until now.
        """
        if version == DEFAULT:
            return
        if _STAMP.fullmatch(version) and version != self._latest_stamp:
            if version < self._latest_stamp:
                return
            self._retire({self._latest_stamp})
        elif before is None and self._has_passed_update and version not in self.newest:
            return  # It did not take this router's update, so what it holds came before that.
        elif version in self._older:
            # A trainer may use a name again, when it rolls back or begins a new run.
            begins_again = before == DEFAULT and self.newest.isdisjoint(held)
            if not (begins_again or before in self.newest):
                return
            self._retire(set(self.newest))
        self._retire({before} if before else set())
        self._add(version)

    def _add(self, version: str) -> None:
        self.newest.add(version)
        self._older.pop(version, None)
        if _STAMP.fullmatch(version):
            self._latest_stamp = max(self._latest_stamp, version)

    def _retire(self, versions: set[str]) -> None:
        self._older |= dict.fromkeys(versions & self.newest)
        self.newest -= versions
        while len(self._older) > _OLDER_VERSIONS_KEPT:
            del self._older[next(iter(self._older))]


log = logging.getLogger(__name__)

SET_VERSION = "/update_weight_version"

_LACK = "weights"
_BEHIND = "it lacks the last weight update, and waits for the next"
_UNREAD = "it may have restarted since the last weight update, and does not say what it holds"


@dataclass
class _Holding:
    """What is known of one server's weights."""

    # What the router takes it to hold. It is None if it missed an update or is yet to be read.
    version: str | None = None
    # What it last said. That differs from `version` only if the router saw something since.
    stated: str | None = None
    has_route: bool = True
    is_unread: bool = True  # It has not been read since it joined or restarted.
    open_calls: int = 0  # These may change its version, so a reading means nothing meanwhile.
    known_at: float = 0  # A reading that was asked for before this time is out of date.


@dataclass
class _Record:
    """What is known of one model's weights."""

    versions: Versions = field(default_factory=Versions)
    may_be_lost: bool = False  # The operator has confirmed a restart that loses the update.
    judged: frozenset[str] = frozenset()  # These were the newest when all servers were last judged.


class Weights:
    """Joins what servers state to what this router saw, and marks those that are behind as stale.

    A statement counts when it differs from the server's last one. So a server that missed an update
    cannot undo that by repeating itself, and one that took an update but no stamp still serves.
    """

    def __init__(self, fleet: Fleet, caller: Caller, restarts: Restarts) -> None:
        self._fleet = fleet
        self._caller = caller
        self._restarts = restarts
        self._records = defaultdict[Model, _Record](_Record)
        self._holdings = WeakKeyDictionary[Engine, _Holding]()
        # A server has no listing until it is first admitted, but is judged before that.
        self._models = WeakKeyDictionary[Engine, Model]()
        restarts.listeners.append(self._on_restart)

    def holds_update(self, model_names: Collection[str]) -> bool:
        """Whether any of these models is known to have trained weights, which a restart loses.

        That stays true after every server has lost them, until `forget`.
        """
        models = (model for model in self._records if not model.isdisjoint(model_names))
        return any(map(self.is_updated, models))

    def forget(self) -> None:
        """Accepts the loss of the trained weights, as the operator has confirmed it.

        A model's update stops counting once none of its servers holds it.
        """
        for model, record in list(self._records.items()):
            record.may_be_lost = True
            self.judge(model)

    def is_updated(self, model: Model) -> bool:
        return bool(self._records[model].versions.newest)

    def is_behind(self, server: Engine) -> bool:
        holding = self._holding(server)
        return self._versions_of(server).is_behind(None if holding.is_unread else holding.version)

    def faults(self) -> Iterator[str]:
        """Yields a sentence for each model whose servers differ, if none is known to be newer."""
        for model, record in self._records.items():
            newest = record.versions.newest
            servers = self._servers_of(model) if len(newest) > 1 else ()
            names = {self._holding(e).version: e.location.name for e in servers if e.capacity}
            if len(differing := [names[each] for each in names if each in newest]) > 1:
                yield (
                    f"{differing[0]} and {differing[1]} hold different weights, and the newest "
                    "cannot be told, so both serve. Update them, or run `limpet admin vouch` "
                    "for an engine that has the right ones."
                )

    # What servers say.

    def on_return(self, server: Engine, model: Model) -> None:
        """Notes which model it serves, now that it has joined or come back."""
        if self._models.get(server) != model:
            self._holdings.pop(server, None)
            self._models[server] = model

    def on_statement(self, server: Engine, version: str | None, asked: float) -> bool:
        """Takes in a reading, which is None if it has no such route. Call `judge` to act on it.

        Returns whether the server has gone back to `default`, as it does when it restarts.
        """
        holding = self._holding(server)
        if holding.open_calls or asked < holding.known_at:
            return False
        holding.known_at = asked
        holding.is_unread = False
        holding.has_route = version is not None
        version = DEFAULT if version is None else version
        before, holding.stated = holding.stated, version
        # The first word of a server that took an update is what it held before its stamp failed.
        if version == before or (before is None and holding.version not in (None, DEFAULT)):
            return False
        model = self._models[server]
        record = self._records[model]
        if version != DEFAULT:
            held = (self._holding(each).version for each in self._servers_of(model))
            record.may_be_lost &= version in record.versions.newest
            record.versions.on_statement(version, before, held)
        holding.version = version
        return version == DEFAULT and before is not None

    def has_news(self, model: Model) -> bool:
        """Whether a statement has changed what is newest, and the servers are yet to be judged."""
        record = self._records[model]
        is_lost = record.may_be_lost and not self._has_holder(model)
        return is_lost or record.versions.newest != record.judged

    def judge(self, model: Model) -> None:
        """Marks each of the model's servers as stale or not, by what is known now."""
        record = self._records[model]
        if record.may_be_lost and not self._has_holder(model):
            for server in self._servers_of(model):
                if self._holding(server).version in record.versions.newest:
                    del self._holdings[server]  # If it comes back with the update, that is news.
            record = self._records[model] = _Record()
        record.judged = frozenset(record.versions.newest)
        with self._fleet.one_change():
            for server in self._servers_of(model):
                self.judge_server(server)

    def judge_server(self, server: Engine) -> None:
        holding = self._holding(server)
        cause = None
        if self.is_behind(server):
            cause = _UNREAD if holding.is_unread and holding.stated != DEFAULT else _BEHIND
        self._fleet.set_lack(server, _LACK, cause)

    # What this router does.

    @contextmanager
    def changing(self, servers: Sequence[Engine]) -> Iterator[None]:
        """Ignores readings that overlap the block, since they may show either side of a change."""
        holdings = [self._holding(server) for server in servers]
        for holding in holdings:
            holding.open_calls += 1
        try:
            yield
        finally:
            for holding in holdings:
                holding.open_calls -= 1
                holding.known_at = time.monotonic()

    def on_update(self, model: Model, holders: Collection[Engine], name: str | None = None) -> str:
        """Records that only these servers hold the newest weights, and returns their version."""
        record = self._records[model]
        record.may_be_lost = False
        version = record.versions.new_stamp() if name is None else name
        record.versions.on_update(version)
        for server in self._servers_of(model):
            holding = self._holding(server)
            holding.version = version if server in holders else None
            holding.is_unread &= server not in holders
        self.judge(model)
        return version

    def correction(self, server: Engine) -> str | None:
        """Returns what it should state instead, for other routers to judge it as this one does.

        One that took the newest weights needs their version. One that missed them needs `default`
        if it states their version all the same, because the trainer has used that name before.
        """
        holding = self._holding(server)
        newest = self._versions_of(server).newest
        if holding.version == holding.stated or holding.open_calls or not holding.has_route:
            return None
        if holding.version in newest:
            return holding.version
        return DEFAULT if holding.stated in newest else None

    async def restate(self, server: Engine) -> None:
        """Gives the server its correction, if it needs one and can be reached."""
        if server.state not in ABSENT and (version := self.correction(server)):
            result = await self._stamp(server, version)
            if result and result.error:
                log.warning("%s took no weight version: %s", server.name, result.error)

    def needs_start_time(self, server: Engine) -> bool:
        """Whether it cannot state a version, and the router holds none for it yet."""
        holding = self._holding(server)
        return not holding.has_route and holding.version in (None, DEFAULT)

    async def vouch_for(self, server: Engine) -> None:
        """Takes the operator's word that it holds the newest weights, and has it state that."""
        if server.state in ABSENT:
            raise Refusal(409, "engine_is_out", f"{server.location.name} is {server.state}.")
        model = self._models[server]
        newest = self._records[model].versions.newest
        await self._restarts.check(server)  # Only a restart from now on takes the word back.
        holding = self._holding(server)
        if len(newest) == 1:
            [version] = newest
            if (result := await self._stamp(server, version)) and result.error:
                message = f"{server.location.name} took no weight version: {result.error}"
                raise Refusal(502, "engine_failed", message)
            holding.version = version
            holding.is_unread = False
            self.judge_server(server)
        elif newest:
            # Several versions may be the newest, so this chooses the one that the server holds.
            servers = self._servers_of(model) if holding.version in newest else [server]
            alike = [each for each in servers if self._holding(each).version == holding.version]
            self.on_update(model, alike)
            await asyncio.gather(*map(self.restate, alike))

    async def _stamp(self, server: Engine, version: str) -> Result | None:
        """Has the server state that version from now on. Returns None if it has no such route."""
        holding = self._holding(server)
        if not holding.has_route:
            return None
        body = json.dumps({"new_version": version}).encode()
        with self.changing([server]):
            result = await self._caller.call(server, "POST", SET_VERSION, body)
            if not result.error:
                holding.stated = version
        return None if result.lacks_route else result

    def _on_restart(self, server: Engine) -> None:
        """Drops what only the router knew of it. What it stated itself is simply read again."""
        if holding := self._holdings.get(server):
            if holding.version != holding.stated:
                holding.version = DEFAULT
            holding.is_unread = True
            holding.known_at = time.monotonic()
            self.judge_server(server)

    def _holding(self, server: Engine) -> _Holding:
        return self._holdings.get(server) or self._holdings.setdefault(server, _Holding())

    def _versions_of(self, server: Engine) -> Versions:
        return self._records[self._models[server]].versions

    def _servers_of(self, model: Model) -> list[Engine]:
        servers = (ranks[0] for ranks in self._fleet.servers.values())
        return [server for server in servers if self._models.get(server) == model]

    def _has_holder(self, model: Model) -> bool:
        present = (server for server in self._servers_of(model) if server.state not in ABSENT)
        return self.is_updated(model) and not all(map(self.is_behind, present))
