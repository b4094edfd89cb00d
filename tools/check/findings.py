"""What a check concludes, and the exit status that follows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

FAULT_STATUS, UNCHECKED_STATUS = 1, 3  # 2 is a wrong command line
_NAMES_SHOWN = 3


class Level(StrEnum):
    """How much a finding matters, gravest first."""

    FAULT = "fault"
    UNCHECKED = "unchecked"  # an engine could not be checked
    WARNING = "warning"  # it may be intended
    UNCLEAR = "unclear"  # the evidence does not decide


@dataclass(frozen=True)
class Finding:
    """One conclusion. `code` is for programs, and the texts are for people."""

    level: Level
    code: str
    message: str
    remedy: str = ""
    engines: tuple[str, ...] = ()


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """Says each thing once for all the engines that it is true of, gravest first."""
    engines: dict[Finding, list[str]] = {}
    for finding in findings:
        engines.setdefault(replace(finding, engines=()), []).extend(finding.engines)
    merged = (replace(each, engines=tuple(dict.fromkeys(names))) for each, names in engines.items())
    return sorted(merged, key=lambda finding: list(Level).index(finding.level))


def exit_status(findings: Iterable[Finding]) -> int:
    levels = {finding.level for finding in findings}
    if Level.FAULT in levels:
        return FAULT_STATUS
    return UNCHECKED_STATUS if Level.UNCHECKED in levels else 0


def some_of(names: Sequence[str]) -> str:
    others = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {others} more" if others > 0 else "")
