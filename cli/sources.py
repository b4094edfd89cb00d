"""Where a command's settings come from: flags, then `LIMPET_*` variables, then the config file.

Values are validated later, since one command's options may belong to several models, or be for
vLLM to judge.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from limpet.router.config.file import ConfigFile, check_names, parse_config, read_bytes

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


def read_values(
    flags: Mapping[str, Any], only_in_file: Collection[str], edited: ConfigFile | None
) -> tuple[dict[str, Value], ConfigFile | None]:
    """Takes click's values: None for a flag that was left out, or () if it is repeatable."""
    values = {}
    for name, given in flags.items():
        if given not in (None, ()):
            values[name] = Value(given, flag(name))
        elif text := os.environ.get(variable(name), "").strip():  # a blank one is unset
            values[name] = Value(_items(name, text) if given == () else text, variable(name))
    if not ((config := values.get("config")) and config.raw):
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
