"""Runs `limpet up` from start to end: works out what to start, and serves until a signal comes."""

import asyncio
import os
import re
import secrets
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from platformdirs import user_state_path
from pydantic import SecretStr

from limpet.router.clients.keys import NamedKeys, read_named_keys, require_separate_engine_key
from limpet.router.config.errors import SettingsError
from limpet.router.config.file import ConfigFile
from limpet.router.config.settings import RouterSettings
from limpet.router.fleet.supervisor import supervise
from limpet.router.server import Router
from limpet.tools.cores import default_workers
from limpet.tools.serving import running_router, stop_signal
from limpet.tools.sources import PREFIX, Given

from .aliases import Aliases
from .edits import Edits
from .flags import CommandLine
from .plan import ROUTER_OPTIONS, VLLM_ARGS, Plan, Planner
from .ports import EnginePorts
from .rollout import Rollout
from .vllm.backend import KEY_VARIABLE

# A key may be as plain as `1`. So a variable with the same value counts as a copy of the key only
# if its name suggests a secret.
_NAMES_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


@dataclass(frozen=True)
class Setup:
    """The router and the first engines, checked and ready to start."""

    router: RouterSettings
    plan: Plan
    planner: Planner
    file: ConfigFile | None
    needs_key: bool  # whether clients must send a key


def prepare(
    given: Given, line: CommandLine, backend: str, settings: RouterSettings, ports: EnginePorts
) -> Setup:
    """Plans the engines, and points the router's settings at them. This may download a model."""
    named = read_named_keys(settings, given.file)
    require_separate_engine_key(settings, named)
    needs_key = bool(settings.api_key) or named is not None
    operators = filter(None, [settings.admin_key, settings.metrics_key])
    own_keys = {*settings.api_key, *(named or ()), *operators}
    # If the engines had no key, a client could avoid the router's by calling their ports directly.
    random_key = secrets.token_urlsafe(32) if needs_key or settings.engine_api_key else None
    inherited = _inherited_variables(own_keys, named or {}, given.file)
    planner = Planner(given.flags, line, backend, settings, inherited, random_key, ports)
    plan = planner.plan(given)
    key = planner.engine_key(given)
    if backend == "vllm" and not key and inherited.get(KEY_VARIABLE):
        needs_key = True  # vLLM checks this key itself

    children = plan.children.values()
    engines_cores = sum(child.share.cores_needed for child in children)
    settings = settings.model_copy(
        update={
            "engine": [child.address for child in children],
            "workers": settings.workers or default_workers(engines_cores),
            "engine_api_key": SecretStr(key) if key else None,
            # The router must ignore `engines` too, since here that is a count and not a list.
            "config_ignores": frozenset({*given.flags, VLLM_ARGS} - ROUTER_OPTIONS),
            "config_overrides": given.overrides,
            "batch_dir": settings.batch_dir or _default_batch_dir(settings),
        }
    )
    if settings.config and not settings.config.is_file():
        # The file is a pipe, so the router cannot read it a second time.
        if named is not None or (given.file and given.file.values.get("aliases")):
            raise SettingsError("--config: to hold clients or aliases, it must be a regular file")
        settings = settings.model_copy(update={"config": None})
    return Setup(settings, plan, planner, given.file, needs_key)


async def serve(
    setup: Setup, greet: Callable[[Router, Setup], None], confirm_command: Callable[[Router], str]
) -> None:
    """Runs the engines and the router until a signal comes, or a first engine fails to start.

    `greet` is called once the router is ready. `confirm_command` returns what the operator must
    run to let an edit lose trained weights.
    """

    async def greet_when_ready() -> None:
        while not router.ready:  # noqa: ASYNC110 (the router has no event for this)
            await asyncio.sleep(0.1)
        greet(router, setup)

    stop = stop_signal()
    aliases = Aliases(setup.plan.models)
    edits = Edits(setup.planner, aliases, setup.file)
    # The engines stop last, since the router needs them until it has drained.
    async with (
        AsyncExitStack() as after_drain,
        running_router(setup.router, await_all=True, follower=edits) as router,
    ):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, router.changeover.confirm)
        rollout = Rollout(router, setup.planner, setup.plan, edits, aliases, confirm_command)
        after_drain.push_async_callback(rollout.stop_engines)
        # This task is not supervised, because an engine that cannot start must end the command.
        running = asyncio.create_task(rollout.run())
        publishing = supervise("aliases", partial(aliases.publish_edits, router.changeover))
        after_drain.push_async_callback(_cancel, running, publishing)
        stopping = asyncio.create_task(stop.wait())
        greeting = supervise("greeting", greet_when_ready)
        await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
        greeting.cancel()
        stopping.cancel()
        if running.done():
            running.result()
        rollout.wind_down()


def _default_batch_dir(settings: RouterSettings) -> Path | None:
    """Each port has its own, so that two fleets on one machine never run each other's jobs."""
    state = user_state_path("limpet")
    return None if settings.batch_router else state / f"batches-{settings.port}"


async def _cancel(*tasks: asyncio.Task[None]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _inherited_variables(
    own_keys: set[SecretStr], named: NamedKeys, file: ConfigFile | None
) -> dict[str, str]:
    """Returns the engines' environment, which has no `LIMPET_*` variable and no router's key."""
    keys = {key.get_secret_value() for key in own_keys}
    holders = {client.api_key_env for client in named.values()}
    holders |= file.key_variables if file else set()
    return {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(PREFIX) or name in holders)
        and not (_NAMES_A_SECRET.search(name) and value.strip() in keys)
    }
