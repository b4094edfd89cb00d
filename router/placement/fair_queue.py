"""The order in which waiting requests go: by priority, then each client's tokens, then age."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from .priority import Priority

TURNS = 20  # a priority that others outrank still has one turn in this many

_BY_AGE, _BY_SERVICE = attrgetter("issued"), attrgetter("served")


class Share(Protocol):
    """A client, and its claim against others of the same priority."""

    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...


class Waiter(Protocol):
    """All that a request's place in the queue depends on."""

    @property
    def issued(self) -> float: ...

    @property
    def priority(self) -> Priority: ...

    @property
    def client(self) -> Share: ...


T = TypeVar("T", bound=Waiter)


@dataclass(eq=False, slots=True)
class Flow(Generic[T]):
    """One client's waiting requests at one priority, and the tokens that it has been served."""

    waiters: list[T] = field(default_factory=list)
    weight: float = 1
    served: float = 0

    def charge(self, tokens: float) -> None:
        self.served += tokens / self.weight


@dataclass(slots=True)
class _Level(Generic[T]):
    """The flows of one priority."""

    flows: dict[str, Flow[T]] = field(default_factory=dict)
    backlogged: list[Flow[T]] = field(default_factory=list)
    virtual_time: float = 0  # how much the flow that went last had been served
    passed_over: int = 0


class FairQueue(Generic[T]):
    """Weighted fair queueing in tokens. A client gains nothing by opening more sockets."""

    def __init__(self) -> None:
        self._levels = {priority: _Level[T]() for priority in Priority}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        for level in self._levels.values():
            for flow in level.backlogged:
                yield from flow.waiters

    @property
    def top_priority(self) -> Priority:
        return next(priority for priority, level in self._levels.items() if level.backlogged)

    @property
    def head(self) -> T:
        """The request whose turn it is. The queue must not be empty."""
        levels = [level for level in self._levels.values() if level.backlogged]
        level = next((each for each in levels if each.passed_over >= TURNS - 1), levels[0])
        return min(level.backlogged, key=_BY_SERVICE).waiters[0]

    def add(self, waiter: T) -> None:
        level, client = self._levels[waiter.priority], waiter.client
        flow = level.flows.get(client.name) or level.flows.setdefault(client.name, Flow())
        flow.weight = client.weight
        if not flow.waiters:
            # A client saves nothing up by being away, or its return would shut out the others.
            flow.served = max(flow.served, level.virtual_time)
            level.backlogged.append(flow)
        insort(flow.waiters, waiter, key=_BY_AGE)
        self._length += 1

    def remove(self, waiter: T) -> None:
        level = self._levels[waiter.priority]
        flow = level.flows[waiter.client.name]
        first_of_its_age = bisect_left(flow.waiters, waiter.issued, key=_BY_AGE)
        del flow.waiters[flow.waiters.index(waiter, first_of_its_age)]
        self._length -= 1
        if not flow.waiters:
            level.backlogged.remove(flow)

    def count_turn(self, waiter: T) -> Flow[T]:
        """Notes that the head goes now, and returns the flow to charge for it."""
        own = self._levels[waiter.priority]
        for level in self._levels.values():
            level.passed_over = level.passed_over + 1 if level.backlogged else 0
        flow = own.flows[waiter.client.name]
        own.passed_over, own.virtual_time = 0, flow.served
        return flow
