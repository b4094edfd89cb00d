"""One request and its reply, on the data path."""

from dataclasses import dataclass

from aiohttp import web

from ..clients.client import ANONYMOUS, Client
from ..http.headers import Priority
from ..messages import CLIENT_LEFT, Assignment, Relayed
from ..upstream.errors import Symptom


@dataclass(slots=True, eq=False)
class Exchange:
    """What is known of the request so far, and what its client has been sent."""

    request: web.BaseRequest
    id: str
    path: str  # with no stray slash
    base_model: str | None = None  # from `/admin/models/MODEL`, which `path` no longer has
    route: str = ""  # set once the request is known to be for an engine
    query: str = ""  # as an engine may see it
    stored_response: str | None = None  # the id in its path
    cors_headers: dict[str, str] | None = None
    client: Client = ANONYMOUS
    former_client: str | None = None  # whose key it carries, if an edit has removed that key
    has_our_key: bool = False  # which must not reach an engine
    priority: Priority = Priority.NORMAL
    is_background: bool = False  # An engine works on it whatever becomes of the connection.
    is_event_stream: bool = False  # Its client has asked for server-sent events.

    assignment: Assignment | None = None  # of the attempt that is under way, or that answered
    opened: web.StreamResponse | None = None  # a stream begun ahead of an answer, to keep it alive
    is_answered: bool = False
    relayed: Relayed | None = None
    symptom: Symptom | None = None  # if the engine broke its reply
    status: int = CLIENT_LEFT
