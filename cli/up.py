"""`limpet up`"""

import asyncio
import json
import os
import re
import secrets
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import click
import uvloop
from pydantic import SecretStr
from yarl import URL

from limpet.engine.settings import EngineSettings
from limpet.router.clients.keys import NamedKeys, read_named_keys, require_separate_engine_key
from limpet.router.config.errors import SettingsError
from limpet.router.config.file import ConfigFile
from limpet.router.config.settings import FLAGLESS, RouterSettings
from limpet.router.fleet.supervisor import supervise
from limpet.router.server import Router

from .arguments import CommandLine, MixedCommand
from .builtin_backend import SET_BY_UP
from .child import Places
from .cores import default_workers
from .logs import never_block_on_stderr, queued, set_log_level
from .options import Given, options_of
from .plan import ONLY_IN_FILE, ROUTER_OPTIONS, VLLM_ARGS, Plan, Planner, UpSettings
from .rollout import Rollout, address_of
from .router_status import Target
from .serving import running_router, stop_signal
from .sources import PREFIX
from .vllm_backend import KEY_VARIABLE

# A key may be as plain as `1`, so only a variable with such a name is taken for a copy of one.
_NAMES_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


@click.command(cls=MixedCommand, options_metavar="[MODEL] [OPTIONS]")
@options_of(UpSettings)
@options_of(EngineSettings, without=SET_BY_UP)
@options_of(RouterSettings, without=("engine", "data_parallel_size", *FLAGLESS))
@click.pass_obj
def up(line: CommandLine, /, **flags: Any) -> None:
    """Run engines on this machine, and the router in front of them.

    With --backend vllm, flags that are not listed here go to `vllm serve`.
    """
    never_block_on_stderr()
    flags["allowed_origins"] = tuple(_origins(flags["allowed_origins"]))
    given = Given(flags, ONLY_IN_FILE)
    chosen, settings = given.parse(UpSettings), given.parse(RouterSettings)
    set_log_level(given)
    named = _named_keys(given, settings)
    needs_key = bool(settings.api_key) or named is not None
    operators = filter(None, [settings.admin_key, settings.metrics_key])
    own_keys = {*settings.api_key, *(named or ()), *operators}
    # Without a key of their own, the engines' ports would be a way round the router's.
    random_key = secrets.token_urlsafe(32) if needs_key or settings.engine_api_key else None
    inherited = _inherited_variables(own_keys, named or {}, given.file)
    places = click.get_current_context().with_resource(closing(Places()))
    planner = Planner(flags, line, chosen.backend, settings, inherited, random_key, places)
    plan = planner.plan(given)
    key = planner.engine_key(given)
    if chosen.backend == "vllm":
        needs_key |= not key and bool(inherited.get(KEY_VARIABLE))  # vLLM checks it itself

    children = plan.children.values()
    engines_cores = sum(child.share.cores_needed for child in children)
    settings = settings.model_copy(
        update={
            "engine": list(map(address_of, children)),
            "workers": settings.workers or default_workers(engines_cores),
            "engine_api_key": SecretStr(key) if key else None,
            # `engines` is among them, since here it is a count.
            "config_ignores": frozenset({*flags, VLLM_ARGS} - ROUTER_OPTIONS),
            "config_overrides": given.overrides,
        }
    )
    if settings.config and not settings.config.is_file():  # a pipe, which cannot be read again
        if named is not None or (given.file and given.file.values.get("aliases")):
            raise click.UsageError(
                "--config: to hold clients or aliases, it must be a regular file"
            )
        settings = settings.model_copy(update={"config": None})
    uvloop.run(_serve(settings, plan, Rollout(planner, plan, given.file), needs_key))


def _origins(values: Iterable[str]) -> Iterator[str]:
    """Also reads vLLM's form of `--allowed-origins`, which is one JSON list."""
    for value in values:
        try:
            yield from json.loads(value) if value.lstrip().startswith("[") else [value]
        except json.JSONDecodeError:
            raise click.UsageError("--allowed-origins: this is not a JSON list") from None


def _named_keys(given: Given, settings: RouterSettings) -> NamedKeys | None:
    try:
        named = read_named_keys(settings, given.file)
        require_separate_engine_key(settings, named)
    except SettingsError as error:
        raise click.UsageError(str(error)) from None
    return named


def _inherited_variables(
    own_keys: set[SecretStr], named: NamedKeys, file: ConfigFile | None
) -> dict[str, str]:
    """Leaves out Limpet's own, those that gave a key, and copies such as OPENAI_API_KEY."""
    keys = {key.get_secret_value() for key in own_keys}
    holders = {client.api_key_env for client in named.values()}
    holders |= file.key_variables if file else set()
    return {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(PREFIX) or name in holders)
        and not (_NAMES_A_SECRET.search(name) and value.strip() in keys)
    }


async def _serve(settings: RouterSettings, plan: Plan, rollout: Rollout, needs_key: bool) -> None:
    stop = stop_signal()
    running: asyncio.Task[None] | None = None
    try:
        async with running_router(settings, await_all=True, follower=rollout) as router:
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, router.changeover.confirm)
            # Not supervised: an engine that cannot start must end the command.
            running = asyncio.create_task(rollout.run(router, partial(_confirm_command, router)))
            stopping = asyncio.create_task(stop.wait())
            greet = partial(_greet_when_ready, router, plan.models[0], needs_key)
            greeting = supervise("greeting", greet)
            await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
            greeting.cancel()
            stopping.cancel()
            if running.done():
                running.result()
            rollout.wind_down()
    finally:  # the engines stop only now, since the router needs them until it has drained
        if running:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
        await rollout.stop()


def _confirm_command(router: Router) -> str:
    """With no admin key the admin API is off, so a signal stands in for its call."""
    if not router.changeover.clients.has_admin_key:
        return f"kill -USR1 {os.getpid()}"
    url = URL(router.url)
    if loopback := {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.host or ""):
        url = url.with_host(loopback)
    where = [] if str(url) == Target().router else ["--router", str(url)]
    return shlex.join(["limpet", "admin", "confirm-edit", *where])


async def _greet_when_ready(router: Router, model: str, needs_key: bool) -> None:
    while not router.ready:  # noqa: ASYNC110 (the router has no event for this)
        await asyncio.sleep(0.1)
    messages = [{"role": "user", "content": "Say hello."}]
    request = {"model": model, "messages": messages, "max_tokens": 32}
    key = "-H 'Authorization: Bearer YOUR_KEY' " if needs_key else ""
    greeting = (
        f"\nLimpet is ready at {router.url}/v1. Try:\n\n"
        f"  curl {router.url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    {key}-d {shlex.quote(json.dumps(request))}\n"
    )
    click.echo(greeting, file=sys.stdout and queued("stdout", sys.stdout))
