"""Decides which of a request's files its engine already has, and so need not be sent again.

This is only a belief. If it is wrong, the engine refuses the request within milliseconds, and gets
it again whole. So all that is remembered here is bounded, and safe to lose.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf

from ..clock import Clock
from ..dialects.metrics import Scrape
from ..fleet.engine import Engine
from ..media.template import File, Naming
from ..messages import Arrival, Contents, Fault
from ..upstream.pool import ConnectionPool
from .name_support import NameSupport

NO_FILE_YET = "it has not been sent a file yet"

_NO_NAMES = Naming(is_vllm=True)
_FILES_KEPT = 65_536  # over all engines

# A miss costs far less than a hit saves, so names stop only when nearly all of them miss.
_TRIES_KEPT = 16
_MISSES_TO_STOP = 12
_STOPPED_FOR = 60

# A request whose files another is carrying to the engine tries their names until they arrive.
_WORTH_FOLLOWING = 64 * 1024  # bytes. A smaller file is decoded sooner than a try could follow.
_SIZE_OF_A_URL = 2**20  # a guess, since a URL must be fetched too
_FIRST_DELAY_PER_BYTE = 0.05 / 2**20
_SHORTEST_DELAY = 0.02
_LONGEST_DELAY = 1.0
_BACK_OFF = 1.4
_LONGEST_FOLLOWING = 20


@dataclass(eq=False, slots=True)
class _Carrier:
    """A request that is bringing files to an engine, and the tries of those that follow it.

    An answer that is not streamed does not show when the files reach the cache. So one follower
    tries their names. If it is not refused before the next try is due, all of them go.
    """

    keys: Sequence[int]
    delay: float
    next_try: float
    is_being_tried: bool = False
    waiters: list[asyncio.Future[None]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class EngineFiles:
    """What is known of one engine, since it last started."""

    support: NameSupport
    serial: int  # Changing this forgets all the files that it was believed to have.
    carriers: dict[int, _Carrier] = field(default_factory=dict)  # by a file's key
    misses: deque[bool] = field(default_factory=lambda: deque(maxlen=_TRIES_KEPT))
    stopped_until: float = -inf
    started: bytes | None = None  # the start time of its process, as its metrics give it


class SentFiles:
    """Which files this router has sent to which vLLM engines."""

    def __init__(self, clock: Clock, connections: ConnectionPool, *, is_on: bool) -> None:
        self.is_on = is_on
        self.may_have_vllm = True  # If not, no request need be made ready to have its files named.
        self.clock = clock
        self._connections = connections
        self._engines: dict[Engine, EngineFiles] = {}
        # By an engine's serial and a file's key: True if it holds the file, False if in doubt.
        self._held: OrderedDict[tuple[int, int], bool] = OrderedDict()
        self._serials = count()

    def close(self) -> None:
        for each in self._engines.values():
            each.support.close()

    def of(self, engine: Engine) -> EngineFiles:
        if engine not in self._engines:
            support = NameSupport(engine, self.clock, self._connections)
            self._engines[engine] = EngineFiles(support, next(self._serials))
        return self._engines[engine]

    def on_scrape(self, engine: Engine, scrape: Scrape) -> None:
        """Notices a restart that was over between two health checks."""
        self.may_have_vllm |= engine.kind == "vllm"  # Only its metrics may have shown its kind.
        if scrape.started and engine.kind == "vllm":
            if self.of(engine).started not in (None, scrape.started):
                self.on_restart(engine)
            self.of(engine).started = scrape.started

    def on_restart(self, engine: Engine) -> None:
        """It may be another program now, so it must show again that names are safe there."""
        if known := self._engines.pop(engine, None):
            known.support.close()

    def on_members(self, engines: Sequence[Engine]) -> None:
        """An engine that has yet to start, or to join an empty fleet, may turn out to be vLLM."""
        self.may_have_vllm = not engines or any(
            engine.kind == "vllm" or not engine.has_started for engine in engines
        )

    def keep_only(self, engines: set[Engine]) -> None:
        for engine in self._engines.keys() - engines:
            self.on_restart(engine)

    def on_cache_reset(self, engine: Engine) -> None:
        if known := self._engines.get(engine):
            known.serial = next(self._serials)

    def describe(self, engine: Engine) -> tuple[list[str], str | None]:
        """The kinds of file that may go to the engine by name now, and why the others may not."""
        if not self.is_on:
            return [], "the router has --send-whole"
        if engine.kind != "vllm":
            return [], "only vLLM takes a file by its name"
        known = self._engines.get(engine)
        if not (known and (tried := known.support.by_modality())):
            return [], NO_FILE_YET
        if self.clock.now() < known.stopped_until:
            return [], "most names missed, as with a small cache or several API processes"
        causes = (f"{modality}: {cause}" for modality, cause in sorted(tried.items()) if cause)
        return sorted(each for each in tried if not tried[each]), "; ".join(causes) or None

    def holds(self, known: EngineFiles, key: int) -> bool:
        return self._held.get((known.serial, key), False)

    def doubts(self, known: EngineFiles, key: int) -> bool:
        """Whether the file last went to the engine in a request that got no answer.

        vLLM's API process may then have cached the file while its core has not. The next request
        with that file gets a 500 even if it is whole, and that failure mends the cache.
        """
        return self._held.get((known.serial, key)) is False

    def remember(self, known: EngineFiles, files: Sequence[File], is_held: bool = True) -> None:
        for file in files:
            self._held[known.serial, file.key] = is_held
            self._held.move_to_end((known.serial, file.key))
        while len(self._held) > _FILES_KEPT:
            self._held.popitem(last=False)

    def forget(self, known: EngineFiles, files: Sequence[File]) -> None:
        for file in files:
            self._held.pop((known.serial, file.key), None)


class Delivery:
    """Gets one request's files to one engine. It must be ended, however the attempt goes."""

    def __init__(self, sent: SentFiles, engine: Engine, contents: Contents) -> None:
        self.naming = _NO_NAMES
        self.has_missed = False
        self._sent = sent
        self._clock = sent.clock
        self._known = sent.of(engine)
        self._contents = contents
        self._files: Sequence[File] = ()  # those that go under a name, and could be left out
        self._carrying: _Carrier | None = None
        self._following: _Carrier | None = None
        self._follows_until = self._clock.now() + _LONGEST_FOLLOWING
        self._was_refused = False
        self._has_had_server_error = False
        self._has_ended = False

    @property
    def left_out(self) -> list[File]:
        return [file for file in self._files if file.key in self.naming.left_out]

    async def begin(self, request: Arrival) -> None:
        """Sets `naming` for the first try. It may wait for a file that is on its way."""
        support = self._known.support
        fields = await support.fields_on(request.route, self._contents.fields, request.headers)
        self.naming = Naming(is_vllm=True, fields=fields)
        self._files = [file for file in self._contents.files if file.field in fields]
        if self._clock.now() >= self._known.stopped_until:
            await self._choose()
        else:
            self._note_doubt()

    async def try_again(self, fault: Fault) -> bool:
        """Sets `naming` for another try on the same engine, if its cache may be to blame.

        A miss is usually a 400 that says so, but not always. So any refusal gets one whole try.
        """
        if fault.kind not in ("cache_miss", "too_long", "error"):
            return False
        is_server_error = (fault.status or 0) >= 500
        if not (self.naming.left_out or (self.naming.has_doubtful_file and is_server_error)):
            return False
        self._has_had_server_error |= is_server_error
        self._stop_carrying()
        if self._following and fault.kind == "cache_miss":  # The files have yet to arrive.
            self._following.is_being_tried = False
            await self._choose()
        else:
            self._was_refused = True
            self._sent.forget(self._known, self.left_out)
            self._carry(self._files, left_out=())
        return True

    def end(self, *, is_answered: bool) -> None:
        """An answer shows that the engine has all of the files. Calling it again does nothing."""
        if self._has_ended:
            return
        self._has_ended = True
        known = self._known
        if is_answered:
            self._sent.remember(known, self._files)
            # A request that is refused whole too was at fault itself, and so is no miss.
            self.has_missed = self._was_refused
            if self.has_missed or self.naming.left_out:
                known.misses.append(self.has_missed)
            if self.has_missed and sum(known.misses) >= _MISSES_TO_STOP:
                known.misses.clear()
                known.stopped_until = self._clock.now() + _STOPPED_FOR
        else:
            unsure = [each for each in self._files if not self._sent.holds(known, each.key)]
            self._sent.remember(known, unsure, is_held=False)
        self._stop_carrying()

    async def _choose(self) -> None:
        """Leaves out the files that the engine holds, and follows those that are on their way.

        A request that must carry any file carries all that are missing. So it never waits while
        others wait for it, and no try of names has the engine decode a file in vain.
        """
        known = self._known
        while True:
            now = self._clock.now()
            missing = [each for each in self._files if not self._sent.holds(known, each.key)]
            carriers = [known.carriers.get(each.key) for each in missing]
            carrier = carriers[0] if carriers and all(carriers) else None
            if not (carrier and now < self._follows_until and _cost(missing) >= _WORTH_FOLLOWING):
                self._carry(missing, left_out=set(self._files).difference(missing))
                return
            if now >= carrier.next_try:
                self._follow(carrier, now)
                return
            await self._wait(carrier, carrier.next_try - now)

    def _follow(self, carrier: _Carrier, now: float) -> None:
        if not carrier.is_being_tried:
            carrier.is_being_tried = True
            carrier.next_try = now + carrier.delay
            carrier.delay = min(_BACK_OFF * carrier.delay, _LONGEST_DELAY)
        self._following = carrier
        self._leave_out(self._files)

    def _leave_out(self, files: Collection[File]) -> None:
        self.naming = Naming(True, self.naming.fields, frozenset([each.key for each in files]))

    def _carry(self, files: Sequence[File], left_out: Collection[File]) -> None:
        self._following = None
        if left_out or self.naming.left_out:
            self._leave_out(left_out)
        self._note_doubt()
        carriers = self._known.carriers
        if new := [each for each in files if each.key not in carriers]:
            delay = min(max(_SHORTEST_DELAY, _FIRST_DELAY_PER_BYTE * _cost(new)), _LONGEST_DELAY)
            keys = list({each.key for each in new})
            self._carrying = _Carrier(keys, delay, next_try=self._clock.now() + delay)
            carriers |= dict.fromkeys(keys, self._carrying)

    def _note_doubt(self) -> None:
        """One server error mends the engine's cache, so a second one has another cause."""
        has_doubt = not self._has_had_server_error and any(
            self._sent.doubts(self._known, each.key) for each in self._files
        )
        if has_doubt != self.naming.has_doubtful_file:
            self.naming = self.naming._replace(has_doubtful_file=has_doubt)

    def _stop_carrying(self) -> None:
        """Wakes the followers. If the files did not arrive, the first of them carries them next."""
        if carrier := self._carrying:
            self._carrying = None
            for key in carrier.keys:
                del self._known.carriers[key]
            for waiter in carrier.waiters:
                _wake(waiter)

    async def _wait(self, carrier: _Carrier, seconds: float) -> None:
        waiter = self._clock.new_future()
        timer = self._clock.call_later(seconds, partial(_wake, waiter))
        carrier.waiters.append(waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            carrier.waiters.remove(waiter)


def _cost(files: Sequence[File]) -> int:
    return sum(_SIZE_OF_A_URL if each.is_url else each.size for each in files)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
