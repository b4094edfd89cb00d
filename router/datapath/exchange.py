"""One request and its reply, on the data path."""

from dataclasses import dataclass

from aiohttp import web

from ..clients.client import ANONYMOUS, Client
from ..http.headers import Priority
from ..messages import CLIENT_LEFT, Assignment, Relayed


@dataclass(slots=True, eq=False)
class Exchange:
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
    former_client: str | None = None  # whose key it carries, if an edit has removed that
    priority: Priority = Priority.NORMAL
    is_background: bool = False  # an engine works on it whatever becomes of the connection
    is_event_stream: bool = False  # its client has asked for server-sent events

    order: Assignment | None = None  # of the attempt that is under way, or that gave the answer
    opened: web.StreamResponse | None = None  # ahead of an answer, to keep the stream alive
    is_answered: bool = False
    relayed: Relayed | None = None
    status: int = CLIENT_LEFT
