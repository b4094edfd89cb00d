"""Runs `limpet up`'s engines, and replaces them one at a time when the config file changes."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import click

from limpet.router.config.address import EngineAddress
from limpet.router.config.errors import SettingsError
from limpet.router.config.file import ConfigFile
from limpet.router.fleet.engine import Engine, State
from limpet.router.fleet.fleet import until_idle
from limpet.router.operations.changeover import Progress
from limpet.router.server import Router

from .child import Child
from .options import Given
from .plan import ENGINE_NAMES, Plan, Planner, served_names

log = logging.getLogger(__name__)

Models = tuple[str, ...]

_LOOK_EVERY = 0.05
_READY = (State.UP, State.STALE, State.ASLEEP)


@dataclass
class _Running:
    """An engine's process, and the task that keeps it alive."""

    child: Child
    models: Models
    keeper: asyncio.Task[None]
    was_ready: bool = False


class _Superseded(Exception):
    """A newer edit has come, and the rollout goes on from wherever it is."""


class Rollout:
    """An engine keeps its name and its port throughout, so no image's home moves."""

    names = ENGINE_NAMES
    _router: Router

    def __init__(self, planner: Planner, first: Plan, file: ConfigFile | None) -> None:
        self._planner, self._good = planner, first  # the last plan that all engines ran
        self._asked_for = _engine_settings(file)
        self._edit: Given | None = None  # that has yet to be begun
        self._running: dict[str, _Running] = {}
        self._holds: dict[str, ExitStack] = {}
        # Aliases follow the model that clients are to use, which lags behind the file.
        self._aliases: dict[Models, dict[str, str]] = {first.models: {}}
        self._in_use = first.models
        self._coming: Models | None = None
        self._retired: set[str] = set()

    def on_edit(self, file: ConfigFile, aliases: dict[str, str]) -> None:
        try:
            models = served_names(given := self._planner.read(file))
        except click.ClickException as error:
            raise SettingsError(error.message) from None
        for alias, model in aliases.items():
            if model in self._in_use and model not in models:
                cause = f"{alias} would stand for a model that no engine serves; change it too"
                raise file.fault(("aliases", alias), cause)
        self._aliases[models] = aliases
        asked_before, self._asked_for = self._asked_for, _engine_settings(file)
        for name in sorted(ENGINE_NAMES):
            if self._asked_for[name] != asked_before[name]:
                self._edit = given
                if (source := given.source(name)) and not source.endswith("config file"):
                    log.warning("The edit of %s has no effect, since %s is given", name, source)
        if self._running:
            self._publish_aliases()

    async def run(self, router: Router) -> None:
        """Never returns. Raises a ClickException if one of the first engines cannot start."""
        self._router = router
        self._publish_aliases()
        for child in self._good.children.values():
            self._start(child, self._good.models, may_give_up=True)
        await self._until(self._note_readiness)
        while True:
            await self._until(lambda: bool(self._edit))
            with suppress(_Superseded):
                await self._apply_edit()

    async def stop(self) -> None:
        await asyncio.gather(*map(_stop, self._running.values()))

    async def _apply_edit(self) -> None:
        given, self._edit, changeover = self._edit, None, self._router.changeover
        assert given
        try:
            target = await _in_thread(lambda: self._planner.plan(given))
            await self._converge(target, Progress("rolling"))
        except click.ClickException as error:
            log.error("Going back to the engines' earlier settings: %s", error.message)
            undoing = Progress("undoing", cause=" ".join(error.message.split()).rstrip("."))
            await self._converge(self._good, undoing)
            changeover.progress = replace(undoing, state="undone")
        else:
            log.info("Every engine runs as the config file says")
            self._good, changeover.progress = target, None

    async def _converge(self, target: Plan, progress: Progress) -> None:
        changeover = self._router.changeover
        changeover.reinstate(target.models)
        total = len(self._steps(target))
        while steps := self._steps(target):
            if self._edit:
                raise _Superseded
            name = steps[0]
            changeover.progress = replace(
                progress, done=total - len(steps), total=total, engine=name
            )
            self._steer_aliases(target, leaving=name)
            if name in self._running:
                await self._take_out(name, target)
            if child := target.children.get(name):
                await self._bring_in(child, target, may_give_up=progress.state == "rolling")
            self._publish_engines()
            self._holds.pop(name, ExitStack()).close()
        self._steer_aliases(target, leaving=None)
        changeover.reinstate(self._retired)

    def _steps(self, target: Plan) -> list[str]:
        """The engines that are not yet as planned, the next first."""
        running, wanted = self._running, target.children
        ready = {name: each.child for name, each in running.items() if each.was_ready}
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

    async def _take_out(self, name: str, target: Plan) -> None:
        old, engines, router = self._running[name], self._engines(name), self._router
        if old.was_ready and self._count(old.models) == 1 and old.models != target.models:
            listed = {model for each in engines if each.listing for model in each.listing.models}
            self._retired |= (ending := listed.difference(target.models))
            await router.changeover.retire(ending)
        log.info("Stopping %s once it is idle", name)
        if name not in self._holds:
            self._holds[name] = ExitStack()
            self._holds[name].enter_context(router.fleet.holding(engines))
        await until_idle(engines)
        await _stop(old)
        del self._running[name]
        for engine in engines:
            router.fleet.mark_down(engine, "an edit of the config stopped it")

    async def _bring_in(self, child: Child, target: Plan, *, may_give_up: bool) -> None:
        self._start(child, target.models, may_give_up=may_give_up)
        self._publish_engines()
        await self._until(lambda: self._note_readiness() or bool(self._edit))
        if not self._running[child.name].was_ready:
            raise _Superseded
        if target.weights != self._good.weights:
            self._router.changeover.forget_weight_updates()

    def _start(self, child: Child, models: Models, *, may_give_up: bool) -> None:
        def has_started() -> bool:
            return not may_give_up or running.was_ready

        keeper = asyncio.create_task(child.keep_running(has_started))
        running = self._running[child.name] = _Running(child, models, keeper)

    def _note_readiness(self) -> bool:
        """Whether all have been ready."""
        for name, running in self._running.items():
            running.was_ready |= all(engine.state in _READY for engine in self._engines(name))
        return all(running.was_ready for running in self._running.values())

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Raises what ends a keeper, which is an engine's failure to start."""
        while not condition():
            keepers = [running.keeper for running in self._running.values()]
            done, _ = await asyncio.wait(
                keepers, timeout=_LOOK_EVERY, return_when="FIRST_COMPLETED"
            )
            for keeper in done:
                keeper.result()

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
        return sum(each.was_ready and each.models == models for each in others)

    def _engines(self, name: str) -> list[Engine]:
        """The router's record of it, or none if the admin API has removed it."""
        return self._router.fleet.servers.get(name, [])


def address_of(child: Child) -> EngineAddress:
    return EngineAddress.model_validate({"url": child.url, "name": child.name})


def _engine_settings(file: ConfigFile | None) -> dict[str, object]:
    return {name: file and file.values.get(name) for name in ENGINE_NAMES}


async def _stop(running: _Running) -> None:
    if not running.keeper.cancelling():  # a second time would cut its grace period short
        running.keeper.cancel()
    await asyncio.wait([running.keeper])
    error = None if running.keeper.cancelled() else running.keeper.exception()
    # Engines that cannot start tend to fail alike, and the first has given the cause.
    if error and not isinstance(error, click.ClickException):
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
