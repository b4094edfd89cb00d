"""What is known of a base model and of each of its servers: weights, adapters and pauses.

This file has no I/O. The `admin` package asks the servers and records their answers here, and these
records then tell the fleet which servers are stale or paused.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from .adapter_history import AdapterHistory, Paths, stamp_of
from .engine import Engine, State
from .fleet import Fleet
from .listing import ModelNames
from .weight_versions import DEFAULT, Versions

# A server in one of these states must be read again before it gets a request.
AWAY = (State.STARTING, State.DOWN, State.LISTING)

_BEHIND = "it lacks the last weight update, and waits for the next"
_UNREAD = "it may have restarted since the last weight update, and does not say what it holds"


class ServedModel:
    """The servers that list the same base model, and the newest weights and adapters for it.

    The record outlasts its servers, so one that comes back with old weights is still found stale.
    A model is known by all of its names together, since two sets of weights may share one name.
    """

    def __init__(self, fleet: Fleet, names: ModelNames) -> None:
        self.names = names
        self.servers: list[Server] = []  # This includes servers that are not yet admitted.
        self.first_seen = time.monotonic()
        self.versions = Versions()
        self.open_update: OpenUpdate | None = None
        # A trainer may send tensors one call at a time, with no start or finish around them.
        self.sent_tensors: set[str] = set()
        self.may_lose_update = False  # The operator has confirmed a restart that loses it.
        self.adapters = AdapterHistory()
        # While an adapter is loaded or unloaded, lists show either state, so it is not judged.
        self.changing_adapter: str | None = None
        self._fleet = fleet
        self._judged: set[str] = set()  # These versions were the newest at the last `judge`.

    @property
    def listed_servers(self) -> list["Server"]:
        """The servers that have been admitted, whether or not they are up now."""
        return [server for server in self.servers if server.engine.listing]

    @property
    def present_servers(self) -> list["Server"]:
        return [server for server in self.servers if not server.is_away]

    @property
    def is_updated(self) -> bool:
        """Whether the model has trained weights, which a restart loses."""
        return bool(self.versions.newest)

    @property
    def needs_judging(self) -> bool:
        """Whether the newest versions have changed since the servers were last judged."""
        return self._has_lost_update() or self.versions.newest != self._judged

    def answers_to(self, name: str) -> bool:
        """Whether that is one of its names, or the name of an adapter that a server lists."""
        listings = (server.engine.listing for server in self.servers)
        return name in self.names or any(each and each.models.get(name) for each in listings)

    def on_update(self, holders: Collection["Server"], name: str | None = None) -> None:
        """Records that only these servers hold the newest weights, which get a stamp if unnamed."""
        self.may_lose_update = False
        version = self.versions.new_stamp() if name is None else name
        self.versions.on_update(version)
        for server in self.servers:
            if server in holders:
                server.weights.version = version
                server.weights.is_unread = False
            else:
                server.weights.version = None
        self.judge()

    def judge(self) -> None:
        """Marks each server as stale or not, by what is known now of its weights."""
        if self._has_lost_update():
            for server in self.servers:
                if server.weights.version in self.versions.newest:
                    server.weights = HeldWeights()  # If it returns with the update, that is news.
            self.versions = Versions()
            self.may_lose_update = False
        self._judged = set(self.versions.newest)
        with self._fleet.one_change():
            for server in self.servers:
                server.judge()

    def weights_fault(self) -> str | None:
        """Returns a sentence if servers take requests with weights that cannot be ordered."""
        names = {s.weights.version: s.name for s in self.servers if s.engine.capacity}
        differing = [name for version, name in names.items() if version in self.versions.newest]
        if len(differing) < 2:
            return None
        return (
            f"{differing[0]} and {differing[1]} hold different weights, and the newest "
            "cannot be told, so both serve. Update them, or run `limpet admin vouch` "
            "for an engine that has the right ones."
        )

    def adapters_fault(self) -> str | None:
        """Returns a sentence if servers take requests with adapters that cannot be ordered."""
        lists = {s.engine.listing: s for s in self.servers if s.engine.capacity}
        first_seen: dict[str, tuple[str, Server]] = {}
        for listing, server in lists.items():
            for name, path in listing.paths.items() if listing else ():
                other_path, other = first_seen.setdefault(name, (path, server))
                if path == other_path or name == self.changing_adapter:
                    continue
                if not (stamp_of(path) and stamp_of(other_path)):
                    return (
                        f"{other.name} and {server.name} hold different versions "
                        f"of the adapter {name[:200]!r}, and the newest cannot be told, so both "
                        "serve. Load it again through the router, or start them alike."
                    )
        return None

    def _has_lost_update(self) -> bool:
        if not self.may_lose_update:
            return False
        return not self.is_updated or all(server.is_behind for server in self.present_servers)


class Server:
    """One server process, with all of its ranks. Calls go to `engine`, which is the first rank."""

    def __init__(self, fleet: Fleet, ranks: list[Engine]) -> None:
        self.ranks = ranks
        self.engine = ranks[0]
        self.name = self.engine.location.name
        self.model = ServedModel(fleet, ModelNames())  # Its first list names the real model.
        self.weights = HeldWeights()
        self.adapters = HeldAdapters()
        self.pause = Pause()
        self.start_time: bytes | None = None  # Its metrics give this, in seconds since 1970.
        self.has_been_read = False
        # Only vLLM tells its weights and its pause, and only in its development mode. A route that
        # the server lacks is dropped from this set, until the server has been away.
        self.routes: set[str] = set()
        self.has_sleep_gauge = False
        self._fleet = fleet

    def __repr__(self) -> str:
        return self.name

    @property
    def is_away(self) -> bool:
        return self.engine.state in AWAY

    @property
    def is_behind(self) -> bool:
        """Whether it is not known to hold the newest weights."""
        return self.model.versions.is_behind(
            None if self.weights.is_unread else self.weights.version
        )

    def on_version(self, version: str | None, asked: float) -> bool:
        """Records what `/weight_info` said, or None if there is no such route. It judges nothing.

        A reading counts only if it differs from the server's last one. So a server that missed an
        update cannot undo that by repeating itself, and one that took an update but no stamp still
        serves. Returns whether the server has gone back to `default`, as it does when it restarts.
        """
        weights = self.weights
        if weights.open_calls or asked < weights.known_at:
            return False
        weights.known_at = asked
        weights.is_unread = False
        weights.has_route = version is not None
        version = DEFAULT if version is None else version
        before = weights.stated
        weights.stated = version
        if version == before:
            return False
        if before is None and weights.version not in (None, DEFAULT):
            return False  # It took an update but no stamp, so this is its version from before.
        if version != DEFAULT:
            if version not in self.model.versions.newest:
                self.model.may_lose_update = False
            held = (server.weights.version for server in self.model.servers)
            self.model.versions.on_statement(version, before, held)
        weights.version = version
        return version == DEFAULT and before is not None

    def judge(self) -> None:
        """Marks it as stale if it lacks the newest weights, and else lifts that mark."""
        cause = None
        if self.is_behind:
            is_unknown = self.weights.is_unread and self.weights.stated != DEFAULT
            cause = _UNREAD if is_unknown else _BEHIND
        self._fleet.set_lack(self.engine, "weights", cause)

    def update_frozen(self) -> None:
        """Tells the fleet whether the server is paused. Call this after each change of `pause`."""
        pause = self.pause
        if pause.waits_for_peers:
            peers = (peer.pause for peer in self.model.present_servers if peer is not self)
            pause.waits_for_peers = any(peer.is_called or peer.open_calls for peer in peers)
        reasons = pause.is_called, pause.is_stated, pause.waits_for_peers, pause.open_calls
        self._fleet.set_frozen(self.engine, any(reasons))

    def set_asleep(self, is_asleep: bool) -> None:
        # vLLM pauses in order to sleep, so the pause that it stated may only have been its sleep.
        self.pause.is_stated = False
        self.pause.known_at = time.monotonic()
        self.update_frozen()
        for engine in self._fleet.ranks_of(self.engine):
            engine.sleep_called_at = time.monotonic()
            self._fleet.set_asleep(engine, is_asleep)

    def on_start_time(self, start_time: bytes | None) -> None:
        """Records the start time in its metrics. A new one means that it has restarted."""
        if start_time:
            if self.start_time not in (None, start_time):
                self.on_restart()
            self.start_time = start_time

    def on_restart(self) -> None:
        """Drops what only the router knew of it. What it states itself is simply read again."""
        self.start_time = None

        if self.weights.version != self.weights.stated:
            self.weights.version = DEFAULT
        self.weights.is_unread = True
        self.weights.known_at = time.monotonic()
        self.weights.missed_tensors.clear()  # It is behind now, so it counts as missing them all.
        if self.model.open_update:
            self.model.open_update.in_step.discard(self)
        self.judge()

        if not self.adapters.is_new:
            self.adapters.has_restarted = True
            self.adapters.is_owed = True
            self.adapters.revision = None

        self.pause.is_called = False
        self.pause.waits_for_peers = True
        self.set_asleep(False)


@dataclass
class HeldWeights:
    """What is known of one server's weights."""

    # The router takes it to hold this version. None means that it missed an update, or is unread.
    version: str | None = None
    # It last stated this version, which differs only if the router has seen something since.
    stated: str | None = None
    has_route: bool = True
    is_unread: bool = True  # It has not been read since it joined or restarted.
    open_calls: int = 0  # These calls may change its version, so a reading means nothing meanwhile.
    known_at: float = 0  # A reading that was asked for before this time is out of date.
    missed_tensors: set[str] = field(default_factory=set)


