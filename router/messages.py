"""All that passes between the router's two halves.

The data path moves bytes, and the scheduler decides. In one process these are plain calls. With
workers the same calls cross a socket, so no record here holds a body or a connection.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol, TypeVar

from multidict import CIMultiDict

from .clients.client import Client, Viewer
from .clients.scoped_body import BodyPrefix
from .dialects.usage import Usage
from .http.headers import Priority
from .media.hints import Demand, RoutingHints
from .upstream.errors import Symptom
from .upstream.pool import Endpoint

CLIENT_LEFT = 499

Handle = TypeVar("Handle")


@dataclass(eq=False)
class Arrival:
    """A request for an engine, as far as its head tells."""

    id: str
    arrived: float
    route: str
    client: Client
    priority: Priority
    headers: CIMultiDict[str]  # those that an engine would get
    method: str
    scheme: str
    peer: str | None
    stored_response: str | None  # the id in its path
    has_our_key: bool  # which must not reach an engine
    former_client: str | None  # whose key it carries, if an edit has removed that


class Contents(NamedTuple):
    """What its body holds. Only a named client's is read further than the hints."""

    hints: RoutingHints
    size: int = 0  # bytes of the budget
    demand: Demand | None = None
    prefix: BodyPrefix | None = None
    adapters: tuple[str | None, ...] = ()
    alias: str | None = None  # the name that its client wrote, if `hints.model` has replaced it


class Assignment(NamedTuple):
    """Where to send it, and with what."""

    engine: str
    endpoint: Endpoint
    base_path: str
    headers: dict[str, str]  # in place of the client's own. An empty one only removes that.
    prefix: bytes = b""  # what goes before a named client's body
    reason: str = ""
    turn: Priority = Priority.NORMAL  # its place in the engine's own queue
    wants_copy: bool = False  # for an engine on trial, if the request proves sound
    attempt: int = 0  # its number, since a hedged request has two at once
    model: str | None = None  # the name that the body must carry


class Step(Enum):
    """What follows a fault, other than a new `Assignment`."""

    RELAY = auto()  # the engine's reply goes to the client as it is
    DROP = auto()  # this attempt is over, and the request's other attempt goes on


class Fault(NamedTuple):
    """An attempt that went wrong before a byte was relayed."""

    kind: Literal[
        "unreachable",
        "died",  # the engine hung up with no reply
        "cut",  # it hung up part-way through one
        "timeout",
        "stuck",  # it stays open, and the request wants a second attempt beside it
        "aborted",  # by the router
        "busy",
        "cache_miss",
        "too_long",  # for that engine's context
        "error",  # any other status from 400 up
    ]
    status: int | None = None  # even if a 200 hid it
    cause: str = ""


class Relayed(NamedTuple):
    """What became of the reply that went to the client."""

    usage: Usage | None
    is_whole: bool = True
    events: int = 0
    size: int = 0
    saw_last_event: bool = False
    symptom: Symptom | None = None  # if the engine broke it


class Outcome(NamedTuple):
    """How a request ended."""

    id: str  # which its body may have changed
    status: int
    relayed: Relayed | None = None
    was_abandoned: bool = False


class Offer(NamedTuple):
    """A request that an engine has begun to answer, and so is fit to copy to one on trial."""

    model: str | None
    is_streamed: bool
    seconds: float  # which that engine took
    prefix: BodyPrefix | None


class Trial(NamedTuple):
    """Where to send the copy, and how long to wait for it."""

    order: Assignment
    timeout: float


class AdminRequest(NamedTuple):
    """A request for one of the router's own routes, from someone who may ask it."""

    method: str
    path: str
    viewer: Viewer = Viewer()
    headers: CIMultiDict[str] | None = None  # for engines that want the client's own key
    query: str = ""
    body: bytes = b""


class AdminReply(NamedTuple):
    """The answer to a question."""

    body: bytes
    status: int = 200
    content_type: str = "application/json; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()  # These replace any defaults of the same name.


class Stream(Protocol):
    """What the scheduler may know of an attempt while it lasts. It looks twice a second."""

    @property
    def output(self) -> int:
        """A count that grows while an engine's answer flows to the client."""

    @property
    def is_backed_up(self) -> bool:
        """Whether it waits for a client that reads slowly."""

    def hedge(self, attempt: int) -> None:
        """Starts a second attempt beside this one. It does nothing if the reply has begun."""

    def restart_timeout(self, attempt: int) -> None:
        """Keeps the engine's silence so far from counting against `--request-timeout`."""

    def abort(self, attempt: int, is_answered: bool) -> None:
        """Ends this attempt. It does nothing if the reply began after the scheduler decided."""


class Room(Protocol):
    """One request's part of the byte budget. It is given back when the request is finished."""

    expected: int  # the length that its body claims. Set it before the first growth.

    @property
    def size(self) -> int: ...

    @property
    def is_in_demand(self) -> bool:
        """Whether the budget may be running short."""

    async def grow_to(self, size: int) -> None: ...

    def shrink_to(self, size: int) -> None: ...


class Scheduling(Protocol[Handle]):
    """The scheduler, as the data path sees it. Any call that is awaited may raise a Refusal.

    A request goes `arrived`, `place`, `answered`, `finished`. Whatever happens between the first
    and the last, `finished` gives back all that it held.
    """

    async def arrived(self, arrival: Arrival) -> Handle: ...

    async def admit(self, request: Handle, is_short_of_sockets: bool) -> None:
        """Before the body is read. Only a named client's request, or one in a crowd, need ask."""

    def room_for(self, request: Handle) -> Room: ...

    async def may_spool(self, request: Handle, model: str | None, size: int) -> bool:
        """Whether its body had better wait in a file, so that other models' can be read."""

    async def place(self, request: Handle, contents: Contents, stream: Stream) -> Assignment:
        """Waits for its turn and a slot."""

    async def retry(self, request: Handle, attempt: int, fault: Fault) -> Assignment | Step:
        """Decides what follows a fault and, if that is another attempt, waits for its slot."""

    def answered(self, request: Handle, attempt: int, status: int, response_id: str | None) -> None:
        """That attempt's reply is about to be relayed. Any other attempt has been closed."""

    def finished(self, request: Handle, outcome: Outcome) -> None: ...

    async def begin_trial(self, offer: Offer) -> Trial | None: ...

    def end_trial(self, engine: str, status: int | None, symptom: Symptom | None) -> None: ...
