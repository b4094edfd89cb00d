"""Turns each field of a settings model into a flag and a `LIMPET_*` variable."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from limpet.router.config.settings import HIDDEN
from limpet.tools.sources import flag, variable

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