@dataclass
class HeldAdapters:
    """What is known of one server's adapters."""

    paths: Paths = field(default_factory=dict)  # These are from its last list.
    is_new: bool = True  # The model's history has yet to take in any list of this server.
    has_restarted: bool = False  # It has restarted since its last list.
    is_owed: bool = False  # It joined, was away or missed a load, so it gets the adapters it lacks.
    revision: int | None = None  # `paths` last agreed with this revision of the history.


@dataclass
class Pause:
    """Why one server counts as paused. Any one of the first four reasons is enough."""

    is_called: bool = False  # It took a `/pause` through this router.
    is_stated: bool = False  # It says so itself.
    # It joined or restarted during a `/pause` of its peers, so the trainer takes it to be paused.
    waits_for_peers: bool = False
    open_calls: int = 0  # A server freezes before it replies to `/pause`.
    known_at: float = 0  # A reading that was asked for before this time is out of date.
    has_route: bool = False  # It has answered `/is_paused`.


@dataclass
class OpenUpdate:
    """A weight update that has been started and not yet finished."""

    in_step: set[Server]  # These servers have taken every part so far.
    up_to_date: set[Server]  # These servers held the newest weights when it started.
    name: str | None = None  # This is the trainer's own version for it.
    has_taken_part: bool = False
    has_refused_part: bool = False
