"""Allocates the KV cache's slots. A slot holds one token's keys and values, in every layer."""

import numpy as np

from ..model.layout import Indices


class Slots:
    """Counts references, so that sequences and the prefix cache share a slot without a copy."""

    def __init__(self, capacity: int) -> None:
        self._references = np.zeros(capacity, dtype=np.int32)
        # One buffer in two forms: bytes can be searched for a run, and an array set by index.
        self._bitmap = bytearray(b"\1" * capacity)
        self._is_free = np.frombuffer(self._bitmap, dtype=np.bool_)

    @property
    def in_use(self) -> int:
        return len(self._is_free) - int(np.count_nonzero(self._is_free))

    def take(self, count: int) -> Indices:
        """The lowest run that is long enough, so that attention can read it in place.

        Failing that, the lowest free slots. On a CPU, those never used take no memory yet.
        """
        start = self._bitmap.find(b"\1" * count)
        slots = (
            np.arange(start, start + count) if start >= 0 else self._is_free.nonzero()[0][:count]
        )
        self.share(slots)
        return slots

    def share(self, slots: Indices | list[int]) -> None:
        slots = np.asarray(slots, dtype=np.int64)
        self._references[slots] += 1
        self._is_free[slots] = False

    def release(self, slots: Indices | list[int]) -> None:
        slots = np.asarray(slots, dtype=np.int64)
        self._references[slots] -= 1
        self._is_free[slots] = self._references[slots] == 0
