"""What an operator can set. Importing this does not import torch."""

import json
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, SecretStr, field_validator

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

# As in vLLM, 32k is 32,000 and 32K is 32,768.
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}

_Name = Annotated[str, Field(min_length=1)]


class EngineSettings(BaseModel):
    """One engine's settings, checked and frozen. Each field is also a flag and a variable."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    model: str = Field(
        default=DEFAULT_MODEL, min_length=1, description="Hugging Face model name, or a folder."
    )
    device: str = Field(
        default="auto",
        description="cpu, cuda or cuda:N. auto takes CUDA when there is one, else the CPU.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="float32, bfloat16 or float16. auto is bfloat16 on CUDA, float32 on a CPU.",
    )
    served_model_name: list[_Name] = Field(
        default=[], description="The model's name in the API. Further names are aliases."
    )
    max_model_len: int | None = Field(
        default=None, ge=2, description="The most tokens in a prompt and its answer, such as 32K."
    )
    max_num_seqs: int = Field(default=64, ge=1, description="The most answers in one batch.")
    kv_cache_gb: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="GiB for the keys and values of running requests. Past it, requests wait.",
    )
    prefix_cache_gb: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="GiB for the keys and values of earlier prompts. 0 turns the cache off.",
    )
    mm_cache_gb: float = Field(
        default=2.0,
        ge=0,
        allow_inf_nan=False,
        description="GiB of device memory for vision-encoder outputs. 0 turns the cache off.",
    )
    mm_processor_kwargs: dict[str, Any] = Field(
        default={},
        description='JSON options for the image processor, such as {"do_image_splitting": true}.',
    )
    limit_mm_per_prompt: dict[Literal["image", "video"], NonNegativeInt] = Field(
        default={}, description="The most items in a request, as image=1,video=1 or as JSON."
    )
    allow_media_host: list[_Name] = Field(
        default=[], description="A host that media may be fetched from although it is private."
    )
    allowed_local_media_path: _Name | None = Field(
        default=None, description="A folder whose files any client may name by a file:// URL."
    )
    api_key: list[SecretStr] = Field(
        default=[], description="A key that clients must send. Repeat to accept several."
    )
    allowed_origins: list[str] = Field(
        default=[], description="A web origin that may call the engine, or *. Repeat for each."
    )
    host: str = Field(default="127.0.0.1", min_length=1, description="Address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="Port to listen on.")

    @property
    def served_names(self) -> list[str]:
        """The names that clients may ask for. Replies carry the first."""
        return list(dict.fromkeys(self.served_model_name)) or [self.model]

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
            return device
        raise ValueError("must be auto, cpu, cuda or cuda:N")

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _parse_length(cls, value: object) -> object:
        text = str(value).strip()
        if value is None or text.lower() in ("auto", "-1"):
            return None
        if text.isdecimal():
            return text
        if re.fullmatch(r"[0-9]+[KM]|[0-9]+(\.[0-9]+)?[km]", text):
            return int(Decimal(text[:-1]) * _MULTIPLIERS[text[-1]])
        raise ValueError("must be a number of tokens, such as 8192, 32K or 25.6k, or auto")

    @field_validator("mm_processor_kwargs", mode="before")
    @classmethod
    def _parse_options(cls, value: object) -> object:
        return _json_object(value) if isinstance(value, str) else value

    @field_validator("limit_mm_per_prompt", mode="before")
    @classmethod
    def _parse_limits(cls, value: object) -> object:
        if isinstance(value, str):
            value = _json_object(value) if value.lstrip().startswith("{") else _pairs(value)
        if not isinstance(value, dict):
            return value
        # vLLM's long form adds hints for its memory profiling, which limit nothing.
        counts = {
            kind: limit.get("count") if isinstance(limit, dict) else limit
            for kind, limit in value.items()
        }
        if counts.get("audio") in (0, "0"):
            del counts["audio"]
        return {kind: count for kind, count in counts.items() if count is not None}

    @field_validator("api_key")
    @classmethod
    def _check_keys(cls, keys: list[SecretStr]) -> list[SecretStr]:
        if all(re.fullmatch(r"[!-~]+", key.get_secret_value()) for key in keys):
            return keys
        raise ValueError("a key must be printable ASCII with no spaces, and not empty")

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, texts: list[str]) -> list[str]:
        origins = [text.lower().removesuffix("/") for text in texts]
        if all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin) for origin in origins):
            return origins
        raise ValueError("expected an origin such as https://app.example.com, or *")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"must be a JSON object ({error})") from None
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object")
    return value


def _pairs(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError('must look like image=1,video=1 or {"image": 1}')
    return {kind.strip().lower(): count.strip() for kind, _, count in pairs}
