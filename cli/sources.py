"""Where a command's settings come from: flags, then `LIMPET_*` variables, then the config file.

pydantic-settings reads the sources and picks each setting's value. Values are validated later,
since one command's options may belong to several models, or be for vLLM to judge.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import create_model
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource

from limpet.router.config.file import ConfigFile, check_names, parse_config, read_bytes

PREFIX = "LIMPET_"

_REPEATABLE = "repeatable"  # marks the field of a flag that may be given several times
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


def read_values(
    flags: Mapping[str, Any], only_in_file: Collection[str]
) -> tuple[dict[str, Value], ConfigFile | None]:
    """Takes click's values: None for a flag that was left out, or () if it is repeatable."""

    class Sources(BaseSettings):
        """Lists the sources, strongest first."""

        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            *_: Any,
            **__: Any,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            variables = _VariableSource(settings_cls, case_sensitive=True)
            return init_settings, variables, in_file

    fields: dict[str, Any] = {
        name: (Annotated[Any, _REPEATABLE] if value == () else Any, None)
        for name, value in flags.items()
    }
    options = create_model("Options", __base__=Sources, **fields)
    in_file = _FileSource(options, only_in_file)
    on_the_line: dict[str, Any] = {
        name: Value(value, flag(name)) for name, value in flags.items() if value not in (None, ())
    }
    return {name: value for name, value in options(**on_the_line) if value}, in_file.file


class _VariableSource(EnvSettingsSource):
    """Reads upper-case variables. A blank one is unset, and a list needs no JSON."""

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        return self.env_vars.get(variable(field_name)), field_name, False

    def prepare_field_value(
        self, field_name: str, field: FieldInfo, value: Any, value_is_complex: bool
    ) -> Value | None:
        if not (text := (value or "").strip()):
            return None
        raw = _items(field_name, text) if _REPEATABLE in field.metadata else text
        return Value(raw, variable(field_name))


class _FileSource(PydanticBaseSettingsSource):
    """Reads the file that a flag or a variable names. Raises SettingsError if it is unfit.

    The library's own YAML source keeps no line numbers, and would read the key `0123` as 83.
    """

    def __init__(self, settings_cls: type[BaseSettings], only_in_file: Collection[str]) -> None:
        super().__init__(settings_cls)
        self._known = {*settings_cls.model_fields, *only_in_file} - {"config", "engine"}
        self.file: ConfigFile | None = None

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        raw = self.file.values.get(field_name) if self.file else None
        is_one_item = _REPEATABLE in field.metadata and isinstance(raw, str)
        return [raw] if is_one_item else raw, field_name, False

    def __call__(self) -> dict[str, Value]:
        if not ((config := self.current_state.get("config")) and config.raw):
            return {}
        self.file = parse_config(Path(config.raw), read_bytes(Path(config.raw)))
        check_names(self.file, self._known)
        fields = self.settings_cls.model_fields
        return {
            name: Value(raw, f"{name} in the config file", self.file)
            for name in fields
            if (raw := self.get_field_value(fields[name], name)[0]) is not None
        }


def _items(name: str, text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):  # an IPv6 address starts with a bracket too
        if text.startswith("["):
            return list(json.loads(text))
    if name.endswith("_key"):  # Cut at a comma, one key would become two weaker ones.
        return text.split()
    return [item for item in _BETWEEN_ITEMS.split(text) if item]
