"""Runs `limpet up`'s engines, and replaces them one at a time when the config file changes."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

from limpet.router.admin.changeover import RolloutProgress
from limpet.router.admin.reloading import overridden_edit
from limpet.router.config.address import EngineAddress
from limpet.router.config.errors import SettingsError
from limpet.router.config.file import ConfigFile
from limpet.router.fleet.engine import Engine, State
from limpet.router.fleet.fleet import until_idle
from limpet.router.server import Router
from limpet.router.upstream.errors import Symptom
from limpet.tools.errors import CommandError
from limpet.tools.sources import Given

from .child import Child, Exited
from .plan import ENGINE_NAMES, Plan, Planner, served_names
from .smoke_test import smoke_test

log = logging.getLogger(__name__)

Models = tuple[str, ...]

_LOOK_EVERY = 0.05
_READY = (State.UP, State.STALE, State.ASLEEP)
_ANSWERS_WITHIN = 300  # seconds, since an engine may compile kernels for its first request
_STAYS_UP_FOR = 10  # seconds that a new engine must stay up before the next is stopped


@dataclass
class _Running:
    """An engine's process, and the task that keeps it alive."""

    child: Child
    models: Models
    # If it exits on probation it is not restarted, and the edit or the command fails.
    on_probation: bool
    keeper: asyncio.Task[None] = field(init=False)
    has_listened: bool = False
    ready_since: float | None = None  # None while it starts, and once it has failed
    has_stayed_up: bool = False

    def __post_init__(self) -> None:
        self.keeper = asyncio.create_task(self.child.keep_running(lambda: not self.on_probation))

    @property
    def is_ready(self) -> bool:
        return self.ready_since is not None and not self.keeper.done()

    def raise_failure(self) -> None:
        try:
            if self.keeper.done():
                self.keeper.result()
        except Exited as error:
            if self.on_probation:
                cause = error.after_start if self.has_listened else str(error)
                raise CommandError(cause) from None


class _Superseded(Exception):
    """A newer edit has come, and the rollout goes on from wherever it is."""


