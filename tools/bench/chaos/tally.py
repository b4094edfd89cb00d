"""What a run has seen so far."""

import time
from collections import Counter
from dataclasses import dataclass, field

_ENOUGH_VIOLATIONS = 20


@dataclass
class Tally:
    """Each request has one outcome. A request that breaks a promise also has a violation."""

    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    violations: list[str] = field(default_factory=list)
    moved: int = 0  # requests that reached engines more than once
    resent: int = 0  # times that a connection closed before a request on it was taken up
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def has_seen_enough(self) -> bool:
        return len(self.violations) >= _ENOUGH_VIOLATIONS

    def violate(self, what: str) -> None:
        self.violations.append(f"At {self.seconds:.1f} s, {what}")
