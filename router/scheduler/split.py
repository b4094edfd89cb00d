"""What the parts of one list of prompts share, so that they count as one request.

Each part waits, is placed and is retried as any request is. The whole request holds the quota and
the bytes, and only its end reaches the metrics and logs.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from ..dialects.usage import Usage
from ..fleet.engine import Engine, State
from ..http.errors import Refusal
from ..messages import START_OVER
from ..placement.policy import Choice, E, Plan, Reason
from .record import Request

_MOST_PARTS_EACH = 4  # for an engine, on average, however much the engines' weights differ


def count_parts(engines: Sequence[Engine]) -> int:
    """How many equal parts these engines can share by weight. One that only rests counts too."""
    if any(engine.kind == "llama.cpp" for engine in engines):
        return 1  # Its reply to a list is not known to have OpenAI's shape, so it might not merge.
    weights = [
        engine.weight
        for engine in engines
        if engine.state in (State.UP, State.ASLEEP) and not engine.is_drained
    ]
    least = min(weights, default=1)
    return min(sum(round(weight / least) for weight in weights), _MOST_PARTS_EACH * len(weights))


class Split:
    """One try at answering a request in parts."""

    def __init__(self, whole: Request) -> None:
        self._whole = whole
        self._parts: list[Request] = []
        self._parts_on = Counter[str]()
        self._first: tuple[float, str | None] | None = None  # when one first left, for which model

    def add(self, part: Request) -> None:
        part.whole = self._whole
        part.parts_on = self._parts_on
        self._parts.append(part)

    def check_weights(self, engine: Engine, model: str | None, queue_resumed_at: float) -> None:
        """Raises a Refusal if a part that leaves now might meet other weights than an earlier one.

        A pause waits only for the parts that run, since one that waits for the queue could hold it
        up for ever. Weights change during pauses, so all the parts must then be sent again.
        """
        self._first = self._first or (time.monotonic(), model)
        began, first_model = self._first
        if max(queue_resumed_at, engine.resumed_at) > began or model != first_model:
            raise Refusal(503, START_OVER, "The model may have changed between two parts.")

    def sum_up(self) -> None:
        """Writes what became of the parts into the whole request's record."""
        whole = self._whole
        parts = self._parts
        if not parts:
            return
        # The request goes by the engine of the part that failed it, or else by its first part's.
        telling = next((part for part in parts if part.status == whole.status), parts[0])
        whole.ticket = telling.ticket
        whole.current = telling.current
        whole.engine = telling.engine
        whole.reason = telling.reason
        whole.engine_status = telling.engine_status
        whole.uncached = next((part.uncached for part in parts if part.uncached), None)
        attempts = (attempt for part in parts for attempt in part.attempts)
        whole.attempts = sorted(attempts, key=attrgetter("sent"))
        whole.queued_for += max(part.queued_for for part in parts)
        if telling.first_byte_after is not None:  # The client hears nothing before the last part.
            whole.first_byte_after = max(part.first_byte_after or 0 for part in parts)
        if counted := [part.usage for part in parts if part.usage]:
            whole.usage = Usage(*map(sum, zip(*counted, strict=True)))
        if any(part.estimate for part in parts):
            output = sum(part.output_tokens for part in parts)
            whole.estimate = Usage(sum(part.tokens for part in parts) - output, output=output)
        whole.files_not_sent = sum(part.files_not_sent for part in parts)
        whole.bytes_not_sent = sum(part.bytes_not_sent for part in parts)
        whole.name_misses = max(part.name_misses for part in parts)


@dataclass(eq=False)
class Apart(Plan):
    """Lets a part's own plan choose, but only among the engines with the fewest of the others.

    That plan prices prompts and not answers, so left to itself it would heap parts that share a
    prefix on one engine.
    """

    plan: Plan
    placed: Counter[str]
    _engine: str | None = None

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E] | None:
        if self._engine:  # It is being retried.
            self.placed[self._engine] -= 1
        loads = [(self.placed[engine.name] + 1) / engine.weight for engine in usable]
        least = min(loads)
        quietest = [engine for engine, load in zip(usable, loads, strict=True) if load == least]
        choice = self.plan.choose(engines, quietest)
        self._engine = choice.engine.name if choice else None
        if choice is None:
            return None
        self.placed[choice.engine.name] += 1
        return Choice(choice.engine, Reason.SPLIT)

    def on_answer(self) -> None:
        self.plan.on_answer()

    def on_usage(self, prompt_tokens: int) -> None:
        self.plan.on_usage(prompt_tokens)

    def on_release(self) -> None:
        self.plan.on_release()
