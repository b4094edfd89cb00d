"""Reads what Linux's /proc says of the engines' processes."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..contenders import BenchError

# These are positions in /proc/PID/stat, counted from the field after the process's name.
_PARENT = 1
_CPU_TICKS = slice(11, 13)


def children_of(parent: int) -> list[int]:
    children = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process has ended.
            if int(_status_of(int(folder.name))[_PARENT]) == parent:
                children.append(int(folder.name))
    return children


def children_with(word: str, parent: int) -> list[int]:
    """Returns the children that have this word in their command line."""
    found = []
    for child in children_of(parent):
        with suppress(OSError):  # The process has ended.
            if any(word in argument for argument in command_of(child)):
                found.append(child)
    return found


def command_of(process: int) -> list[str]:
    return _strings(process, "cmdline")


def environment_of(process: int) -> dict[str, str]:
    return dict(each.partition("=")[::2] for each in _strings(process, "environ"))


def cpu_seconds_of(processes: Iterable[int]) -> float:
    """Adds up user and system time over all their threads, without that of their children."""
    try:
        ticks = sum(int(each) for process in processes for each in _status_of(process)[_CPU_TICKS])
    except OSError:
        raise BenchError("an engine's process ended during the benchmark") from None
    return ticks / os.sysconf("SC_CLK_TCK")


def _status_of(process: int) -> list[bytes]:
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()


def _strings(process: int, file: str) -> list[str]:
    return os.fsdecode(Path(f"/proc/{process}/{file}").read_bytes()).split("\0")[:-1]
