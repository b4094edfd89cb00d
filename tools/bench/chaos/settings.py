"""What a run can vary."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field


class ChaosSettings(BaseModel):
    """The flags of `limpet bench chaos`."""

    model_config = ConfigDict(allow_inf_nan=False)

    requests: int = Field(
        default=50_000, ge=1, description="Send this many, or more until each fault has struck."
    )
    clients: int = Field(default=128, ge=2, le=2000, description="Requests open at once.")
    workers: int = Field(
        default=2, ge=1, description="Each router's --workers. With several, they are killed too."
    )
    max_seconds: float = Field(default=1800, gt=0, description="Stop sending after this long.")
    sick_engines: bool = Field(
        default=False, description="In place of the mix, measure each sickness of an engine alone."
    )
    seed: int = Field(default=0, description="Seeds the requests and the order of the faults.")
    json_file: Path | None = Field(default=None, description="Write the results here too.")
