"""How urgent a request is."""

from enum import StrEnum


class Priority(StrEnum):
    """The values of `x-limpet-priority`, the most urgent first."""

    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"


RANKS = {priority: rank for rank, priority in enumerate(Priority)}  # the least goes first
