"""`limpet up`"""

import asyncio
import json
import logging
import os
import re
import secrets
import shlex
import sys
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal

import click
import uvloop
from pydantic import BaseModel, Field, SecretStr

from limpet.engine.settings import EngineSettings
from limpet.router.config.address import EngineAddress
from limpet.router.config.client_keys import NamedKeys, read_named_keys
from limpet.router.config.errors import SettingsError
from limpet.router.config.file import ConfigFile
from limpet.router.config.settings import FLAGLESS, RouterSettings
from limpet.router.fleet.supervisor import supervise
from limpet.router.server import Router

from .arguments import CommandLine, MixedCommand
from .builtin_backend import SET_BY_UP, builtin_engines
from .child import Child
from .cores import default_workers
from .logs import never_block_on_stderr, queued, set_log_level
from .options import Given, options_of
from .serving import running_router, stop_signal
from .sources import PREFIX, flag
from .vllm_backend import KEY_VARIABLE, vllm_engines

log = logging.getLogger(__name__)


class UpSettings(BaseModel):
    """The options that only `up` has: which kind of engine to start, and how many."""

    backend: Literal["builtin", "vllm"] = Field(
        default="builtin", description="builtin, or vllm to run `vllm serve` processes."
    )
    engines: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="How many engines to start; also -dp or --data-parallel-size. "
        "By default as many as the GPUs hold, or two on a CPU.",
    )


_ROUTER_OPTIONS = RouterSettings.model_fields.keys() - FLAGLESS
_OWN_FLAGS = {*map(flag, [*UpSettings.model_fields, *_ROUTER_OPTIONS, "model"])}
# `up` has no --engine, and --log-level is a flag of vLLM's as well.
_NOT_FOR_VLLM = _OWN_FLAGS - {"--engine", "--log-level"}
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
    given = Given(flags, only_in_file=["clients", "aliases"])
    chosen, settings = given.parse(UpSettings), given.parse(RouterSettings)
    set_log_level(given)
    named = _named_keys(given, settings)
    needs_key = bool(settings.api_key) or named is not None
    operators = filter(None, [settings.admin_key, settings.metrics_key])
    own_keys = {*settings.api_key, *(named or ()), *operators}
    key = _engine_key(settings, own_keys, needs_key)
    inherited = _inherited_variables(own_keys, named or {}, given.file)
    model = given.parse(EngineSettings, only=["model", "served_model_name"]).served_names[0]
    if chosen.backend == "vllm":
        children = vllm_engines(given, line, _NOT_FOR_VLLM, chosen.engines, inherited, key)
        needs_key |= not key and bool(inherited.get(KEY_VARIABLE))  # vLLM checks it itself
    else:
        _refuse_unknown(line, known=map(flag, flags))
        children = builtin_engines(given, chosen.engines, inherited, key)

    addresses = [
        EngineAddress.model_validate({"url": child.url, "name": child.name}) for child in children
    ]
    engines_cores = sum(child.share.cores_needed for child in children)
    settings = settings.model_copy(
        update={
            "engine": addresses,
            "workers": settings.workers or default_workers(engines_cores),
            "engine_api_key": SecretStr(key) if key else None,
            "config_ignores": frozenset(flags.keys() - _ROUTER_OPTIONS),  # `engines` is a count
        }
    )
    if settings.config and not settings.config.is_file():  # a pipe, which cannot be read again
        if named is not None or (given.file and given.file.values.get("aliases")):
            raise click.UsageError(
                "--config: to hold clients or aliases, it must be a regular file"
            )
        settings = settings.model_copy(update={"config": None})
    uvloop.run(_serve(settings, children, model, needs_key))


def _origins(values: Iterable[str]) -> Iterator[str]:
    """Also reads vLLM's form of `--allowed-origins`, which is one JSON list."""
    for value in values:
        try:
            yield from json.loads(value) if value.lstrip().startswith("[") else [value]
        except json.JSONDecodeError:
            raise click.UsageError("--allowed-origins: this is not a JSON list") from None


def _refuse_unknown(line: CommandLine, known: Iterable[str]) -> None:
    if line.unknown:
        first = line.unknown[0]
        close = get_close_matches(first.name, list(known), n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]}?" if close else "vLLM's flags need --backend vllm."
        raise click.UsageError(f"No such option: {first.spelling}. {hint}")


def _named_keys(given: Given, settings: RouterSettings) -> NamedKeys | None:
    try:
        return read_named_keys(settings, given.file)
    except SettingsError as error:
        raise click.UsageError(str(error)) from None


def _engine_key(settings: RouterSettings, own_keys: set[SecretStr], needs_key: bool) -> str | None:
    """Without a key of their own, the engines' ports would be a way round the router's."""
    if not settings.engine_api_key:
        return secrets.token_urlsafe(32) if needs_key else None
    if settings.engine_api_key in own_keys:
        others = "--api-key, --admin-key and --metrics-key, and from each client's key"
        raise click.UsageError(f"--engine-api-key must differ from {others}")
    return settings.engine_api_key.get_secret_value()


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


async def _serve(
    settings: RouterSettings, children: list[Child], model: str, needs_key: bool
) -> None:
    stop = stop_signal()
    keepers: list[asyncio.Task[None]] = []
    try:
        async with running_router(settings, await_all=True) as router:
            # Not supervised: an engine that cannot start must end the command.
            keepers += (asyncio.create_task(_keep_running(child, router)) for child in children)
            stopping = asyncio.create_task(stop.wait())
            greeting = supervise("greeting", partial(_greet_when_ready, router, model, needs_key))
            await asyncio.wait([*keepers, stopping], return_when=asyncio.FIRST_COMPLETED)
            greeting.cancel()
            stopping.cancel()
            if not stop.is_set():
                keepers.remove(failed := next(task for task in keepers if task.done()))
                failed.result()
    finally:  # the engines stop only now, since the router needs them until it has drained
        await _cancel(keepers)


async def _cancel(keepers: list[asyncio.Task[None]]) -> None:
    for task in keepers:
        task.cancel()
    for outcome in await asyncio.gather(*keepers, return_exceptions=True):
        # Engines that cannot start tend to fail alike, and the first has given the cause.
        if isinstance(outcome, Exception) and not isinstance(outcome, click.ClickException):
            log.error("The task that runs an engine failed", exc_info=outcome)


async def _keep_running(child: Child, router: Router) -> None:
    engine = next(engine for engine in router.fleet.engines if engine.name == child.name)
    await child.keep_running(has_started=lambda: engine.has_started)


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
