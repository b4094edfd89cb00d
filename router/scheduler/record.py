"""What is known of one request, for those who count, log and trace it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from ..clients.scoped_body import BodyPrefix, Uncached
from ..clock import Clock
from ..dialects.usage import Usage
from ..fleet.engine import Engine
from ..fleet.pool import ModelPool
from ..http.routes import NO_MODEL_PATHS, READ_ONLY_PATHS
from ..media.hints import Demand, RoutingHints
from ..media.sizes import BYTES_PER_TEXT_TOKEN
from ..messages import CLIENT_LEFT, Arrival, ForwarderHandle, Relayed
from ..placement.policy import Gauges
from .sent_files import Delivery
from .turns import Ticket

RetryCause = Literal["unreachable", "died", "busy", "error", "cache_miss", "too_long", "silent"]

_RUN_NO_MODEL = NO_MODEL_PATHS | READ_ONLY_PATHS
_NO_TOKENS = Usage(0)
_ENVELOPE = 512  # bytes that an event or a reply may take, beside the text of its further tokens


@dataclass(slots=True, eq=False)
class Attempt:
    """One stay on one engine. The outlier detector watches it, and the access log keeps it."""

    number: int
    engine: Engine
    reason: str
    sent: float
    is_streamed: bool
    in_flight: int  # this router's other requests on the engine, when it was sent
    gauges: Gauges | None  # the engine's latest reading then
    forwarder: ForwarderHandle
    # What to do if its engine is silent. It is None once the attempt has failed or ended.
    on_silence: Callable[["Attempt", bool], None] | None
    delivery: Delivery | None = None  # of its files, if any could go under a name
    is_open: bool = True
    is_answered: bool = False  # Part of its reply may have been relayed.
    retry_cause: RetryCause | None = None

    def rescue(self, *, is_overdue: bool) -> None:
        if self.on_silence:
            self.on_silence(self, is_overdue)


@dataclass(eq=False)
class Request(Arrival):
    """A request and its outcome so far. The scheduler fills it in, and observers read it."""

    clock: Clock
    runs_model: bool = True  # It does not only tokenize, or fetch or cancel a stored response.
    shows_health: bool = True  # How it ends says whether its engine's model works.
    at_most_once: bool = False  # An engine works on it whatever becomes of the connection.
    hints: RoutingHints | None = None
    demand: Demand | None = None
    prefix: BodyPrefix | None = None
    alias: str | None = None  # the name that its client wrote, if that is an alias
    awaits_aliases: bool = False
    ticket: Ticket | None = None
    whole: "Request | None" = None  # the client's request, if this is one part of its list
    parts_on: Counter[str] | None = None  # how many of that list's parts each engine was given

    attempts: list[Attempt] = field(default_factory=list)  # in the order that they were sent
    current: Attempt | None = None  # the one that is under way, or that gave the answer
    engine: str = ""  # the name of that attempt's engine, and nothing between attempts
    reason: str = ""
    engine_status: int | None = None  # of the latest reply, even if a 200 hid it
    added_headers: dict[str, str] | None = None  # for the engine, in place of the client's own

    status: int = CLIENT_LEFT
    queued_for: float = 0.0
    headers_at: float | None = None  # when the relayed reply's headers came from its engine
    first_byte_after: float | None = None
    response_id: str | None = None
    usage: Usage | None = None
    estimate: Usage | None = None  # the router's own, if `usage` is missing or may be unfinished
    uncached: Uncached | None = None
    # These are of the attempt that gave the answer.
    files_not_sent: int = 0
    bytes_not_sent: int = 0
    name_misses: int = 0  # 1 if the engine lacked a file that was left out, and got it again
    is_in_background: bool = False  # Its reply is over, but an engine still works on it.

    def __post_init__(self) -> None:
        self.runs_model = not (self.stored_response or self.route in _RUN_NO_MODEL)
        self.shows_health = self.runs_model and self.method == "POST"

    @property
    def pool(self) -> ModelPool | None:
        return self.ticket.pool if self.ticket else None

    @property
    def age(self) -> float:
        return self.clock.now() - self.arrived

    @property
    def output_tokens(self) -> int:
        return max((self.usage or _NO_TOKENS).output, (self.estimate or _NO_TOKENS).output)

    @property
    def tokens(self) -> int:
        """What it cost: by the engine's count, or else by the router's estimate."""
        prompt = max((self.usage or _NO_TOKENS).prompt, (self.estimate or _NO_TOKENS).prompt)
        return prompt + self.output_tokens

    def count_tokens(self, attempt: Attempt, relayed: Relayed) -> None:
        """Takes an answer's usage, and learns from it how fast that engine writes."""
        self.usage = usage = relayed.usage
        # A background response's first reply only echoes the request, whatever it seems to count.
        is_unfinished = self.at_most_once and not relayed.saw_last_event
        # Only a quota, or a share of a fleet for which others wait, needs a count.
        is_needed = self.demand or (self.ticket and self.ticket.charged)
        if is_unfinished or (is_needed and not (usage and relayed.is_whole)):
            self.estimate_tokens(
                attempt, relayed.events, relayed.size if relayed.is_whole else None
            )
        if relayed.is_whole and self.demand:
            output = (usage.output if usage else relayed.events) / self.demand.answers
            attempt.engine.learn_pace(output, self.clock.now() - attempt.sent)

    def estimate_tokens(self, attempt: Attempt, events: int = 0, size: int | None = None) -> None:
        """Goes by how fast answers usually grow on that engine, and the time that this one had.

        `size` is that of the reply, or None if the engine may have written more than was seen.
        """
        demand = self.demand or Demand(self.hints.tokens if self.hints else 0)
        paced = attempt.engine.pace * (self.clock.now() - attempt.sent)
        output = demand.answers * min(paced, demand.longest_answer or inf)
        if size is not None:
            # An event is one token, unless the client has asked for several in each.
            output = min(output, (size - _ENVELOPE * max(1, events)) / BYTES_PER_TEXT_TOKEN)
        self.estimate = Usage(demand.prompt, output=max(events, int(output)))


class Observer:
    """Hears of each step of a request. Its methods run on the request's path: none may block."""

    def on_attempt(self, request: Request) -> None:
        """The request is about to go to `request.engine`, for `request.reason`."""

    def on_retry(self, request: Request, cause: RetryCause) -> None:
        """That attempt has failed or is stuck, and the request will be placed again."""

    def on_finish(self, request: Request) -> None:
        """Called exactly once for each request, however it ended, and never for a part."""
