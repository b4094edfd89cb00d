"""All that the scheduler knows of one request, and who hears of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, NamedTuple, Self

from ..clients.scoped_body import BodyPrefix, Uncached
from ..dialects.usage import Usage
from ..fleet.engine import Engine
from ..http.routes import NO_MODEL_PATHS, READ_ONLY_PATHS
from ..media.hints import Demand, RoutingHints
from ..media.sizes import BYTES_PER_TEXT_TOKEN
from ..messages import CLIENT_LEFT, Arrival, Relayed, Stream
from ..placement.policy import Gauges
from .budget import Reservation
from .lines import Ticket

RetryCause = Literal["unreachable", "died", "busy", "error", "cache_miss", "too_long", "silent"]

_RUN_NO_MODEL = NO_MODEL_PATHS | READ_ONLY_PATHS
_NOTHING = Usage(0)


@dataclass(slots=True, eq=False)
class Attempt:
    """One stay on one engine. The judge watches it, and the access log keeps it."""

    engine: Engine
    reason: str
    sent: float
    is_streamed: bool
    in_flight: int  # this router's other requests on the engine, when it was sent
    gauges: Gauges | None  # the engine's latest reading then
    stream: Stream
    number: int
    # Tells the data path what to do if the judge finds it stuck. None once it has failed or ended.
    on_stuck: Callable[["Attempt", bool], None] | None
    is_open: bool = True
    is_answered: bool = False  # part of its reply may have been relayed
    retry_cause: RetryCause | None = None

    @property
    def output(self) -> int:
        return self.stream.output

    @property
    def is_backed_up(self) -> bool:
        return self.stream.is_backed_up

    def restart_timeout(self) -> None:
        self.stream.restart_timeout(self.number)

    def rescue(self, *, is_overdue: bool) -> None:
        if self.on_stuck:
            self.on_stuck(self, is_overdue)


class Stuck(NamedTuple):
    """An attempt that stays open on a silent engine while a hedge runs, and its slot there."""

    attempt: Attempt
    ticket: Ticket[Engine]


@dataclass(eq=False)
class Request(Arrival):
    """A request and its outcome so far. The scheduler fills it in, and observers read it."""

    runs_model: bool  # false for tokenizing, and for fetching or cancelling a stored response
    is_telling: bool  # its fate says something of an engine's health: even a hung one can tokenize
    at_most_once: bool = False  # an engine works on it whatever becomes of the connection
    hints: RoutingHints | None = None
    demand: Demand | None = None
    prefix: BodyPrefix | None = None
    alias: str | None = None  # the name that its client wrote, if that is one
    stream: Stream | None = None
    awaits_aliases: bool = False

    # What it holds until it is finished.
    reservation: Reservation | None = None
    spooled: int = 0  # bytes on disk
    ticket: Ticket[Engine] | None = None

    attempts: list[Attempt] = field(default_factory=list)  # in the order that they were sent
    current: Attempt | None = None  # the one that is under way, or that gave the answer
    stuck: Stuck | None = None
    engine: str = ""  # of the attempt that is under way, or that gave the answer
    reason: str = ""
    engine_status: int | None = None  # of the latest attempt, even if a 200 hid it
    added_headers: dict[str, str] | None = None  # for the engine, in place of the client's own
    has_killed: bool = False
    has_failed: bool = False
    # A request may be what silences its engine, so it gets a second one and no more.
    may_hedge: bool = True
    may_leave_silence: bool = True
    suspects: tuple[Attempt, ...] = ()  # whose engines are at fault if another serves it

    status: int = CLIENT_LEFT
    queued_for: float = 0.0
    first_byte_after: float | None = None
    response_id: str | None = None
    usage: Usage | None = None
    estimate: Usage | None = None  # the router's own, if that is missing or may be unfinished
    uncached: Uncached | None = None
    is_in_background: bool = False  # its reply is over, but an engine still works on it

    @classmethod
    def of(cls, arrival: Arrival) -> Self:
        runs_model = not (arrival.stored_response or arrival.route in _RUN_NO_MODEL)
        is_telling = runs_model and arrival.method == "POST"
        fields: list[Any] = [*vars(arrival).values(), runs_model, is_telling]
        return cls(*fields)  # quicker than by name

    @property
    def attempt(self) -> Attempt:
        assert self.current, "it has not been sent"
        return self.current

    @property
    def age(self) -> float:
        return time.monotonic() - self.arrived

    @property
    def output_tokens(self) -> int:
        return max((self.usage or _NOTHING).output, (self.estimate or _NOTHING).output)

    @property
    def tokens(self) -> int:
        """What it cost: by the engine's count, or else by the router's estimate."""
        usage, estimate = self.usage or _NOTHING, self.estimate or _NOTHING
        return max(usage.prompt, estimate.prompt) + max(usage.output, estimate.output)


class Observer:
    """Hears of each step of a request. Its methods run on the request's path: none may block."""

    def on_attempt(self, request: Request) -> None:
        """The request is about to go to `request.engine`, for `request.reason`."""

    def on_retry(self, request: Request, cause: RetryCause) -> None:
        """That attempt is given up, and the request will be placed again."""

    def on_finish(self, request: Request) -> None:
        """Called exactly once for each request, however it ended."""


# Part: What an engine has computed for a request, where it does not say so itself.
_ENVELOPE = 512  # bytes that an event or a reply may take, beside any token after its first


def count_tokens(request: Request, relayed: Relayed) -> None:
    """For an engine's answer. It also learns from it how fast that engine writes."""
    request.usage = usage = relayed.usage
    # A background response's first reply only echoes the request, whatever it seems to count.
    is_unfinished = request.at_most_once and not relayed.saw_last_event
    # Only a quota, or a share of a fleet for which others wait, needs a count.
    is_needed = request.demand or (request.ticket and request.ticket.charged)
    if is_unfinished or (is_needed and not (usage and relayed.is_whole)):
        size = relayed.size if relayed.is_whole else None
        request.estimate = estimate_usage(request, relayed.events, size)
    if relayed.is_whole and request.demand:
        attempt = request.attempt
        output = (usage.output if usage else relayed.events) / request.demand.answers
        attempt.engine.learn_pace(output, time.monotonic() - attempt.sent)


def estimate_usage(request: Request, events: int = 0, size: int | None = None) -> Usage:
    """By how many tokens an answer usually gains on its engine, in the time that it has had.

    `size` is that of the reply, unless the engine may have written more than the router has seen.
    """
    attempt = request.attempt
    demand = request.demand or Demand(request.hints.tokens if request.hints else 0)
    paced = attempt.engine.pace * (time.monotonic() - attempt.sent)
    output = demand.answers * min(paced, demand.longest_answer or inf)
    if size is not None:
        # An event is one token, unless the client has asked for several in each.
        output = min(output, (size - _ENVELOPE * max(1, events)) / BYTES_PER_TEXT_TOKEN)
    return Usage(demand.prompt, output=max(events, int(output)))
