"""`limpet up`"""

import asyncio
import json
import os
import shlex
import socket
import sys
from contextlib import ExitStack
from typing import Any

import click
import uvloop
from pydantic import BaseModel, Field

from limpet.engine.errors import StartupError
from limpet.engine.settings import EngineSettings
from limpet.router.fleet.address import EngineAddress
from limpet.router.server import Router
from limpet.router.settings import RouterSettings

from .child import Child
from .devices import share_out
from .engine import require_engine_extra
from .options import PREFIX, Given, options_of
from .serving import running_router, stop_signal
from .spellings import VllmSpellings

_SET_BY_UP = ("host", "port")


class UpSettings(BaseModel):
    engines: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="How many engines to start. By default one per GPU, or two on a CPU.",
    )


@click.command(cls=VllmSpellings)
@options_of(UpSettings)
@options_of(EngineSettings, without=_SET_BY_UP)
@options_of(RouterSettings, without=("engine",))
def up(**flags: Any) -> None:
    """Run engines on this machine, and the router in front of them."""
    given = Given(flags)
    count = given.parse(UpSettings).engines
    engine_settings, router_settings = given.parse(EngineSettings), given.parse(RouterSettings)
    require_engine_extra()
    _download(engine_settings.model)

    shares = share_out(engine_settings.device, count)
    children = [
        Child(
            name=f"engine-{number}",
            port=port,
            command=[sys.executable, "-m", "limpet.cli", "engine", "--port", str(port)],
            environment=_engine_environment(given),
            share=share,
        )
        for number, (share, port) in enumerate(zip(shares, _free_ports(len(shares)), strict=True))
    ]
    addresses = [
        EngineAddress.model_validate({"url": child.url, "name": child.name}) for child in children
    ]
    router_settings = router_settings.model_copy(update={"engine": addresses})
    uvloop.run(_serve(router_settings, children, engine_settings))


def _download(model: str) -> None:
    from limpet.engine.download import download

    try:
        download(model)
    except StartupError as error:
        raise click.ClickException(str(error)) from None


def _engine_environment(given: Given) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    return inherited | given.variables_for(EngineSettings, without=_SET_BY_UP)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [bound.getsockname()[1] for bound in sockets]


async def _serve(settings: RouterSettings, children: list[Child], engines: EngineSettings) -> None:
    stop = stop_signal()
    tasks: list[asyncio.Task[Any]] = []
    try:
        async with running_router(settings, await_all=True) as router:
            tasks += (asyncio.create_task(_supervise(child, router)) for child in children)
            tasks.append(asyncio.create_task(stop.wait()))
            greeting = asyncio.create_task(_greet_when_ready(router, engines))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            greeting.cancel()
            done.pop().result()
    finally:  # only now, since the router needs its engines until it has drained
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _supervise(child: Child, router: Router) -> None:
    engine = next(engine for engine in router.fleet.engines if engine.name == child.name)
    await child.keep_running(has_started=lambda: engine.has_started)


async def _greet_when_ready(router: Router, engines: EngineSettings) -> None:
    while not router.ready:  # noqa: ASYNC110 (once, and only for a greeting)
        await asyncio.sleep(0.1)
    messages = [{"role": "user", "content": "Say hello."}]
    request = {"model": engines.served_names[0], "messages": messages, "max_tokens": 32}
    key = "-H 'Authorization: Bearer YOUR_KEY' " if engines.api_key else ""
    click.echo(
        f"\nLimpet is ready at {router.url}/v1. Try:\n\n"
        f"  curl {router.url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    {key}-d {shlex.quote(json.dumps(request))}\n"
    )
