"""Which headers cross the router."""

from multidict import CIMultiDict, CIMultiDictProxy, istr

from ..clients.keys import KEY_HEADERS
from ..exchange import Exchange

ENGINE = istr("x-limpet-engine")
REASON = istr("x-limpet-reason")
REQUEST_ID = istr("x-request-id")
SESSION_ID = istr("x-session-id")

_ONE_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"proxy-connection", "proxy-authenticate", "proxy-authorization"}
)
# The router has the whole body by the time that it sends, and addresses the engine itself.
_NOT_FOR_ENGINES = _ONE_HOP | {"host", "expect", "content-length"}
_NOT_FOR_ENGINES_WITH_KEYS = _NOT_FOR_ENGINES.union(KEY_HEADERS)
# vLLM allows every origin by default. Here that is the router's decision.
_NOT_FOR_CLIENTS = _ONE_HOP | {"access-control-allow-origin", "access-control-allow-credentials"}


def describe(headers: CIMultiDict[str], exchange: Exchange) -> None:
    """Adds what the router did with a request to its reply."""
    headers[REQUEST_ID] = exchange.id
    if exchange.engine:
        headers[ENGINE], headers[REASON] = exchange.engine, exchange.reason
    if exchange.permissions:
        headers.extend(exchange.permissions)


def for_engine(exchange: Exchange) -> CIMultiDict[str]:
    withheld = _NOT_FOR_ENGINES_WITH_KEYS if exchange.has_our_key else _NOT_FOR_ENGINES
    headers = _without(exchange.request.headers, withheld)
    headers[REQUEST_ID] = exchange.id
    return headers


def for_question(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    """For a question that the router puts for a client, and whose answer it reads itself."""
    about_bodies = ("content-", "accept-encoding")
    return CIMultiDict(
        each for each in headers.items() if not each[0].lower().startswith(about_bodies)
    )


def for_client(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return _without(headers, _NOT_FOR_CLIENTS)


def _without(headers: CIMultiDictProxy[str], names: frozenset[str]) -> CIMultiDict[str]:
    if listed := headers.getall("connection", None):
        names = names.union(map(str.strip, ",".join(listed).lower().split(",")))
    kept = CIMultiDict(headers)
    for name in names.intersection(map(str.lower, headers)):
        del kept[name]
    return kept
