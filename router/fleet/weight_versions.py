"""Tells which of a model's weight versions are the newest. It has no I/O.

A version is the text that vLLM gives at `/weight_info`. It is `default` after a start, a stamp if a
router passed an update on, and any other text if the trainer named it. A stamp holds the time, so
any router can order stamps. Names are ordered only by seeing an engine go from one to the next.
"""

import re
import time
from collections.abc import Iterable
from secrets import token_hex

DEFAULT = "default"

_STAMP = re.compile(r"limpet-(\d{13})-[0-9a-f]{6}")
_OLDER_VERSIONS_KEPT = 4096


class Versions:
    """Owns `newest`, which is empty before any update, and has several if they cannot be ordered.

    A version stays the newest until another replaces it, even if no engine holds it any more.
    """

    def __init__(self) -> None:
        self.newest: set[str] = set()
        self._older: dict[str, None] = {}  # An ordered set, so that the oldest can be dropped.
        self._latest_stamp = ""
        self._has_passed_update = False

    def is_behind(self, version: str | None) -> bool:
        return bool(self.newest) and version not in self.newest

    def new_stamp(self) -> str:
        """Returns a stamp later than any seen, even if another router's clock is ahead."""
        latest = _STAMP.fullmatch(self._latest_stamp)
        milliseconds = max(time.time_ns() // 10**6, int(latest[1]) + 1 if latest else 0)
        return f"limpet-{milliseconds:013d}-{token_hex(3)}"

    def on_update(self, version: str) -> None:
        """Records that this router passed the version on, so it replaces all others."""
        self._retire(set(self.newest))
        self._has_passed_update = version != DEFAULT
        if version != DEFAULT:
            self._add(version)

    def on_statement(self, version: str, before: str | None, held: Iterable[str | None]) -> None:
        """Records that an engine has gone from `before`, if that is known, to `version`.

        `held` are the versions that the model's engines held until now.
        """
        if version == DEFAULT:
            return
        if _STAMP.fullmatch(version) and version != self._latest_stamp:
            if version < self._latest_stamp:
                return
            self._retire({self._latest_stamp})
        elif before is None and self._has_passed_update and version not in self.newest:
            return  # It did not take this router's update, so what it holds came before that.
        elif version in self._older:
            # A trainer may use a name again, when it rolls back or begins a new run.
            begins_again = before == DEFAULT and self.newest.isdisjoint(held)
            if not (begins_again or before in self.newest):
                return
            self._retire(set(self.newest))
        self._retire({before} if before else set())
        self._add(version)

    def _add(self, version: str) -> None:
        self.newest.add(version)
        self._older.pop(version, None)
        if _STAMP.fullmatch(version):
            self._latest_stamp = max(self._latest_stamp, version)

    def _retire(self, versions: set[str]) -> None:
        self._older |= dict.fromkeys(versions & self.newest)
        self.newest -= versions
        while len(self._older) > _OLDER_VERSIONS_KEPT:
            del self._older[next(iter(self._older))]
