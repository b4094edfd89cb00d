"""Reads a container's arguments and variables as `limpet` would."""

import os
from unittest.mock import patch

import click

from limpet.cli.main import limpet
from limpet.engine.settings import EngineSettings
from limpet.router.config.settings import RouterSettings
from limpet.tools.sources import PREFIX, Given, variable

_SETTINGS = {"route": RouterSettings, "engine": EngineSettings}


def settings_of(arguments, variables):
    """Also fails on a `LIMPET_*` variable that the command would ignore."""
    name, *flags = arguments
    model = _SETTINGS[name]
    ours = {each for each in variables if each.startswith(PREFIX)}
    unknown = ours - {variable(field) for field in model.model_fields}
    assert not unknown, f"limpet {name} does not read {sorted(unknown)}"
    command = limpet.get_command(click.Context(limpet), name)
    with patch.dict(os.environ, variables, clear=True):
        return Given(command.make_context(name, flags).params, ["engines", "clients"]).parse(model)
