"""What became of one request."""

import time
from dataclasses import dataclass, field

from aiohttp import web

from ..clients.client import ANONYMOUS, Client
from ..http.routes import NO_MODEL_PATHS, READ_ONLY_PATHS
from ..http.usage import Usage
from ..media.demand import Demand
from ..media.hints import RoutingHints
from ..placement.priority import Priority
from ..scoping.bodies import Uncached
from .attempt import Attempt

CLIENT_LEFT = 499

_RUN_NO_MODEL = NO_MODEL_PATHS | READ_ONLY_PATHS
_NOTHING = Usage(0)


@dataclass(slots=True)
class Exchange:
    """A request and its outcome so far. Forwarding fills it in, and observers read it."""

    request: web.BaseRequest
    id: str
    arrived: float
    route: str = ""  # set once it is known to be for an engine
    stored_response: str | None = None  # the id in its path
    has_our_key: bool = False  # which must not reach an engine
    permissions: dict[str, str] | None = None  # CORS headers
    hints: RoutingHints | None = None
    attempts: list[Attempt] = field(default_factory=list)
    engine: str = ""  # of the attempt that is under way, or that gave the answer
    reason: str = ""
    status: int = CLIENT_LEFT
    queued_for: float = 0.0
    first_byte_after: float | None = None
    engine_status: int | None = None  # of the latest attempt, even if a 200 hid it
    client: Client = ANONYMOUS
    priority: Priority = Priority.NORMAL
    usage: Usage | None = None
    estimate: Usage | None = None  # the router's own, if that is missing or may be unfinished
    demand: Demand | None = None  # only a named client's is read
    uncached: Uncached | None = None
    is_in_background: bool = False  # its reply is over, but an engine still works on it
    added_headers: dict[str, str] | None = None  # for the engine, in place of the client's own

    @property
    def age(self) -> float:
        return time.monotonic() - self.arrived

    @property
    def runs_model(self) -> bool:
        """False for tokenizing, and for fetching or cancelling a stored response."""
        return not (self.stored_response or self.route in _RUN_NO_MODEL)

    @property
    def output_tokens(self) -> int:
        return max((self.usage or _NOTHING).output, (self.estimate or _NOTHING).output)

    @property
    def tokens(self) -> int:
        """What it cost: by the engine's count, or else by the router's estimate."""
        prompt = max((self.usage or _NOTHING).prompt, (self.estimate or _NOTHING).prompt)
        return prompt + self.output_tokens