class Rollout:
    """An engine keeps its name and its port throughout, so no image's home moves.

    A step stops one engine, and is done when its successor has answered and stayed up. An edit is
    undone if any engine that it started fails before the last step is done.
    """

    names = ENGINE_NAMES
    _router: Router
    _confirm_command: Callable[[], str]

    def __init__(self, planner: Planner, first: Plan, file: ConfigFile | None) -> None:
        self._planner, self._good = planner, first  # the last plan that all engines ran
        self._asked_for = _engine_settings(file)
        self._overridden_at_start = planner.overridden(file)
        self.unapplied: list[str] = []
        self._edit: Given | None = None  # that has yet to be begun
        self._running: dict[str, _Running] = {}
        self._holds: dict[str, ExitStack] = {}
        # Aliases follow the model that clients are to use, which lags behind the file.
        self._aliases: dict[Models, dict[str, str]] = {first.models: {}}
        self._in_use = first.models
        self._coming: Models | None = None
        self._retired: set[str] = set()
        self._is_stopping = False

    def on_edit(self, file: ConfigFile, aliases: dict[str, str]) -> None:
        given = self._planner.read(file)
        models = served_names(given)
        for alias, model in aliases.items():
            if model in self._in_use and model not in models:
                cause = f"{alias} would stand for a model that no engine serves; change it too"
                raise file.fault(("aliases", alias), cause)
        self._aliases[models] = aliases
        overridden = self._planner.overridden(file) - self._overridden_at_start
        self.unapplied = sorted(overridden_edit(each.name, each.source) for each in overridden)
        asked_before, self._asked_for = self._asked_for, _engine_settings(file)
        for name in sorted(ENGINE_NAMES):
            if self._asked_for[name] != asked_before[name]:
                self._edit = given
        if self._running:
            self._publish_aliases()

    async def run(self, router: Router, confirm_command: Callable[[], str]) -> None:
        """Never returns. Raises a CommandError if one of the first engines cannot start.

        `confirm_command` gives what the operator must run to accept the loss of trained weights.
        """
        self._router = router
        self._confirm_command = confirm_command
        self._publish_aliases()
        for name, child in self._good.children.items():
            self._running[name] = _Running(child, self._good.models, on_probation=True)
        await self._until(self._have_all_started)
        while True:
            await self._until(self._is_superseded)
            with suppress(_Superseded):
                await self._apply_edit()

    def wind_down(self) -> None:
        """Stops no further engine. One that was being drained serves again, and one that is out
        is still brought back, since the last requests may be waiting for it."""
        self._is_stopping = True

    async def stop(self) -> None:
        await asyncio.gather(*map(_stop, self._running.values()))

    async def _apply_edit(self) -> None:
        given, self._edit, changeover = self._edit, None, self._router.changeover
        assert given
        try:
            target = await _in_thread(lambda: self._planner.plan(given))
            await self._converge(target, RolloutProgress("rolling"))
        except (CommandError, SettingsError) as error:
            log.error("Going back to the engines' earlier settings: %s", str(error))
            undoing = RolloutProgress("undoing", cause=" ".join(str(error).split()).rstrip("."))
            await self._converge(self._good, undoing)
            changeover.progress = replace(undoing, state="undone")
        else:
            log.info("Every engine runs as the config file says")
            self._good, changeover.progress = target, None

    async def _converge(self, target: Plan, progress: RolloutProgress) -> None:
        changeover = self._router.changeover
        is_undoing = progress.state == "undoing"
        is_confirmed = False

        def must_wait() -> bool:
            loses_weights = not is_confirmed and self._loses_weights(target, is_undoing)
            return loses_weights or self._is_stopping

        changeover.reinstate(target.models)
        for name, running in self._running.items():
            is_wanted = running.is_ready and running.child == target.children.get(name)
            running.on_probation &= is_wanted and not is_undoing
        self._release_ready_engines()
        total = len(self._steps(target))
        while steps := self._steps(target):
            name = steps[0]
            progress = replace(progress, done=total - len(steps), total=total, engine=name)
            old = self._running.get(name)
            # An engine that is out of service already has nothing to lose, so it never waits.
            is_out = old is not None and not old.is_ready
            if not is_out:
                await self._wait(self._have_stayed_up)
            if not is_out and must_wait():
                is_confirmed |= await self._wait_for_operator(progress, must_wait)
                continue
            changeover.progress = progress
            self._steer_aliases(target, leaving=name)
            if old and not await self._take_out(old, target, must_wait):
                continue
            if child := target.children.get(name):
                await self._bring_in(child, target, on_probation=not is_undoing)
            self._publish_engines()
            # An engine that has lost its trained weights gets no requests until the edit has
            # succeeded. Its hold makes them wait for that, where they would otherwise time out.
            if not (is_confirmed and any(e.state is State.STALE for e in self._engines(name))):
                self._release(name)
            self._steer_aliases(target, leaving=None)
        await self._wait(self._have_stayed_up)
        if is_confirmed and not self._weight_holders():
            changeover.forget_weight_updates()
        for running in self._running.values():
            running.on_probation = False
        self._release_ready_engines()
        self._steer_aliases(target, leaving=None)
        changeover.reinstate(self._retired)

    def _steps(self, target: Plan) -> list[str]:
        """The engines that are not yet as planned, the next first."""
        running, wanted = self._running, target.children
        ready = {name: each.child for name, each in running.items() if each.is_ready}
        names = [n for n in {**wanted, **running} if n not in wanted or ready.get(n) != wanted[n]]

        def place(name: str) -> tuple[bool, int]:
            if name in running and name not in ready:
                return False, -2  # it is out of service already
            if name not in wanted:
                return False, 2  # last, so that a failed edit has cost the fleet no engine
            own = running[name].child.share.gpus if name in running else ()
            taken = {gpu for n in names if n in running for gpu in running[n].child.share.gpus}
            is_blocked = any(gpu in taken and gpu not in own for gpu in wanted[name].share.gpus)
            if name in running:
                return is_blocked, 0
            # On a CPU, the others must first shrink to make room.
            return is_blocked, -1 if wanted[name].share.gpus else 1

        return sorted(names, key=place)

    def _loses_weights(self, target: Plan, is_undoing: bool) -> bool:
        """Whether the steps that are left would leave no engine with a model's trained weights."""
        stopped = self._running.keys() & self._steps(target)
        holders = self._weight_holders()
        if holders or is_undoing:
            return bool(holders) and holders <= stopped
        # They are lost already, but only the operator may let the checkpoint answer in their place.
        holds_update = self._router.changeover.holds_update
        return any(holds_update(self._running[name].models) for name in stopped)

    def _weight_holders(self) -> set[str]:
        return {
            name
            for name, running in self._running.items()
            if running.is_ready
            and self._router.changeover.holds_update(running.models)
            and any(each.state not in (State.STALE, State.DOWN) for each in self._engines(name))
        }

    async def _wait_for_operator(
        self, progress: RolloutProgress, must_wait: Callable[[], bool]
    ) -> bool:
        """Whether the operator has confirmed. False if there is no longer a reason to wait."""
        # After Ctrl-C this never returns, so no further step begins.
        await self._wait(lambda: not self._is_stopping)
        changeover = self._router.changeover
        command = self._confirm_command()
        log.warning("The edit would lose the trained weights. To accept that, run: %s", command)
        changeover.progress = replace(progress, state="waiting", engine=None, command=command)
        try:
            await self._wait(lambda: not (changeover.awaits_confirmation and must_wait()))
            return not changeover.awaits_confirmation
        finally:
            changeover.progress = replace(progress, engine=None)

    async def _take_out(self, old: _Running, target: Plan, must_wait: Callable[[], bool]) -> bool:
        """Whether it has stopped. If `must_wait` comes true before it is idle, it serves again."""
        name = old.child.name
        router = self._router
        ending: set[str] = set()
        if old.is_ready and self._count(old.models) == 1 and old.models != target.models:
            listings = (each.listing for each in self._engines(name) if each.listing)
            ending = {model for each in listings for model in each.models} - set(target.models)

        async def drain() -> None:
            if ending:
                self._retired |= ending
                await router.changeover.retire(ending)
            log.info("Stopping %s once it is idle", name)
            self._hold(name)
            await until_idle(engines := self._engines(name))
            if engines and old.is_ready:
                await router.changeover.read_weights(engines[0])

        is_idle = False
        try:
            is_idle = await self._finish(drain(), unless=lambda: old.is_ready and must_wait())
        finally:
            if old.is_ready and not is_idle:
                log.info("%s goes on serving", name)
                router.changeover.reinstate(ending)
                self._release(name)
                self._steer_aliases(target, leaving=None)
        if is_idle:
            await _stop(old)
            del self._running[name]
            for engine in self._engines(name):
                router.fleet.mark_down(engine, "an edit of the config stopped it")
        return is_idle

    async def _bring_in(self, child: Child, target: Plan, *, on_probation: bool) -> None:
        """It stays held, so that no client's request is its first."""
        new = self._running[child.name] = _Running(child, target.models, on_probation)
        self._publish_engines()
        self._hold(child.name)
        await self._wait(lambda: self._is_up(child.name))
        new.has_listened = True
        timeout = _ANSWERS_WITHIN * self._router.fleet.time_unit
        for engine in self._engines(child.name) if on_probation else ():
            await self._finish(smoke_test(engine, target.models[0], timeout))
        new.ready_since = time.monotonic()

    def _have_all_started(self) -> bool:
        for name, running in self._running.items():
            if running.on_probation and not running.keeper.done() and self._is_up(name):
                running.ready_since = time.monotonic()
                running.on_probation = False
        return all(running.is_ready for running in self._running.values())

    def _have_stayed_up(self) -> bool:
        """Raises a CommandError if the router has ejected a new engine for failing requests."""
        watched = [each for each in self._running.values() if each.on_probation]
        for running in watched:
            for engine in self._engines(running.child.name):
                # Silence may be only a long prompt, so that makes the rollout wait, and no more.
                if engine.state is State.EJECTED and engine.trouble != Symptom.SILENCE:
                    running.ready_since = None
                    raise CommandError(f"{engine.name} was ejected: {engine.trouble}")
            running.has_stayed_up |= self._is_proven(running)
        return all(each.has_stayed_up for each in watched)

    def _is_proven(self, running: _Running) -> bool:
        """If clients have sent it requests, it must also have served one of them."""
        name = running.child.name
        since = running.ready_since
        if since is None or not self._is_up(name):
            return False
        if time.monotonic() - since < _STAYS_UP_FOR * self._router.fleet.time_unit:
            return False
        has_served = self._router.changeover.has_served
        return all(has_served(e, since) or not e.in_flight for e in self._engines(name))

    def _is_up(self, name: str) -> bool:
        return all(engine.state in _READY for engine in self._engines(name))

    def _is_superseded(self) -> bool:
        return bool(self._edit) and not self._is_stopping

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Raises a CommandError if an engine on probation exits meanwhile."""
        while True:
            for running in self._running.values():
                running.raise_failure()
            if condition():
                return
            await asyncio.sleep(_LOOK_EVERY)

    async def _wait(self, condition: Callable[[], bool]) -> None:
        """As `_until`, but raises _Superseded if a newer edit comes."""
        await self._until(lambda: self._is_superseded() or condition())
        if self._is_superseded():
            raise _Superseded

    async def _finish(
        self, work: Coroutine[None, None, None], unless: Callable[[], bool] = lambda: False
    ) -> bool:
        """Whether the work is done. It is cancelled if `unless` comes true, or `_wait` raises."""
        task = asyncio.create_task(work)
        try:
            await self._wait(lambda: task.done() or unless())
            if task.done():
                task.result()
            return task.done() and not unless()
        finally:
            task.cancel()

    def _hold(self, name: str) -> None:
        if name not in self._holds:
            self._holds[name] = ExitStack()
            self._holds[name].enter_context(self._router.fleet.holding(self._engines(name)))

    def _release(self, name: str) -> None:
        self._holds.pop(name, ExitStack()).close()

    def _release_ready_engines(self) -> None:
        for name, running in self._running.items():
            if running.is_ready:
                self._release(name)

    def _steer_aliases(self, target: Plan, leaving: str | None) -> None:
        """They move once the new model has as many engines as the old one will keep."""
        old, new = self._count(self._in_use, without=leaving), self._count(target.models)
        if new and new >= old:
            self._in_use = target.models
        # With no engine for either, nobody knows yet which model will answer.
        self._coming = None if old or self._in_use == target.models else target.models
        self._publish_aliases()

    def _publish_aliases(self) -> None:
        now = self._aliases[self._in_use]
        coming = self._aliases[self._coming or self._in_use]
        self._router.changeover.set_aliases(now, None if coming == now else coming)

    def _publish_engines(self) -> None:
        by_number = sorted(self._running, key=lambda name: (len(name), name))
        children = (self._running[name].child for name in by_number)
        self._router.changeover.set_engines(list(map(address_of, children)))

    def _count(self, models: Models, without: str | None = None) -> int:
        others = (each for name, each in self._running.items() if name != without)
        return sum(each.is_ready and each.models == models for each in others)

    def _engines(self, name: str) -> list[Engine]:
        """The router's record of it, or none if the admin API has removed it."""
        return self._router.fleet.servers.get(name, [])


def address_of(child: Child) -> EngineAddress:
    return EngineAddress.model_validate(
        {"url": child.url, "name": child.name, "api_key": child.key}
    )


def _engine_settings(file: ConfigFile | None) -> dict[str, object]:
    return {name: file and file.values.get(name) for name in ENGINE_NAMES}


async def _stop(running: _Running) -> None:
    if not running.keeper.cancelling():  # a second time would cut its grace period short
        running.keeper.cancel()
    await asyncio.wait([running.keeper])
    error = None if running.keeper.cancelled() else running.keeper.exception()
    # Engines that cannot start tend to fail alike, and the first has given the cause.
    if error and not isinstance(error, CommandError):
        log.error("The task that runs an engine failed", exc_info=error)


async def _in_thread(work: Callable[[], Plan]) -> Plan:
    """In one that does not hold up the command's exit, as asyncio's own would for a download."""
    result = Future[Plan]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
