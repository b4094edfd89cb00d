"""One model, and all that is true of it as a whole."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Literal, NamedTuple, Protocol

from ..http.headers import Priority
from .engine import Engine, State

OTHER_MODEL = "(other)"  # stands for every name that no engine lists, and for no name at all


class EngineGroup(list[Engine]):
    """The engines that can serve a model, as of the fleet's last change.

    Models with the same engines, such as a base and its adapters, share one group. The catalog
    makes new groups after each change, so each fact below is worked out once for all of them.
    """

    def __init__(self, engines: Iterable[Engine] = ()) -> None:
        super().__init__(engines)
        self.members = frozenset(self)

    @cached_property
    def would_queue(self) -> bool:
        """Whether one of them would keep a request waiting if there were no router.

        That is true of an engine that is up and has no `--max-in-flight`, and of one that is
        paused, asleep or about to restart. Such a wait is no reason to fail a request.
        """
        return any(map(would_queue, self))

    @cached_property
    def is_down(self) -> bool:
        return not (self.would_queue or any(engine.capacity for engine in self))

    @cached_property
    def is_resting(self) -> bool:
        """Whether requests wait because of a pause or a sleep, or for the engines' first start."""
        states = {engine.state for engine in self if not engine.is_drained}
        if State.ASLEEP in states and State.UP not in states:
            return True
        return any(e.is_paused for e in self) or not any(e.has_started for e in self)


def would_queue(engine: Engine) -> bool:
    is_resting = engine.is_paused or engine.holds > 0 or engine.state is State.ASLEEP
    return engine.capacity == inf or (is_resting and not engine.is_drained)


class Waiter(Protocol):
    """A request in the queue."""

    @property
    def priority(self) -> Priority: ...


class Ending(NamedTuple):
    """How one request ended, and for whom."""

    outcome: Literal["served", "failed", "refused", "abandoned"]
    status: int
    sender: str | None  # None if no client could have brought this on itself


@dataclass
class Answers:
    """What a model's clients have lately got. Its verdict follows from this alone."""

    answered_at: float = inf  # when a client last got something, or none was waiting
    endings: deque[tuple[float, Counter[Ending]]] = field(default_factory=deque)  # by the second
    routes: set[str] = field(default_factory=set)  # on which it has served a request


@dataclass(eq=False)
class ModelPool:
    """A request is resolved to its model's pool once, and finds all else through that.

    A pool lasts while its engines come and go. The catalog keeps `engines` up to date.
    """

    name: str
    engines: EngineGroup = field(default_factory=EngineGroup)
    listed_by: EngineGroup = field(default_factory=EngineGroup)  # less those that list nothing
    # Pools whose requests compete for some engine have the same key, and take turns as one.
    turn_key: str | None = None
    waiting: set[Waiter] = field(default_factory=set)
    answers: Answers = field(default_factory=Answers)

    def __repr__(self) -> str:
        return self.name
