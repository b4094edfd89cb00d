"""How often each request reached an engine, in memory that the engines and the clients share."""

import mmap
from pathlib import Path

_SLOTS = 2**20  # far more than are ever open at once, so a slot can serve again


class Arrivals:
    """A count for each recent request's number. It outlives an engine that is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("a+b") as file:
            file.truncate(_SLOTS)
            self._counts = mmap.mmap(file.fileno(), _SLOTS)

    def expect(self, number: int) -> None:
        self._counts[number % _SLOTS] = 0

    def add(self, number: int) -> None:
        self._counts[number % _SLOTS] = min(255, self.of(number) + 1)

    def of(self, number: int) -> int:
        return self._counts[number % _SLOTS]
