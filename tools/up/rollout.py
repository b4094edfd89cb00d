"""Starts the engines, and replaces them one at a time when the config file changes."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from limpet.router.admin.changeover import RolloutProgress
from limpet.router.config.errors import SettingsError
from limpet.router.fleet.engine import State
from limpet.router.fleet.fleet import until_idle
from limpet.router.server import Router
from limpet.tools.errors import CommandError

from .aliases import Aliases
from .child import Child
from .edits import Edits
from .engines import Engines, RunningEngine
from .plan import Plan, Planner
from .smoke_test import smoke_test

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.05
_FIRST_ANSWER_TIMEOUT = 300  # seconds, since an engine may compile kernels for its first request


class _Superseded(Exception):
    """A newer edit has come, so the rollout starts again from whatever is running now."""


class Rollout:
    """Brings the running engines into line with each edit, or else back to the last good plan.

    A step stops one engine, and is done when its successor has answered and stayed up. An edit is
    undone if any engine that it started fails before the last step is done. An engine keeps its
    name and its port throughout, so no image's home moves.
    """

    def __init__(
        self,
        router: Router,
        planner: Planner,
        first: Plan,
        edits: Edits,
        aliases: Aliases,
        confirm_command: Callable[[Router], str],
    ) -> None:
        self._router = router
        self._planner = planner
        self._last_good = first
        self._edits = edits
        self._aliases = aliases
        self._confirm_command = confirm_command
        self._engines = Engines(router)
        self._retired: set[str] = set()  # the models whose last engine a step has drained
        self._is_stopping = False

    async def run(self) -> None:
        """Runs until cancelled. Raises a CommandError if one of the first engines cannot start."""
        self._aliases.publish(self._router.changeover)
        for child in self._last_good.children.values():
            self._engines.start(child, self._last_good.models, on_probation=True)
        await self._until(self._engines.have_all_started)
        while True:
            await self._until(self._is_superseded)
            with suppress(_Superseded):
                await self._apply_edit()

    def wind_down(self) -> None:
        """Begins no further step, and lets an engine that was being drained serve again.

        An engine that has been stopped is still replaced, since requests may be waiting for it.
        """
        self._is_stopping = True

    async def stop_engines(self) -> None:
        await self._engines.stop_all()

    async def _apply_edit(self) -> None:
        given = self._edits.take()
        changeover = self._router.changeover
        try:
            target = await _in_thread(lambda: self._planner.plan(given))
            await self._converge(target, RolloutProgress("rolling"))
        except (CommandError, SettingsError) as error:
            log.error("Going back to the engines' earlier settings: %s", error)
            undoing = RolloutProgress("undoing", cause=" ".join(str(error).split()).rstrip("."))
            await self._converge(self._last_good, undoing)
            changeover.progress = replace(undoing, state="undone")
        else:
            log.info("Every engine runs as the config file says")
            self._last_good = target
            changeover.progress = None

    async def _converge(self, target: Plan, progress: RolloutProgress) -> None:
        """Takes one step after another until every engine runs as `target` says."""
        changeover = self._router.changeover
        is_undoing = progress.state == "undoing"
        is_confirmed = False

        def must_wait() -> bool:
            loses_weights = not is_confirmed and self._loses_weights(target, is_undoing)
            return loses_weights or self._is_stopping

        changeover.reinstate(target.models)
        # A superseded edit may have left engines on probation. They stay on it only if this edit
        # wants them as they are.
        for name, running in self._engines.running.items():
            is_wanted = running.is_ready and running.child == target.children.get(name)
            if is_undoing or not is_wanted:
                running.on_probation = False
        self._engines.release_ready()
        total = len(_steps(self._engines.running, target))
        while steps := _steps(self._engines.running, target):
            name = steps[0]
            progress = replace(progress, done=total - len(steps), total=total, engine=name)
            old = self._engines.running.get(name)
            # An engine that is out of service already has nothing to lose, so it never waits.
            is_out = old is not None and not old.is_ready
            if not is_out:
                await self._wait(self._engines.have_stayed_up)
            if not is_out and must_wait():
                if await self._wait_for_operator(progress, must_wait):
                    is_confirmed = True
                continue
            changeover.progress = progress
            self._steer_aliases(target, leaving=name)
            if old and not await self._take_out(old, target, must_wait):
                continue
            if child := target.children.get(name):
                await self._bring_in(child, target, on_probation=not is_undoing)
            self._engines.publish()
            # An engine that has lost its trained weights gets no requests until the edit has
            # succeeded. Its hold makes them wait for that, where they would otherwise time out.
            is_stale = any(each.state is State.STALE for each in self._engines.in_router(name))
            if not (is_confirmed and is_stale):
                self._engines.release(name)
            self._steer_aliases(target, leaving=None)
        await self._wait(self._engines.have_stayed_up)
        if is_confirmed and not self._engines.weight_holders():
            changeover.forget_weight_updates()
        for running in self._engines.running.values():
            running.on_probation = False
        self._engines.release_ready()
        self._steer_aliases(target, leaving=None)
        changeover.reinstate(self._retired)

    def _loses_weights(self, target: Plan, is_undoing: bool) -> bool:
        """Whether the steps that are left would leave no engine with a model's trained weights."""
        stopped = self._engines.running.keys() & _steps(self._engines.running, target)
        holders = self._engines.weight_holders()
        if holders or is_undoing:
            return bool(holders) and holders <= stopped
        # No engine has the trained weights any more. Even so, only the operator may decide that
        # the checkpoint's weights answer in their place.
        holds_update = self._router.changeover.holds_update
        return any(holds_update(self._engines.running[name].models) for name in stopped)

    async def _wait_for_operator(
        self, progress: RolloutProgress, must_wait: Callable[[], bool]
    ) -> bool:
        """Returns True when the operator confirms, or False when the reason to wait has gone."""
        # After Ctrl-C this never returns, so no further step begins.
        await self._wait(lambda: not self._is_stopping)
        changeover = self._router.changeover
        command = self._confirm_command(self._router)
        log.warning("The edit would lose the trained weights. To accept that, run: %s", command)
        changeover.progress = replace(progress, state="waiting", engine=None, command=command)
        try:
            await self._wait(lambda: not (changeover.awaits_confirmation and must_wait()))
            return not changeover.awaits_confirmation
        finally:
            changeover.progress = replace(progress, engine=None)

    async def _take_out(
        self, old: RunningEngine, target: Plan, must_wait: Callable[[], bool]
    ) -> bool:
        """Drains and stops an engine, and returns True.

        If `must_wait` comes true before the engine is idle, it serves again and this returns False.
        """
        name = old.child.name
        router = self._router
        # If this is the last engine of a model that the edit drops, the requests that are waiting
        # for that model are answered before the engine stops.
        ending: set[str] = set()
        if (
            old.is_ready
            and self._engines.count_ready(old.models) == 1
            and old.models != target.models
        ):
            listings = (each.listing for each in self._engines.in_router(name) if each.listing)
            ending = {model for each in listings for model in each.models} - set(target.models)

        async def drain() -> None:
            if ending:
                self._retired |= ending
                await router.changeover.retire(ending)
            log.info("Stopping %s once it is idle", name)
            self._engines.hold(name)
            engines = self._engines.in_router(name)
            await until_idle(engines)
            if engines and old.is_ready:
                await router.changeover.read_weights(engines[0])

        is_idle = False
        try:
            is_idle = await self._finish(drain(), unless=lambda: old.is_ready and must_wait())
        finally:
            if old.is_ready and not is_idle:
                log.info("%s goes on serving", name)
                router.changeover.reinstate(ending)
                self._engines.release(name)
                self._steer_aliases(target, leaving=None)
        if is_idle:
            await self._engines.stop(name)
        return is_idle

    async def _bring_in(self, child: Child, target: Plan, *, on_probation: bool) -> None:
        """Starts an engine and tests it. It stays held, so no client's request is its first."""
        new = self._engines.start(child, target.models, on_probation=on_probation)
        self._engines.publish()
        self._engines.hold(child.name)
        await self._wait(lambda: self._engines.is_up(child.name))
        new.has_listened = True
        timeout = _FIRST_ANSWER_TIMEOUT * self._router.fleet.time_unit
        for engine in self._engines.in_router(child.name) if on_probation else ():
            await self._finish(smoke_test(engine, target.models[0], timeout))
        new.ready_since = time.monotonic()

    def _steer_aliases(self, target: Plan, leaving: str | None) -> None:
        """`leaving` names the engine that is about to stop, which no longer counts."""
        old = self._engines.count_ready(self._aliases.in_use, without=leaving)
        new = self._engines.count_ready(target.models)
        self._aliases.steer(target.models, old, new)
        self._aliases.publish(self._router.changeover)

    def _is_superseded(self) -> bool:
        return self._edits.pending is not None and not self._is_stopping

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Polls `condition`. Raises a CommandError if an engine on probation exits meanwhile."""
        while True:
            for running in self._engines.running.values():
                running.raise_failure()
            if condition():
                return
            await asyncio.sleep(_POLL_INTERVAL)

    async def _wait(self, condition: Callable[[], bool]) -> None:
        """Waits as `_until` does, but raises _Superseded if a newer edit comes."""
        await self._until(lambda: self._is_superseded() or condition())
        if self._is_superseded():
            raise _Superseded

    async def _finish(
        self, work: Coroutine[None, None, None], unless: Callable[[], bool] = lambda: False
    ) -> bool:
        """Runs `work` and returns True, or cancels it and returns False if `unless` comes true."""
        task = asyncio.create_task(work)
        try:
            await self._wait(lambda: task.done() or unless())
            if task.done():
                task.result()
            return task.done() and not unless()
        finally:
            task.cancel()


def _steps(running: Mapping[str, RunningEngine], target: Plan) -> list[str]:
    """Returns the engines that are not yet as planned, in the order in which to change them."""
    wanted = target.children
    ready = {name: each.child for name, each in running.items() if each.is_ready}
    names = [n for n in {**wanted, **running} if n not in wanted or ready.get(n) != wanted[n]]
    taken = {gpu for name in names if name in running for gpu in running[name].child.share.gpus}

    def order(name: str) -> tuple[bool, int]:
        if name in running and name not in ready:
            return False, -2  # An engine that is already out of service goes first.
        if name not in wanted:
            return False, 2  # Removals come late, so that a failed edit costs no engine.
        # An engine whose new GPUs are still in use by another engine goes after all the rest.
        own = running[name].child.share.gpus if name in running else ()
        is_blocked = any(gpu in taken and gpu not in own for gpu in wanted[name].share.gpus)
        if name in running:
            return is_blocked, 0
        # An added engine can start early on a free GPU. On a CPU, the others must shrink first.
        return is_blocked, -1 if wanted[name].share.gpus else 1

    return sorted(names, key=order)


async def _in_thread(work: Callable[[], Plan]) -> Plan:
    """Uses a daemon thread, since asyncio's own would delay the exit until a download had ended."""
    result = Future[Plan]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
