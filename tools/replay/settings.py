"""What a replay can vary."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, FilePath, model_validator

ENGINES = 8
MOST_ENGINES = 1024
CLIENTS_PER_ENGINE = 4


class ReplaySettings(BaseModel):
    """The flags of `limpet replay`."""

    model_config = ConfigDict(allow_inf_nan=False)

    engines: int | None = Field(
        default=None,
        ge=1,
        le=MOST_ENGINES,
        description=f"Engines for each model. By default those in the log, or else {ENGINES}.",
    )
    calibrate_on: FilePath | None = Field(
        default=None,
        description="Take the engines' speed from this access log, or from the file of "
        "`limpet check --times-file`. By default, from the times in the input.",
    )
    p90_wait: float | None = Field(
        default=None,
        gt=0,
        description="Find how many engines give 90% of requests a first token in these seconds.",
    )
    rate: float | None = Field(
        default=None,
        ge=0.01,
        le=1e6,
        description="Send this many requests a second. A log is sped up or slowed down to it.",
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
    plot_file: Path | None = Field(
        default=None,
        description="Draw the image hits in this PNG, SVG or PDF, or with --p90-wait the waits.",
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.cache_images and (self.calibrate_on or self.p90_wait or self.rate):
            raise ValueError("--cache-images takes no --calibrate-on, --p90-wait or --rate")
        if self.rate and self.clients:
            raise ValueError("give --rate or --clients, and not both")
        return self
