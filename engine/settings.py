"""What an operator can set. Importing this does not import torch."""

import json
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


class EngineSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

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
    served_model_name: list[str] = Field(
        default=[], description="The model's name in the API. Repeat to add aliases."
    )
    max_model_len: int | None = Field(
        default=None, ge=2, description="The most tokens in a prompt and its answer together."
    )
    max_num_seqs: int = Field(default=64, ge=1, description="The most answers in one batch.")
    kv_cache_gb: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="GiB for the keys and values of running requests. Past it, requests wait.",
    )
    prefix_cache_gb: float = Field(
        default=2.0,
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
    limit_mm_per_prompt: dict[Literal["image", "video"], int] = Field(
        default={}, description="The most items in a request, as image=1,video=1 or as JSON."
    )
    allow_media_host: list[str] = Field(
        default=[], description="A host that media may be fetched from although it is private."
    )
    api_key: list[SecretStr] = Field(
        default=[], description="A key that clients must send. Repeat to accept several."
    )
    host: str = Field(default="127.0.0.1", min_length=1, description="Address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="Port to listen on.")

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
            return device
        raise ValueError("must be auto, cpu, cuda or cuda:N")

    @field_validator("mm_processor_kwargs", mode="before")
    @classmethod
    def _parse_json(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value or "{}")
        except json.JSONDecodeError as error:
            raise ValueError(f"must be a JSON object ({error})") from None
