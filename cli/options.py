"""Turns each field of a settings model into a flag and a `LIMPET_*` variable."""

import difflib
import json
import logging
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, get_origin

import click
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from limpet.router.config.errors import SettingsError
from limpet.router.config.file import ConfigFile
from limpet.router.config.settings import HIDDEN

from .sources import PREFIX, flag, read_values, variable

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=BaseModel)
Command = TypeVar("Command", bound=Callable[..., Any])


def options_of(
    model: type[BaseModel], without: Collection[str] = ()
) -> Callable[[Command], Command]:
    def add_options(command: Command) -> Command:
        for name, field in reversed(model.model_fields.items()):
            if name not in without:
                command = _option(name, field)(command)
        return command

    return add_options


def _option(name: str, field: FieldInfo) -> Callable[[Command], Command]:
    is_switch = field.annotation is bool
    shows_default = not (is_switch or field.default_factory or field.default in (None, [], {}, ""))
    values = field.default if isinstance(field.default, list) else [field.default]
    default = f"; default: {' '.join(map(str, values))}" if shows_default else ""
    return click.option(
        flag(name),
        name,
        default=None,
        is_flag=is_switch,
        hidden=field.json_schema_extra == HIDDEN,
        multiple=get_origin(field.annotation) is list,
        metavar=None if is_switch else name.rsplit("_", 1)[-1].upper(),
        help=f"{field.description}  [{variable(name)}{default}]",
    )


class Given:
    """What the user gave for a command's options, still as text.

    A flag beats a variable, which beats the config file.
    """

    def __init__(
        self,
        flags: Mapping[str, Any],
        only_in_file: Collection[str] = (),
        edited: ConfigFile | None = None,
    ) -> None:
        """`edited` stands for the file that `--config` names."""
        if not edited:
            _warn_of_misspellings([variable(name) for name in flags])
        try:
            self._values, self.file = read_values(flags, only_in_file, edited)
        except SettingsError as error:
            raise click.UsageError(str(error)) from None

    def source(self, name: str) -> str | None:
        """Where a setting was given, if it was."""
        return self._values[name].source if name in self._values else None

    @property
    def overrides(self) -> dict[str, str]:
        """The settings that beat the config file's, each with its flag or variable."""
        return {name: value.source for name, value in self._values.items() if not value.file}

    def contradicts_file(self, name: str) -> bool:
        """Whether a flag or a variable gives a setting another value than the config file does."""
        written = self.file and self.file.values.get(name)
        if written is None or name not in self.overrides:
            return False
        given = self._values[name].raw
        if isinstance(given, tuple | list):
            return list(given) != (written if isinstance(written, list) else [written])
        return bool(written != ("true" if given is True else given))

    def values_for(self, model: type[BaseModel]) -> dict[str, Any]:
        """The values of a model's fields, with those from the config file last."""
        values = sorted(self._values.items(), key=lambda item: item[1].file is not None)
        return {name: value.raw for name, value in values if name in model.model_fields}

    def variables_for(self, model: type[BaseModel], without: Collection[str]) -> dict[str, str]:
        """Those values as a child's variables: any user of the machine can read its arguments."""
        return {
            variable(name): value if isinstance(value, str) else json.dumps(value)
            for name, value in self.values_for(model).items()
            if name not in without
        }

    def parse(self, model: type[Settings], only: Collection[str] = ()) -> Settings:
        values = self.values_for(model)
        try:
            return model.model_validate(
                {name: values[name] for name in values if name in (only or values)}
            )
        except ValidationError as error:
            raise click.UsageError(self._explain(error)) from None
        except OSError as error:  # pydantic lets it through when it checks that a file exists
            raise click.UsageError(f"cannot read {error.filename}: {error.strerror}") from None

    def _explain(self, error: ValidationError) -> str:
        """Names the source and the cause, but not the value, since it may be a key."""
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        names = [part for part in first["loc"] if isinstance(part, str) and part != "[key]"]
        if not names:  # the settings contradict each other
            return cause
        value = self._values.get(names[0])
        if value and value.file:
            return str(value.file.explain(error))
        return ": ".join([value.source if value else flag(names[0]), *names[1:], cause])


def _warn_of_misspellings(known: list[str]) -> None:
    """Other unknown variables pass in silence: they may be for another command, or Kubernetes'."""
    for name in os.environ:
        is_unknown = name.startswith(PREFIX) and name not in known
        if is_unknown and (close := difflib.get_close_matches(name, known, n=1, cutoff=0.9)):
            log.warning("Ignoring %s. Did you mean %s?", name, close[0])
