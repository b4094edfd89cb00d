"""What a run can vary."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, model_validator

from .shapes import SHAPES, STANDARD
from .workloads import WORKLOADS

Contender = Literal[
    "sticky", "round-robin", "least-loaded", "send-whole", "lmetric", "llm-d", "vllm-router", "smg"
]
_ONLY_FOR_SHAPES = ("shape", "cache_images", "text_first")


def _check_shape(name: str) -> str:
    if not set(name.split("+")) <= SHAPES.keys():
        raise ValueError(f"{name!r} is not one of {', '.join(SHAPES)}")
    return name


def _check_workloads(names: list[str]) -> list[str]:
    for name in names:
        if name not in (*WORKLOADS, "all"):
            raise ValueError(f"{name!r} is not one of {', '.join(WORKLOADS)}, all")
    return list(WORKLOADS if "all" in names else dict.fromkeys(names))


class PlacementSettings(BaseModel):
    """The flags of `limpet bench placement`."""

    shape: list[Annotated[str, AfterValidator(_check_shape)]] = Field(
        default_factory=lambda: [shape.__name__ for shape in STANDARD],
        description="A traffic shape, or a mix such as docqa+agent. Repeatable.",
    )
    workload: Annotated[list[str], AfterValidator(_check_workloads)] = Field(
        default=[], description=f"For GPU engines: {', '.join(WORKLOADS)} or all. Repeatable."
    )
    trace: list[Path] = Field(
        default=[], description="For GPU engines: a file of requests' sizes. Repeatable."
    )
    overload: bool = Field(
        default=False, description="In place of those: more agents than fit, and a flood."
    )
    trace_speed: float = Field(
        default=1, ge=0.01, le=1e6, description="Play a timed trace this many times as fast."
    )
    contender: list[Contender] = Field(
        default=["sticky", "round-robin", "least-loaded"],
        description="A policy; on GPU engines also send-whole, lmetric or llm-d; with --live "
        "also vllm-router or smg. Repeatable.",
    )
    routers: list[Annotated[int, Field(ge=1)]] = Field(
        default=[1, 4], description="How many routers share the traffic. Repeatable."
    )
    engines: int = Field(default=8, ge=1, description="How many stand-in engines.")
    engine_speed: float = Field(
        default=1, ge=0.01, le=1000, description="How fast engines are. Timed load keeps pace."
    )
    cache_images: int = Field(default=48, ge=1, description="Images that one engine holds.")
    clients: int = Field(
        default=48, ge=1, description="Concurrent clients. A workload has its own."
    )
    requests: int = Field(
        default=6000, ge=1, description="Requests in each run. A workload has its own."
    )
    text_first: bool = Field(default=False, description="Put each text before its images.")
    seed: int = Field(default=0, description="Seeds the traffic.")
    live: bool = Field(default=False, description="Use real router processes and sockets.")
    workers: int = Field(default=1, ge=1, description="With --live, each router's --workers.")
    speed: float = Field(
        default=4,
        gt=0,
        description="With --live, how fast the clock runs. A workload finds its own.",
    )
    json_file: Path | None = Field(default=None, description="Write the results here too.")

    @model_validator(mode="before")
    @classmethod
    def _choose_engine_model(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not (given.get("workload") or given.get("trace")):
            return given
        for name in _ONLY_FOR_SHAPES:
            if given.get(name):
                raise ValueError(f"--{name.replace('_', '-')} cannot go with --workload or --trace")
        return {"shape": [], "contender": ["sticky", "least-loaded", "lmetric", "llm-d"], **given}

    def if_given(self, name: Literal["clients", "requests", "speed"]) -> Any:
        """None where the user left a flag out, since those defaults are for the shapes."""
        return getattr(self, name) if name in self.model_fields_set else None
