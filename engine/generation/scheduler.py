"""Decides what the model does next. It has no I/O, no clock and no thread of its own."""

from collections import deque
from dataclasses import dataclass

from .jobs import Encoding, Job, Sequence

# Each running sequence holds its keys and values on the device.
MAX_RUNNING = 8
# An image takes as long as dozens of tokens. Taking turns one for one would stall every stream
# behind a queue of images, and letting streams finish first would starve the images.
STEPS_BETWEEN_ENCODINGS = 16


@dataclass(frozen=True)
class Step:
    """One turn of the model's loop, to be carried out in the order of the fields."""

    prefill: Sequence | None
    decode: tuple[Sequence, ...]
    encode: Encoding | None


class Scheduler:
    def __init__(self) -> None:
        self._encodings: deque[Encoding] = deque()
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._steps_since_encoding = 0

    def add(self, job: Job) -> None:
        if isinstance(job, Encoding):
            self._encodings.append(job)
        else:
            self._waiting.append(job)

    def next_step(self) -> Step | None:
        """The next step, or None when there is nothing to do."""
        self._drop_closed()
        decode = tuple(self._running)
        prefill = self._admit()
        encode = self._take_encoding()
        return Step(prefill, decode, encode) if prefill or decode or encode else None

    def _drop_closed(self) -> None:
        self._encodings = deque(job for job in self._encodings if not job.channel.is_closed)
        self._waiting = deque(job for job in self._waiting if not job.channel.is_closed)
        self._running = [job for job in self._running if not job.channel.is_closed]

    def _admit(self) -> Sequence | None:
        if not self._waiting or len(self._running) >= MAX_RUNNING:
            return None
        self._running.append(self._waiting.popleft())
        return self._running[-1]

    def _take_encoding(self) -> Encoding | None:
        self._steps_since_encoding += 1
        is_due = not self._running or self._steps_since_encoding >= STEPS_BETWEEN_ENCODINGS
        if not (self._encodings and is_due):
            return None
        self._steps_since_encoding = 0
        return self._encodings.popleft()
