"""`limpet up`"""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import click
import uvloop
from yarl import URL

from limpet.engine.settings import EngineSettings
from limpet.router.config.address import from_this_machine
from limpet.router.config.settings import FLAGLESS, RouterSettings
from limpet.router.server import Router
from limpet.tools.sources import Given
from limpet.tools.up.builtin import SET_BY_UP
from limpet.tools.up.flags import CommandLine
from limpet.tools.up.plan import ONLY_IN_FILE, UpSettings
from limpet.tools.up.ports import EnginePorts
from limpet.tools.up.run import Setup, prepare, serve

from .logs import never_block_on_stderr, queued, set_log_level
from .options import options_of
from .router_status import Target
from .spellings import MixedCommand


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
    chosen = given.parse(UpSettings)
    settings = given.parse(RouterSettings)
    set_log_level(given)
    with closing(EnginePorts()) as ports:
        setup = prepare(given, line, chosen.backend, settings, ports)
        uvloop.run(serve(setup, _greet, _confirm_command))


def _origins(values: Iterable[str]) -> Iterator[str]:
    """Yields each origin. A value may be one origin, or a JSON list as vLLM takes it."""
    for value in values:
        try:
            yield from json.loads(value) if value.lstrip().startswith("[") else [value]
        except json.JSONDecodeError:
            raise click.UsageError("--allowed-origins: this is not a JSON list") from None


def _confirm_command(router: Router) -> str:
    """Returns the command that confirms an edit. With no admin key, only a signal can do that."""
    if not router.changeover.clients.has_admin_key:
        return f"kill -USR1 {os.getpid()}"
    url = from_this_machine(URL(router.url))
    where = [] if str(url) == Target().router else ["--router", str(url)]
    return shlex.join(["limpet", "admin", "confirm-edit", *where])


def _greet(router: Router, setup: Setup) -> None:
    messages = [{"role": "user", "content": "Say hello."}]
    request = {"model": setup.plan.models[0], "messages": messages, "max_tokens": 32}
    key = "-H 'Authorization: Bearer YOUR_KEY' " if setup.needs_key else ""
    greeting = (
        f"\nLimpet is ready at {router.url}/v1. Try:\n\n"
        f"  curl {router.url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    {key}-d {shlex.quote(json.dumps(request))}\n"
    )
    click.echo(greeting, file=sys.stdout and queued("stdout", sys.stdout))
