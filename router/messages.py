"""All that passes between the router's two halves.

The data path moves bytes, and the scheduler decides. For each request, each half holds a handle on
the other. In one process their methods are plain calls. With workers the same calls cross a
socket, so no record here holds a body or a connection.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol

from multidict import CIMultiDict

from .clients.client import Client, Viewer
from .clients.scoped_body import BodyPrefix
from .dialects.usage import Usage
from .http.headers import Priority
from .media.hints import Demand, RoutingHints
from .media.template import File, Naming
from .upstream.errors import Symptom
from .upstream.pool import Endpoint

CLIENT_LEFT = 499  # nginx's status for a request whose client hung up
START_OVER = "start_over"  # the code of a Refusal that asks for all of a list's parts again


@dataclass(eq=False)
class Arrival:
    """A request for an engine, as far as its headers tell."""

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
    former_client: str | None  # whose key it carries, if an edit has removed that key
    base_model: str | None  # the one in its path, if it came under `/admin/models/MODEL`


class Contents(NamedTuple):
    """What a request's body holds. Only a named client's is read further than the hints."""

    hints: RoutingHints
    size: int = 0  # bytes of the budget
    demand: Demand | None = None
    prefix: BodyPrefix | None = None
    adapters: tuple[str | None, ...] = ()  # that it selects in some other way than by `model`
    alias: str | None = None  # the name that its client wrote, if `hints.model` has replaced it
    files: Sequence[File] = ()  # that could be left out
    fields: frozenset[str] = frozenset()  # that hold files which could go under a name
    hides_names: bool = False  # It may hold a client's own names that the router cannot replace.


class Assignment(NamedTuple):
    """Where to send one attempt, and with what."""

    engine: str
    endpoint: Endpoint
    base_path: str
    headers: dict[str, str]  # These replace the client's own. An empty one only removes that.
    prefix: bytes = b""  # what goes before a named client's body
    reason: str = ""
    turn: Priority = Priority.NORMAL  # its place in the engine's own queue
    wants_copy: bool = False  # An engine is on trial, and could be tried on this request.
    attempt: int = 0  # its number, since a hedged request has two attempts at once
    model: str | None = None  # the name that the body must carry
    naming: Naming = Naming()


class Fault(NamedTuple):
    """What went wrong with an attempt before a byte was relayed."""

    kind: Literal[
        "unreachable",
        "died",  # The engine hung up with no reply.
        "cut",  # It hung up part-way through one.
        "timeout",
        "stuck",  # The attempt stays open, and the request wants a hedge beside it.
        "aborted",  # by the scheduler
        "busy",
        "cache_miss",
        "too_long",  # for that engine's context
        "error",  # any other status from 400 up
    ]
    status: int | None = None  # even if a 200 hid it
    cause: str = ""


class Step(Enum):
    """What may follow a fault, other than a new `Assignment`."""

    RELAY = auto()  # The engine's reply goes to the client as it is.
    DROP = auto()  # This attempt is over, and the request's other attempt goes on.


class Relayed(NamedTuple):
    """What became of the reply that went to the client."""

    usage: Usage | None
    is_whole: bool = True
    events: int = 0
    size: int = 0
    saw_last_event: bool = False
    headers_at: float | None = None  # when the engine's headers arrived


class RequestEnd(NamedTuple):
    """How a request ended."""

    status: int
    id: str | None = None  # which its body may have changed
    relayed: Relayed | None = None
    symptom: Symptom | None = None  # if the engine broke its reply
    was_abandoned: bool = False
    output: int = 0  # the last value of `ForwarderHandle.output`


class Room(Protocol):
    """One request's part of the byte budget. Closing the request gives it back."""

    expected: int  # the length that the body claims. Set it before the first growth.

    @property
    def size(self) -> int: ...

    @property
    def is_in_demand(self) -> bool:
        """Whether the budget may be running short."""

    async def grow_to(self, size: int) -> None: ...

    def shrink_to(self, size: int) -> None: ...


class RequestHandle(Protocol):
    """One request in the scheduler, as the data path sees it.

    The usual request makes three calls: `place`, `answered` and `close`. Any call that is awaited
    may raise a Refusal or be cancelled. Whatever happens, `close` gives back all that it held.
    """

    @property
    def room(self) -> Room: ...

    async def admit(self, is_short_of_sockets: bool) -> None:
        """Refuses it before its body is read. Only a named client, or one in a crowd, need ask."""

    async def may_spool(self, model: str | None, size: int) -> bool:
        """Whether its body should wait in a file. Ask only while `room.is_in_demand`."""

    async def count_parts(self, model: str | None) -> int:
        """Into how many parts a list of prompts for that model may be split, at most."""

    async def begin_parts(self, contents: Contents) -> None:
        """Takes the place of `place` for a list that is split. Call it again to start over."""

    def open_part(self, forwarder: "ForwarderHandle") -> "RequestHandle":
        """A handle for one part, which must be closed before this one."""

    async def place(self, contents: Contents) -> Assignment:
        """Waits for its turn and a slot."""

    async def retry(self, attempt: int, fault: Fault) -> Assignment | Step:
        """Decides what follows a fault and, if that is another attempt, waits for its slot."""

    def answered(self, attempt: int, status: int, response_id: str | None) -> None:
        """That attempt's reply is about to be relayed, and any other attempt has been closed."""

    def close(self, end: RequestEnd) -> None: ...


class ForwarderHandle(Protocol):
    """One request in the data path, as the scheduler sees it. It looks twice a second."""

    @property
    def output(self) -> int:
        """A count that grows while an engine's answer flows to the client."""

    @property
    def is_backed_up(self) -> bool:
        """Whether the answer waits for a client that reads slowly."""

    def hedge(self, attempt: int) -> None:
        """Starts a second attempt beside this one. It does nothing if the reply has begun."""

    def restart_timeout(self, attempt: int) -> None:
        """Keeps the engine's silence so far from counting against `--request-timeout`."""

    def abort(self, attempt: int, is_answered: bool) -> None:
        """Ends this attempt. It does nothing if the reply began after the scheduler decided."""


class TrialOffer(NamedTuple):
    """A request that one engine has begun to answer, and so is fit to try another engine on."""

    model: str | None
    is_streamed: bool
    seconds: float  # which the first engine took
    prefix: BodyPrefix | None
    hides_names: bool


class TrialHandle(Protocol):
    """One copy of a request for an engine on trial. It must be closed, even if it is not sent."""

    async def place(self) -> tuple[Assignment, float] | None:
        """Where to send the copy and how many seconds to give it, or None if no engine is due."""

    def close(self, end: RequestEnd) -> None: ...


class Scheduling(Protocol):
    """The scheduler, as the data path sees it."""

    @property
    def may_have_vllm(self) -> bool:
        """Whether a request's files might go under names. It may be a moment out of date."""

    async def open(self, arrival: Arrival, forwarder: ForwarderHandle) -> RequestHandle: ...

    def open_trial(self, offer: TrialOffer) -> TrialHandle: ...


class AdminRequest(NamedTuple):
    """A request for one of the router's own routes, from someone whose key allows it."""

    method: str
    path: str
    viewer: Viewer = Viewer()
    headers: CIMultiDict[str] | None = None  # for engines that want the client's own key
    query: str = ""
    body: bytes = b""
    base_model: str | None = None  # from `/admin/models/MODEL`, which `path` no longer has


class AdminReply(NamedTuple):
    """The router's own reply to such a request."""

    body: bytes
    status: int = 200
    content_type: str = "application/json; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()  # These replace any defaults of the same name.
