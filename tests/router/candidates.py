"""All that placement knows of an engine."""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class EngineView:
    number: int
    name: str
    in_flight: int = 0
    weight: float = 1
    healthy: bool = True
    is_withdrawn: bool = False
