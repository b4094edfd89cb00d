"""What became of one request."""

import time
from dataclasses import dataclass, field

from aiohttp import web

from ..clients.client import ANONYMOUS, Client
from ..http.usage import Usage
from ..media.hints import RoutingHints
from ..placement.priority import Priority

CLIENT_LEFT = 499


@dataclass(slots=True)
class Exchange:
    """A request and its outcome so far. Forwarding fills it in, and observers read it."""

    request: web.BaseRequest
    id: str
    route: str = ""  # set once it is known to be for an engine
    stored_response: str | None = None  # the id in its path
    has_our_key: bool = False  # which must not reach an engine
    permissions: dict[str, str] | None = None  # CORS headers
    arrived: float = field(default_factory=time.monotonic)
    hints: RoutingHints | None = None
    engine: str = ""
    reason: str = ""
    status: int = CLIENT_LEFT
    queued_for: float = 0.0
    first_byte_after: float | None = None
    engine_status: int | None = None  # of the latest attempt, even if a 200 hid it
    client: Client = ANONYMOUS
    priority: Priority = Priority.NORMAL
    usage: Usage | None = None
    events: int = 0  # of its stream, each about one token
    added_headers: dict[str, str] | None = None  # for the engine, in place of the client's own

    @property
    def age(self) -> float:
        return time.monotonic() - self.arrived

    @property
    def tokens(self) -> int:
        """What it cost: by the engine's count, or else by the router's estimate."""
        if self.usage:
            return self.usage.prompt + self.usage.output
        is_served = self.status < 400 or (self.status == CLIENT_LEFT and self.engine)
        return (self.hints.tokens if self.hints and is_served else 0) + self.events
