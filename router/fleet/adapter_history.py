"""Tells which load of each of a model's adapters is the newest. It has no I/O.

vLLM files cached prompts under an adapter's name and path, so new weights in the old folder would
be answered from the old weights' cache. So each load's path gets a mark: a run of `/` and `/.`,
which leads to the same folder but is another path to the cache. Its steps are the bits of a stamp,
which is the time and then some random bits. Engines list their adapters' paths, so any router can
tell which of two loads came later.

A path without a mark was given by the operator, as with `--lora-modules`, unless this router loaded
it from a hub.
"""

import re
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from secrets import randbits
from typing import Any

Paths = Mapping[str, str]  # Each adapter's path, by its name.

_STEPS = 64
_RANDOM_BITS = 20
# Earlier releases gave marks of half the length, with no time in them. Engines may still hold one.
_MARK = re.compile(rf"(?:/\.?){{{_STEPS}}}$|(?:/\.?){{{_STEPS // 2}}}$")
_UNLOADS_KEPT = 4096


@dataclass
class _Change:
    """The latest load or unload of one adapter."""

    stamp: int = -1
    path: str | None = None  # It is None after an unload.
    options: dict[str, Any] = field(default_factory=dict)  # No list of models shows these.
    # The paths without a mark that loads and unloads have put out of date.
    replaced: set[str] = field(default_factory=set)
    # The operator has since given an engine another path, so this change is spread no further.
    is_overruled: bool = False


class AdapterHistory:
    """Joins the changes that this router made to those that servers' lists show."""

    def __init__(self) -> None:
        self.revision = 0  # It grows whenever a server may have fallen behind.
        self._changes: dict[str, _Change] = {}

    def new_stamp(self, name: str) -> int:
        """Returns a stamp later than the adapter's last, even if that one's clock was ahead."""
        last = self._changes.get(name, _Change()).stamp
        milliseconds = max(stamp_at(time.time()), last + (1 << _RANDOM_BITS)) >> _RANDOM_BITS
        return milliseconds << _RANDOM_BITS | randbits(_RANDOM_BITS)

    def was_replaced(self, name: str, path: str) -> bool:
        return name in self._changes and path in self._changes[name].replaced

    def on_change(
        self,
        name: str,
        stamp: int,
        path: str | None,
        earlier: Iterable[str] = (),
        options: dict[str, Any] | None = None,
    ) -> None:
        """Records a load, or an unload if `path` is None. `earlier` are the paths that it ends."""
        before = self._changes.pop(name, _Change())
        ended = {each for each in (*earlier, before.path) if each and stamp_of(each) is None}
        replaced = (before.replaced | ended) - {path}
        self._changes[name] = _Change(stamp, path, options or {}, replaced)
        self.revision += 1
        if len(self._changes) > _UNLOADS_KEPT:
            unloads = [key for key, change in self._changes.items() if change.path is None]
            for key in unloads[:-_UNLOADS_KEPT]:
                del self._changes[key]

    def on_listed(self, name: str, path: str, before: Paths | None, since: int | None) -> None:
        """Records that a server lists that path.

        `before` is that server's last list, unless it has restarted since. `since` is the stamp of
        its start, if the router has never read it before.
        """
        change = self._changes.get(name)
        earlier = before.get(name) if before else None
        if (stamp := stamp_of(path)) is not None:
            if not change or stamp > change.stamp:
                self.on_change(name, stamp, path, [earlier] if earlier else ())
            elif earlier and stamp_of(earlier) is None and earlier != change.path:
                change.replaced.add(earlier)
        elif not change or path in (change.path, earlier):
            return
        elif since is not None and since < change.stamp:
            change.replaced.add(path)  # It was running at the time, and so missed the change.
        elif before is not None or path not in change.replaced:
            change.replaced.discard(path)
            change.is_overruled = True

    def on_gone(self, name: str, path: str) -> None:
        """Records that the last server to list the adapter has dropped it without restarting."""
        change = self._changes.get(name, _Change())
        if change.path or name not in self._changes or change.is_overruled:
            self.on_change(name, change.stamp, None, [path])

    def outdated(self, own: Paths) -> list[str]:
        """Returns those of a server's adapters that have since been replaced or unloaded."""
        return [name for name, path in own.items() if self._is_outdated(name, path)]

    def missing(self, own: Collection[str]) -> list[str]:
        return [name for name in self._changes if name not in own and self.load_of(name)]

    def load_of(self, name: str) -> dict[str, Any] | None:
        """Returns the body that repeats its newest load, if there is one to spread."""
        change = self._changes.get(name)
        if not change or not change.path or change.is_overruled:
            return None
        return change.options | {"lora_name": name, "lora_path": change.path}

    def _is_outdated(self, name: str, path: str) -> bool:
        change = self._changes.get(name)
        if not change or path == change.path:
            return False
        if (stamp := stamp_of(path)) is None:
            return path in change.replaced
        return stamp < change.stamp or (stamp == change.stamp and change.path is None)


def stamp_at(seconds: float) -> int:
    """Returns the lowest stamp of that moment, which is given in seconds since 1970."""
    return int(seconds * 1000) << _RANDOM_BITS


def marked(path: str, stamp: int) -> str:
    return unmarked(path) + "".join("/." if bit == "1" else "/" for bit in f"{stamp:0{_STEPS}b}")


def unmarked(path: str) -> str:
    return _MARK.sub("", path)


def stamp_of(path: str) -> int | None:
    """Returns None if the path has no mark, and 0 if its mark has no time."""
    if not (mark := _MARK.search(path)):
        return None
    bits = mark[0].replace("/.", "1").replace("/", "0")
    return int(bits, 2) if len(bits) == _STEPS else 0
