"""Decides what the model does next. It has no I/O, no clock and no thread of its own."""

from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np

from ..metrics import Metrics
from ..model.attention import Piece
from ..model.memory import MemoryPlan
from .jobs import Encoding, FeaturesWanted, Generation, Job, Resumption
from .prefix_cache import PrefixCache
from .sequence import Sequence
from .slots import Slots

# An answer's length is unknown, so admission reserves this many tokens for it. If answers grow
# past the budget, the newest is preempted.
_HEADROOM = 256
# A sequence waits for a running one's prefill if that will cache this many more of its tokens.
_WORTH_WAITING_FOR = 16

Step = dict[Sequence, Piece]


class Scheduler:
    """Owns the queues, the KV slots and the prefix cache, and chooses each step's batch.

    Running sequences and the prefix cache each keep to a budget, so slots never run out.
    """

    def __init__(self, memory: MemoryPlan, max_running: int, chunk: int, metrics: Metrics) -> None:
        self._room = memory.running_tokens
        self._max_running = max_running
        self._chunk = chunk
        self._metrics = metrics
        self._slots = Slots(memory.running_tokens + memory.prefix_tokens)
        self._prefixes = PrefixCache(memory.prefix_tokens, self._slots)
        self._arrivals = count()
        self._encodings: deque[tuple[int, Encoding]] = deque()
        self._waiting: deque[Sequence] = deque()
        self._stalled: list[Sequence] = []  # until the features of their media are encoded again
        self._running: list[Sequence] = []

        size = memory.token_bytes
        metrics.prefix_capacity.set(size * memory.prefix_tokens)
        metrics.prefix_bytes.set_function(lambda: size * len(self._prefixes))
        metrics.kv_capacity.set(size * memory.running_tokens)
        metrics.kv_tokens.set(memory.running_tokens + memory.prefix_tokens)
        metrics.kv_bytes.set_function(lambda: size * (self._slots.in_use - len(self._prefixes)))

    @property
    def is_idle(self) -> bool:
        return not (self._encodings or self._waiting or self._running)

    def add(self, job: Job | Resumption) -> None:
        arrival = next(self._arrivals)
        if isinstance(job, Encoding):
            self._encodings.append((arrival, job))
        elif isinstance(job, Generation):
            sequences = [Sequence(job, answer, arrival) for answer in job.answers]
            # Looking now spares a miss from waiting in line, only to learn that it is one.
            if job.layout.lacks() and self._asks_for_features(job, self._match(sequences[0])):
                self._stalled += sequences
            else:
                self._waiting += sequences
        elif isinstance(job, Resumption):
            self._resume(job.generation)
        else:
            job.channel.send(self._forget_prefixes())

    def next_encoding(self) -> Encoding | None:
        """None while an earlier request waits for room, so that encoder outputs do not pile up."""
        while self._encodings:
            arrival, job = self._encodings[0]
            if self._waiting and self._waiting[0].arrival < arrival:
                break
            self._encodings.popleft()
            if not job.channel.is_closed:
                return job
        return None

    def next_step(self) -> Step:
        """One token of every running answer, and a chunk's worth of prompts."""
        self._retire()
        self._make_room()
        self._admit()
        for sequence in self._running:
            if missing := _claim(sequence) - len(sequence.slots):
                sequence.slots = np.append(sequence.slots, self._slots.take(missing))
        answers = {each: each.next_piece(1) for each in self._running if each.unread == 1}
        return answers | dict(self._share_chunk([s for s in self._running if s.unread > 1]))

    def note_read(self, sequence: Sequence, piece: Piece) -> None:
        sequence.read = piece.end
        if piece.start < sequence.prompt_length <= piece.end:
            self._remember(sequence)

    def _match(self, sequence: Sequence) -> list[int]:
        # The last token is never taken from the cache: running it is what gives the logits.
        return self._prefixes.match(sequence.job.salt, sequence.identities[:-1])

    def _asks_for_features(self, job: Generation, known: list[int]) -> bool:
        if keys := job.layout.lacks(len(known)):
            job.channel.send(FeaturesWanted(keys))
        return bool(keys)

    def _resume(self, job: Generation) -> None:
        resumed = [each for each in self._stalled if each.job is job]
        self._stalled = [each for each in self._stalled if each.job is not job]
        self._waiting = deque(sorted([*resumed, *self._waiting], key=lambda each: each.arrival))

    def _forget_prefixes(self) -> bool:
        """Declines while sequences run, since they would put their tokens back in the cache."""
        self._retire()
        if not self._running:
            self._prefixes.clear()
        return not self._running

    def _retire(self) -> None:
        for sequence in [each for each in self._running if each.is_over]:
            self._stop(sequence)
        self._stalled = [each for each in self._stalled if not each.is_over]
        if any(each.is_over for each in self._waiting):
            self._waiting = deque(each for each in self._waiting if not each.is_over)

    def _make_room(self) -> None:
        """Preempts the newest sequences until the rest fit. They are prefilled again later."""
        while sum(map(_claim, self._running)) > self._room:
            newest = self._running[-1]
            self._stop(newest)
            self._waiting.appendleft(newest)
            self._metrics.preemptions.inc()

    def _admit(self) -> None:
        free = self._room - sum(map(_need, self._running))
        passed_over: list[Sequence] = []
        while self._waiting and len(self._running) + len(passed_over) < self._max_running:
            if (free := free - _need(self._waiting[0])) < 0:
                break
            sequence = self._waiting.popleft()
            known = self._match(sequence)
            if self._is_being_read(sequence.job, len(known) + _WORTH_WAITING_FOR):
                passed_over.append(sequence)
            elif self._asks_for_features(sequence.job, known):
                self._stalled.append(sequence)
                free += _need(sequence)
            else:
                self._start(sequence, known)
        self._waiting.extendleft(reversed(passed_over))

    def _is_being_read(self, job: Generation, length: int) -> bool:
        """Whether a prompt that starts with the same `length` tokens will soon be cached."""
        start = job.layout.identities[:length]
        return len(start) == length <= self._prefixes.capacity and any(
            other.read < other.prompt_length - 1
            and other.job.salt == job.salt
            and other.job.layout.identities[:length] == start
            for other in self._running
        )

    def _start(self, sequence: Sequence, known: list[int]) -> None:
        self._slots.share(known)
        sequence.slots, sequence.read = np.array(known, dtype=np.int64), len(known)
        self._running.append(sequence)
        if sequence.answer is sequence.job.answers[0] and not sequence.has_started:
            self._metrics.prefix_queries.inc(sequence.prompt_length)
            self._metrics.prefix_hits.inc(len(known))
            for answer in sequence.job.answers:
                answer.cached_tokens = len(known)
        sequence.has_started = True

    def _stop(self, sequence: Sequence) -> None:
        self._remember(sequence)
        self._slots.release(sequence.slots)
        sequence.slots = sequence.slots[:0]
        self._running.remove(sequence)

    def _remember(self, sequence: Sequence) -> None:
        slots = sequence.slots[: sequence.read].tolist()
        self._prefixes.keep(sequence.job.salt, sequence.identities, slots)

    def _share_chunk(self, reading: list[Sequence]) -> Iterator[tuple[Sequence, Piece]]:
        """Divides a step's prefill, shortest first. The oldest gets a quarter, so none starves."""
        shares = {oldest: min(oldest.unread, self._chunk // 4) for oldest in reading[:1]}
        left = self._chunk - sum(shares.values())
        for sequence in sorted(reading, key=lambda each: each.unread):
            extra = min(left, sequence.unread - shares.get(sequence, 0))
            left -= extra
            if share := shares.get(sequence, 0) + extra:
                yield sequence, sequence.next_piece(share)


def _need(sequence: Sequence) -> int:
    return min(len(sequence) + _HEADROOM, sequence.longest)


def _claim(sequence: Sequence) -> int:
    """The slots to hold in the next step. Taking many at a time keeps them side by side."""
    return len(sequence.slots) if len(sequence) <= len(sequence.slots) else _need(sequence)
