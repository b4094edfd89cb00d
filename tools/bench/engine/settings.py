"""What a run can vary. Importing this needs no extra."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field


class EngineBenchSettings(BaseModel):
    """The flags of `limpet bench engine`."""

    model: str = Field(
        default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        min_length=1,
        description="Hugging Face model name, or a folder.",
    )
    device: str = Field(
        default="cpu", pattern=r"^(cpu|cuda(:[0-9]+)?)$", description="cpu, cuda or cuda:N."
    )
    dtype: Literal["float32", "bfloat16", "float16"] = Field(
        default="float32", description="float32, bfloat16 or float16."
    )
    tiling: bool = Field(
        default=False, description="Split pages into tiles, where the model does. Slow on a CPU."
    )
    context: int = Field(default=4000, ge=1, description="Tokens in the long prompt.")
    cores: int = Field(default=1, ge=1, description="How many cores, and threads, a server gets.")
    rounds: int = Field(default=3, ge=1, description="Each figure is the median of this many.")
    peer: Literal["transformers", "none"] = Field(
        default="transformers", description="transformers, or none to measure Limpet alone."
    )
    json_file: Path | None = Field(default=None, description="Write the results here too.")
