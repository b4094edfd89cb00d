"""A named client as people write it: its name, where its key is, and its limits."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from ..placement.priority import Priority
from .address import Key

_Text = Annotated[str, Field(min_length=1)]


class ClientSettings(BaseModel):
    """One entry of `clients`. Making one reads no file and no variable."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    name: str
    api_key: Key | None = None
    api_key_file: Annotated[_Text | None, BeforeValidator(lambda path: path and str(path))] = None
    api_key_env: _Text | None = None
    priority: Annotated[Priority, BeforeValidator(lambda text: str(text).lower())] = Priority.NORMAL
    weight: float = Field(default=1, ge=1e-6, le=1e6)
    models: frozenset[Annotated[_Text, Field(max_length=512)]] | None = None
    max_concurrent: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1, le=10**15)
    cache_group: str | None = None

    @field_validator("name", "cache_group")
    @classmethod
    def _fits_in_a_label(cls, name: str | None) -> str | None:
        if name is None:
            return None
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
            raise ValueError("expected up to 64 of A-Z a-z 0-9 _ . -, a letter or digit first")
        if name.lower() == "anonymous":
            raise ValueError("anonymous stands for everyone without a named key")
        return name

    @field_validator("models", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        if given is not None and not given:
            raise ValueError("none is listed; to allow all, leave it out")
        if isinstance(given, str) and "," in given:
            raise ValueError("write several as a list, such as [a, b]")
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_one_key(self) -> Self:
        if [self.api_key, self.api_key_file, self.api_key_env].count(None) != 2:
            raise ValueError("give exactly one of api_key, api_key_file and api_key_env")
        return self
