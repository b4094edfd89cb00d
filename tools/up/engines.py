"""The engines that `limpet up` is running: their processes, and what the router sees of them.

A new engine is on probation until the start or the edit that brought it has succeeded. If it exits
in that time it is not restarted, and the command or the edit fails.
"""

import asyncio
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from limpet.router.fleet.engine import Engine, State
from limpet.router.server import Router
from limpet.router.upstream.errors import Symptom
from limpet.tools.errors import CommandError

from .child import Child, Exited
from .plan import Models

log = logging.getLogger(__name__)

_UP = (State.UP, State.STALE, State.ASLEEP)
_MIN_UPTIME = 10  # seconds that a new engine must stay up before the next one is stopped


@dataclass
class RunningEngine:
    """An engine's process. Building one starts the task that keeps the process alive."""

    child: Child
    models: Models
    on_probation: bool
    time_unit: float
    keeper: asyncio.Task[None] = field(init=False)
    has_listened: bool = False
    ready_since: float | None = None  # None while it starts, and once it has failed
    has_stayed_up: bool = False

    def __post_init__(self) -> None:
        keeping = self.child.keep_running(lambda: not self.on_probation, self.time_unit)
        self.keeper = asyncio.create_task(keeping)

    @property
    def is_ready(self) -> bool:
        return self.ready_since is not None and not self.keeper.done()

    def raise_failure(self) -> None:
        """Raises a CommandError if the process has exited on probation."""
        try:
            if self.keeper.done():
                self.keeper.result()
        except Exited as error:
            if self.on_probation:
                raise CommandError(error.after_start if self.has_listened else str(error)) from None

    async def stop(self) -> None:
        # Cancelling the task a second time would cut the process's grace period short.
        if not self.keeper.cancelling():
            self.keeper.cancel()
        await asyncio.wait([self.keeper])
        error = None if self.keeper.cancelled() else self.keeper.exception()
        # Engines that cannot start tend to fail alike, so only the first one's cause is reported.
        if error and not isinstance(error, Exited):
            log.error("The task that runs an engine failed", exc_info=error)


class Engines:
    """The running engines by name. An engine that is held gets no new requests from the router."""

    def __init__(self, router: Router) -> None:
        self.running: dict[str, RunningEngine] = {}
        self._router = router
        self._holds: dict[str, ExitStack] = {}

    def start(self, child: Child, models: Models, *, on_probation: bool) -> RunningEngine:
        time_unit = self._router.fleet.time_unit
        self.running[child.name] = RunningEngine(child, models, on_probation, time_unit)
        return self.running[child.name]

    async def stop(self, name: str) -> None:
        await self.running[name].stop()
        del self.running[name]
        for engine in self.in_router(name):
            self._router.fleet.mark_down(engine, "an edit of the config stopped it")

    async def stop_all(self) -> None:
        await asyncio.gather(*(each.stop() for each in self.running.values()))

    def publish(self) -> None:
        """Makes the router's list of engines match those that are running."""
        by_number = sorted(self.running, key=lambda name: (len(name), name))
        addresses = [self.running[name].child.address for name in by_number]
        self._router.changeover.set_engines(addresses)

    def hold(self, name: str) -> None:
        if name not in self._holds:
            self._holds[name] = ExitStack()
            self._holds[name].enter_context(self._router.fleet.holding(self.in_router(name)))

    def release(self, name: str) -> None:
        self._holds.pop(name, ExitStack()).close()

    def release_ready(self) -> None:
        for name, running in self.running.items():
            if running.is_ready:
                self.release(name)

    def in_router(self, name: str) -> list[Engine]:
        """Returns the router's record of an engine, or nothing if the admin API has removed it."""
        return self._router.fleet.servers.get(name, [])

    def is_up(self, name: str) -> bool:
        return all(engine.state in _UP for engine in self.in_router(name))

    def count_ready(self, models: Models, without: str | None = None) -> int:
        others = (each for name, each in self.running.items() if name != without)
        return sum(1 for each in others if each.is_ready and each.models == models)

    def weight_holders(self) -> set[str]:
        """Returns the names of the engines that serve weights which a trainer has updated."""
        return {
            name
            for name, running in self.running.items()
            if running.is_ready
            and self._router.changeover.holds_update(running.models)
            and any(each.state not in (State.STALE, State.DOWN) for each in self.in_router(name))
        }

    def have_all_started(self) -> bool:
        """Ends the probation of each of the first engines as soon as the router sees it up."""
        for name, running in self.running.items():
            if running.on_probation and not running.keeper.done() and self.is_up(name):
                running.ready_since = time.monotonic()
                running.on_probation = False
        return all(running.is_ready for running in self.running.values())

    def have_stayed_up(self) -> bool:
        """Whether every engine on probation has been up for long enough to rely on.

        Raises a CommandError if the router has ejected one of them for failing requests.
        """
        watched = [each for each in self.running.values() if each.on_probation]
        for running in watched:
            for engine in self.in_router(running.child.name):
                # A silent engine may only be reading a long prompt, so the rollout waits for it.
                if engine.state is State.EJECTED and engine.trouble != Symptom.SILENCE:
                    running.ready_since = None
                    raise CommandError(f"{engine.name} was ejected: {engine.trouble}")
            if self._is_proven(running):
                running.has_stayed_up = True
        return all(each.has_stayed_up for each in watched)

    def _is_proven(self, running: RunningEngine) -> bool:
        """Whether an engine has had its minimum uptime and, unless idle, has served a client."""
        name = running.child.name
        since = running.ready_since
        if since is None or not self.is_up(name):
            return False
        if time.monotonic() - since < _MIN_UPTIME * self._router.fleet.time_unit:
            return False
        has_served = self._router.changeover.has_served
        return all(has_served(each, since) or not each.in_flight for each in self.in_router(name))
