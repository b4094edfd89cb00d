"""What a run can vary."""

from math import ceil
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from limpet.router.config.address import EngineAddress

Case = Literal[
    "flood", "queue", "header", "config", "equal-small", "equal-full", "throughput", "apart"
]

_FOR_REAL_ENGINES = {"case": ["flood", "header"], "clients": 16, "question_interval": 15}


class SharingSettings(BaseModel):
    """The flags of `limpet bench sharing`."""

    model_config = ConfigDict(allow_inf_nan=False)

    case: list[Case] = Field(
        default=[case for case in get_args(Case) if case != "apart"],
        description="Questions beside a batch: flood, queue, header or config. Two equal clients: "
        "equal-small or equal-full. What the queue costs on awkward loads: throughput. "
        "Whether clients can detect each other's prompts: apart. "
        "Repeatable. On real engines, flood and header.",
    )
    routers: list[Annotated[int, Field(ge=1)]] = Field(
        default=[1], description="How many routers share the traffic. Repeatable."
    )
    workers: int = Field(
        default=1, ge=1, description="Each router's --workers, in every case but throughput."
    )
    clients: int = Field(
        default=2000,
        ge=1,
        description="The batch's sockets; 16 on real engines. "
        "Two equal clients open a half and a twentieth as many.",
    )
    seconds: float = Field(default=240, gt=0, description="How long a run lasts.")
    question_interval: float = Field(
        default=2, ge=0.01, description="Seconds between questions; 15 on real engines."
    )
    speed: float = Field(default=8, ge=1, description="How fast the stand-ins' clock runs.")
    engine: list[EngineAddress] = Field(
        default=[], description="A real engine's URL, in place of the stand-ins. Repeat for each."
    )
    up: str | None = Field(
        default=None, description="Flags for a `limpet up` that starts real engines."
    )
    seed: int = Field(default=0, description="Seeds the stand-ins' traffic.")
    json_file: Path | None = Field(default=None, description="Write the results here too.")

    @model_validator(mode="before")
    @classmethod
    def _choose_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not given.get("engine") and given.get("up") is None:
            if "apart" in given.get("case", ()):
                raise ValueError("apart needs real engines: give --engine or --up")
            return given
        if given.get("engine") and given.get("up") is not None:
            raise ValueError("give --engine or --up, not both")
        if any(str(case).startswith(("equal", "throughput")) for case in given.get("case", ())):
            raise ValueError("equal-small, equal-full and throughput run only on stand-ins")
        return _FOR_REAL_ENGINES | given

    @property
    def has_real_engines(self) -> bool:
        return bool(self.engine) or self.up is not None

    @property
    def question_times(self) -> list[float]:
        """The first is at the job's start."""
        count = ceil(self.seconds / self.question_interval)
        return [number * self.question_interval for number in range(count)]
