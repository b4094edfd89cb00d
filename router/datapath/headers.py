"""Which headers cross the router, and which parameters of a query."""

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from ..clients.registry import ClientRegistry
from ..http.browsers import BROWSER_MARKS, is_from_a_browser
from ..http.headers import (
    ENGINE,
    HOP_BY_HOP,
    JOB,
    KEY_HEADERS,
    PRIORITY,
    REASON,
    REQUEST_ID,
    SGLANG_PRIORITY,
    VLLM_PRIORITY,
    Priority,
)
from .exchange import Exchange

# The router has the whole body by the time that it sends, and addresses the engine itself. The
# priority stays behind because a further router would grant it on the strength of this one's key.
_NOT_FOR_ENGINES = HOP_BY_HOP | {"host", "expect", "content-length", PRIORITY.lower(), JOB.lower()}
_NOT_FOR_ENGINES_WITH_KEYS = _NOT_FOR_ENGINES.union(KEY_HEADERS)
# An engine needs these to read a body, even if a key is as plain a word as `json`.
_ABOUT_THE_BODY = frozenset({"content-type", "content-encoding"})
# vLLM allows every origin by default. Here that is the router's decision.
_NOT_FOR_CLIENTS = HOP_BY_HOP | {"access-control-allow-origin", "access-control-allow-credentials"}


def describe(headers: CIMultiDict[str], exchange: Exchange) -> None:
    """Adds what the router did with a request to its reply."""
    headers[REQUEST_ID] = exchange.id
    if assignment := exchange.assignment:
        headers[ENGINE] = assignment.engine
        headers[REASON] = assignment.reason
    if exchange.cors_headers:
        headers.extend(exchange.cors_headers)


def for_engine(exchange: Exchange, clients: ClientRegistry) -> CIMultiDict[str]:
    """SDKs and gateways copy a key into headers of their own, so each header is searched."""
    withheld = _NOT_FOR_ENGINES_WITH_KEYS if exchange.has_our_key else _NOT_FOR_ENGINES
    if is_from_a_browser(exchange.request):  # An engine with no key would refuse a browser.
        withheld |= BROWSER_MARKS
    headers = _without(exchange.request.headers, withheld)
    for name in [name for name, value in headers.items() if clients.holds_own_key(value)]:
        if name.lower() not in _ABOUT_THE_BODY:
            headers.popall(name, None)
    headers[REQUEST_ID] = exchange.id
    if scope := exchange.client.scope:
        headers.popall("accept-encoding", None)  # A compressed reply would hide its usage.
        if scope.priority is not Priority.HIGH:
            headers.popall(SGLANG_PRIORITY, None)
            if asked := headers.get(VLLM_PRIORITY):
                headers[VLLM_PRIORITY] = str(scope.cap_priority(asked))
            else:
                headers.popall(VLLM_PRIORITY, None)
    return headers


def query_for_engine(request: web.BaseRequest, clients: ClientRegistry) -> str:
    """The query as it was written, but for any parameter that holds a key of the router's."""
    parameters = request.rel_url.raw_query_string.split("&")
    return "&".join(each for each in parameters if not clients.holds_own_key(each))


def pass_on_priority(headers: CIMultiDict[str], exchange: Exchange, priority: Priority) -> None:
    """Has vLLM order its own queue as the router does, unless the client has set that header."""
    if VLLM_PRIORITY in exchange.request.headers:
        return
    if priority is Priority.NORMAL:
        headers.popall(VLLM_PRIORITY, None)
    else:
        headers[VLLM_PRIORITY] = "-1" if priority is Priority.HIGH else "1"


def describe_plain_body(headers: CIMultiDict[str]) -> None:
    """Removes what no longer holds for a body that the router has inflated and changed."""
    for name in ("content-encoding", "content-md5", "content-digest", "digest"):
        headers.popall(name, None)


def without_coding(headers: CIMultiDictProxy[str]) -> CIMultiDictProxy[str]:
    plain = headers.copy()
    describe_plain_body(plain)
    return CIMultiDictProxy(plain)


def describe_scoped_body(headers: CIMultiDict[str], *, is_form: bool) -> None:
    """Makes an engine read a named client's body just as the router wrote it."""
    describe_plain_body(headers)
    headers["Content-Type"] = headers.get("content-type", "") if is_form else "application/json"


def for_client(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return _without(headers, _NOT_FOR_CLIENTS)


def _without(headers: CIMultiDictProxy[str], names: frozenset[str]) -> CIMultiDict[str]:
    if listed := headers.getall("connection", None):
        names = names.union(map(str.strip, ",".join(listed).lower().split(",")))
    kept = CIMultiDict(headers)
    for name in names.intersection(map(str.lower, headers)):
        del kept[name]
    return kept
