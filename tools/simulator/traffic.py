"""Requests as the simulator knows them: what an engine must do, and what a router can see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from limpet.router.media.hints import RoutingHints


class Part(NamedTuple):
    """A text or an image, at its true size. `prefix` stands for the prompt up to its end."""

    prefix: int
    tokens: int
    media: int | None = None
    is_video: bool = False
    unscaled_tokens: int = 0  # of a file, if the processor scales it to another size


@dataclass(frozen=True, slots=True)
class Request:
    """Engines and rivals go by `parts`. Limpet goes by `hints`, as it does on a real body."""

    parts: Sequence[Part]
    answer_tokens: int
    hints: RoutingHints
    asks_for_usage: bool = False  # Without this, a stream has no token counts.

    @property
    def prompt_tokens(self) -> int:
        return sum(part.tokens for part in self.parts)


class Burst(NamedTuple):
    """A client sends these at once, awaits them all, and then pauses."""

    requests: Sequence[Request]
    pause: float = 0


class Arrival(NamedTuple):
    """A request that is sent at its time, whatever became of the others."""

    time: float
    request: Request
    router: int | None = None  # by default, any


@dataclass(frozen=True)
class Traffic:
    """Timed arrivals, or sessions that a fixed number of clients take in turn, or both."""

    arrivals: Sequence[Arrival] = ()
    sessions: Sequence[Sequence[Burst]] = ()
    clients: int = 0

    @property
    def requests(self) -> list[Request]:
        bursts = (burst for session in self.sessions for burst in session)
        in_sessions = (request for burst in bursts for request in burst.requests)
        return [*(arrival.request for arrival in self.arrivals), *in_sessions]
