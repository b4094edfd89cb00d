"""One request and its reply, on the data path."""

from dataclasses import dataclass

from aiohttp import web

from ..clients.client import ANONYMOUS, Client
from ..messages import CLIENT_LEFT, Order, Relayed, Stream
from ..placement.priority import Priority
from ..upstream.call import Call


@dataclass(slots=True, eq=False)
class Exchange(Stream):
    """The sockets on either side, and what has passed between them so far."""

    request: web.BaseRequest
    id: str
    path: str  # with no stray slash
    query: str = ""  # as an engine is to get it
    route: str = ""  # set once it is known to be for an engine
    stored_response: str | None = None  # the id in its path
    has_our_key: bool = False  # which must not reach an engine
    permissions: dict[str, str] | None = None  # CORS headers
    client: Client = ANONYMOUS
    priority: Priority = Priority.NORMAL
    is_background: bool = False  # an engine works on it whatever becomes of the connection

    order: Order | None = None  # of the attempt that is under way, or that gave the answer
    call: Call | None = None
    opened: web.StreamResponse | None = None  # ahead of an answer, to keep the stream alive
    is_recalled: bool = False
    is_answered: bool = False
    relayed: Relayed | None = None
    status: int = CLIENT_LEFT

    @property
    def output(self) -> int:
        call = self.call
        return max(0, call.events - call.opening_events) + call.pieces if call else 0

    @property
    def is_backed_up(self) -> bool:
        return bool(self.is_answered and self.call and self.call.content.is_paused)

    def recall(self, is_answered: bool) -> None:
        if self.call and is_answered == self.is_answered:
            self.is_recalled = True
            self.call.time_out()
