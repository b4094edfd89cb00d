"""Engines that are `limpet engine` processes."""

import json
import sys
from collections.abc import Mapping
from importlib.util import find_spec

from limpet.engine.errors import StartupError
from limpet.engine.settings import EngineSettings
from limpet.tools.errors import CommandError
from limpet.tools.sources import Given, variable

from .child import Child, Places
from .devices import share_out
from .ports import CAN_HAND_OVER, Reservation

# Under `up`, these flags are the router's.
SET_BY_UP = ("host", "port", "api_key", "allowed_origins")
# This flag of `limpet engine` takes a bound socket, in place of --host and --port.
SOCKET_FLAG = "--socket-fd"


def builtin_engines(
    given: Given, count: int | None, inherited: Mapping[str, str], key: str | None, places: Places
) -> list[Child]:
    settings = given.parse(EngineSettings)
    require_engine_extra()
    _download(settings.model)
    passed_on = {*EngineSettings.model_fields, "log_level"}.difference(SET_BY_UP)
    environment = {**inherited, **given.as_variables(passed_on)}
    if key:
        environment[variable("api_key")] = json.dumps([key])
    dealt = places.deal(share_out(settings.device, count), hand_over=CAN_HAND_OVER)
    return [
        Child(name, reservation.port, _command(reservation), environment, share, reservation)
        for name, reservation, share in dealt
    ]


def require_engine_extra() -> None:
    for module in ("torch", "torchvision", "transformers"):
        if find_spec(module) is None:
            raise CommandError(
                f"the engine needs {module}: in Limpet's folder, run pip install '.[engine]'"
            )


def _command(reservation: Reservation) -> list[str]:
    handed = [f"{SOCKET_FLAG}={descriptor}" for descriptor in reservation.descriptors]
    return [sys.executable, "-m", "limpet.cli", "engine", *handed, "--port", str(reservation.port)]


def _download(model: str) -> None:
    from limpet.engine.download import download

    try:
        download(model)
    except StartupError as error:
        raise CommandError(str(error)) from None
