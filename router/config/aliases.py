"""Further names for models, which can move to another model without any client changing."""

from typing import Annotated

from pydantic import AfterValidator, Field

_Name = Annotated[str, Field(min_length=1, max_length=512)]


def _check_no_chain(aliases: dict[str, str]) -> dict[str, str]:
    for alias, model in aliases.items():
        if model in aliases:
            raise ValueError(f"{alias} must stand for a model's own name, and not for an alias")
    return aliases


Aliases = Annotated[dict[_Name, _Name], AfterValidator(_check_no_chain)]
