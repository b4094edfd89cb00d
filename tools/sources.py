"""Reads a command's settings from its flags, then `LIMPET_*` variables, then the config file.

Values are validated later, since one command's options may belong to several models, or be for
vLLM to judge.
"""

import difflib
import json
import logging
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from limpet.router.config.errors import SettingsError
from limpet.router.config.file import ConfigFile, check_names, parse_config, read_bytes

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=BaseModel)

PREFIX = "LIMPET_"

# Items are split by spaces or commas, but `,name=value` belongs to the item before it.
_BETWEEN_ITEMS = re.compile(r"\s*,\s+|\s+|,(?!\w+=)")


def variable(field: str) -> str:
    return PREFIX + field.upper()


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True)
class Value:
    """A setting as the user wrote it, with the source that an error about it should name."""

    raw: Any = field(repr=False)  # it may be a key
    source: str
    file: ConfigFile | None = field(default=None, repr=False)


class Given:
    """What the user gave for a command's options, still as text.

    A flag overrides a variable, which overrides the config file. A bad value raises SettingsError.
    """

    def __init__(
        self,
        flags: Mapping[str, Any],
        only_in_file: Collection[str] = (),
        edited: ConfigFile | None = None,
    ) -> None:
        """`flags` has None for a flag that was left out, or () if that flag is repeatable.

        If `edited` is given, it is used in place of the file that `--config` names.
        """
        if not edited:
            _warn_of_misspellings([variable(name) for name in flags])
        self.flags = flags
        self._values, self.file = _read_values(flags, only_in_file, edited)

    def source(self, name: str) -> str | None:
        """Returns the flag, variable or file entry that gave a setting, or None if none did."""
        return self._values[name].source if name in self._values else None

    @property
    def overrides(self) -> dict[str, str]:
        """The settings that override the config file's, each with its flag or variable."""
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

    def as_variables(self, names: Collection[str]) -> dict[str, str]:
        """Returns the named settings as `LIMPET_*` variables for a child process.

        Flags would not do, since any user of the machine can read a process's arguments.
        """
        return {
            variable(name): value.raw if isinstance(value.raw, str) else json.dumps(value.raw)
            for name, value in self._values.items()
            if name in names
        }

    def parse(self, model: type[Settings], only: Collection[str] = ()) -> Settings:
        values = self.values_for(model)
        try:
            return model.model_validate(
                {name: values[name] for name in values if name in (only or values)}
            )
        except ValidationError as error:
            raise SettingsError(self._explain(error)) from None
        except OSError as error:  # pydantic lets it through when it checks that a file exists
            raise SettingsError(f"cannot read {error.filename}: {error.strerror}") from None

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


def _read_values(
    flags: Mapping[str, Any], only_in_file: Collection[str], edited: ConfigFile | None
) -> tuple[dict[str, Value], ConfigFile | None]:
    values = {}
    for name, given in flags.items():
        if given not in (None, ()):
            values[name] = Value(given, flag(name))
        elif text := os.environ.get(variable(name), "").strip():  # a blank one is unset
            values[name] = Value(_items(name, text) if given == () else text, variable(name))
    config = values.get("config")
    if not (config and config.raw):
        return values, None

    file = edited or parse_config(Path(config.raw), read_bytes(Path(config.raw)))
    check_names(file, {*flags, *only_in_file} - {"config", "engine"})
    for name in flags:
        if name not in values and (raw := file.values.get(name)) is not None:
            raw = [raw] if flags[name] == () and isinstance(raw, str) else raw
            values[name] = Value(raw, f"{name} in the config file", file)
    return values, file


def _items(name: str, text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):  # an IPv6 address starts with a bracket too
        if text.startswith("["):
            return list(json.loads(text))
    if name.endswith("_key"):  # Cut at a comma, one key would become two weaker ones.
        return text.split()
    return [item for item in _BETWEEN_ITEMS.split(text) if item]


def _warn_of_misspellings(known: list[str]) -> None:
    """Warns only of near misses, since other commands and Kubernetes set `LIMPET_*` names too."""
    for name in os.environ:
        is_unknown = name.startswith(PREFIX) and name not in known
        if is_unknown and (close := difflib.get_close_matches(name, known, n=1, cutoff=0.9)):
            log.warning("Ignoring %s. Did you mean %s?", name, close[0])
