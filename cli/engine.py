"""`limpet engine`"""

from typing import Any

import click
from pydantic import BaseModel

from limpet.engine.errors import StartupError
from limpet.engine.settings import EngineSettings
from limpet.router.config.key import Key
from limpet.tools.sources import Given
from limpet.tools.up.builtin import SOCKET_FLAG, require_engine_extra

from .imports import import_for_good
from .logs import LogSettings, set_log_level
from .options import options_of
from .spellings import VllmSpellings


class _Keys(BaseModel):
    """Checks an engine's keys by the router's rules, since the engine imports no router code."""

    api_key: list[Key] = []


@click.command(cls=VllmSpellings)
@options_of(EngineSettings)
@options_of(LogSettings)
@click.option(SOCKET_FLAG, type=int, hidden=True)
def engine(socket_fd: int | None, **flags: Any) -> None:
    """Run one engine: a model on one device, with its own caches."""
    given = Given(flags)
    given.parse(_Keys)
    settings = given.parse(EngineSettings)
    set_log_level(given)
    require_engine_extra()
    import_for_good("limpet.engine.server")
    from limpet.engine.server import serve, serve_on

    try:
        if socket_fd is None:
            serve(settings)
        else:
            serve_on(socket_fd, settings)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
