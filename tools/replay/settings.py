"""What a replay can vary."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

ENGINES = 8
CLIENTS_PER_ENGINE = 4


class ReplaySettings(BaseModel):
    """The flags of `limpet replay`."""

    engines: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description=f"Engines for each model. By default those in the log, or else {ENGINES}.",
    )
    cache_images: list[Annotated[int, Field(ge=1)]] = Field(
        default=[],
        description="Count hits in a cache of this many images, in place of the GPU model. "
        "Repeatable.",
    )
    clients: int | None = Field(
        default=None,
        ge=1,
        le=100_000,
        description=f"Concurrent clients, if the input has no times. By default "
        f"{CLIENTS_PER_ENGINE} an engine.",
    )
    only_model: str | None = Field(default=None, description="Replay only this model's requests.")
    json_file: Path | None = Field(default=None, description="Write the results here too.")
    plot_file: Path | None = Field(default=None, description="Draw them in this PNG, SVG or PDF.")
