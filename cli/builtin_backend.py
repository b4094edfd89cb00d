"""Engines that are `limpet engine` processes."""

import json
import sys
from collections.abc import Mapping

import click

from limpet.engine.errors import StartupError
from limpet.engine.settings import EngineSettings

from .child import Child, Places
from .devices import share_out
from .engine import SOCKET_FLAG, require_engine_extra
from .logs import LogSettings
from .options import Given
from .ports import CAN_HAND_OVER, Reservation
from .sources import variable

# Under `up`, these flags are the router's.
SET_BY_UP = ("host", "port", "api_key", "allowed_origins")


def builtin_engines(
    given: Given, count: int | None, inherited: Mapping[str, str], key: str | None, places: Places
) -> list[Child]:
    settings = given.parse(EngineSettings)
    require_engine_extra()
    _download(settings.model)
    environment = {**inherited, **given.variables_for(EngineSettings, without=SET_BY_UP)}
    environment |= given.variables_for(LogSettings, without=())
    if key:
        environment[variable("api_key")] = json.dumps([key])
    dealt = places.deal(share_out(settings.device, count), hand_over=CAN_HAND_OVER)
    return [
        Child(name, reservation.port, _command(reservation), environment, share, reservation)
        for name, reservation, share in dealt
    ]


def _command(reservation: Reservation) -> list[str]:
    handed = [f"{SOCKET_FLAG}={descriptor}" for descriptor in reservation.descriptors]
    return [sys.executable, "-m", "limpet.cli", "engine", *handed, "--port", str(reservation.port)]


def _download(model: str) -> None:
    from limpet.engine.download import download

    try:
        download(model)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
