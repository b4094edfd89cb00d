"""Plans the engines of the built-in backend, which are `limpet engine` processes."""

import json
import sys
from collections.abc import Mapping
from importlib.util import find_spec

from limpet.engine.errors import StartupError
from limpet.engine.settings import EngineSettings
from limpet.tools.errors import CommandError
from limpet.tools.sources import Given, variable

from .child import Child
from .devices import share_out
from .ports import CAN_HAND_OVER, EnginePorts, Reservation

# Under `up`, these settings belong to the router, so the user's values do not reach the engines.
SET_BY_UP = ("host", "port", "api_key", "allowed_origins")
# This flag of `limpet engine` takes a bound socket, in place of --host and --port.
SOCKET_FLAG = "--socket-fd"


def builtin_engines(
    given: Given,
    count: int | None,
    inherited: Mapping[str, str],
    key: str | None,
    ports: EnginePorts,
) -> list[Child]:
    """Returns the processes to start, after downloading the model once for all of them."""
    settings = given.parse(EngineSettings)
    require_engine_extra()
    _download(settings.model)
    passed_on = {*EngineSettings.model_fields, "log_level"}.difference(SET_BY_UP)
    environment = {**inherited, **given.as_variables(passed_on)}
    if key:
        environment[variable("api_key")] = json.dumps([key])
    children = []
    for number, share in enumerate(share_out(settings.device, count)):
        name, reservation = ports.reserve(number, hand_over=CAN_HAND_OVER)
        command = _command(reservation)
        children.append(Child(name, reservation.port, command, environment, share, reservation))
    return children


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
