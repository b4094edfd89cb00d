"""What the simulator asks of an engine model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from limpet.router.placement.policy import Gauges

from .traffic import Request


@dataclass(eq=False, slots=True)
class Job:
    """A request on an engine, which calls `on_first_token` and then `on_end`, once each."""

    request: Request
    on_first_token: Callable[[], None]
    on_end: Callable[[], None]
    left_out: frozenset[int] = frozenset()  # the files that it names and does not carry
    on_miss: Callable[[], None] = lambda: None  # in place of the others, if one of those is gone
    # These are known by its first token.
    prepared_at: float = 0  # when an API server passed it on
    cached_tokens: int = 0


class Server(Protocol):
    """What a router sends its requests to."""

    def submit(self, job: Job) -> None: ...

    def gauges(self) -> Gauges | None:
        """What its metrics would say now, if it has any."""


class EngineModel(Server, Protocol):
    """An engine with no weights: it has caches, takes time, and counts its work."""

    work_seconds: float  # of its device, on prompts
    hits: int
    queries: int
