"""Which headers cross the router."""

from multidict import CIMultiDict, CIMultiDictProxy, istr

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


def describe(headers: CIMultiDict[str], exchange: Exchange) -> None:
    """Adds what the router did with a request to its reply."""
    headers[REQUEST_ID] = exchange.id
    if exchange.engine:
        headers[ENGINE], headers[REASON] = exchange.engine, exchange.reason


def for_engine(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return _without(headers, _NOT_FOR_ENGINES)


def for_client(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return _without(headers, _ONE_HOP)


def _without(headers: CIMultiDictProxy[str], names: frozenset[str]) -> CIMultiDict[str]:
    if listed := headers.getall("connection", None):
        names = names.union(map(str.strip, ",".join(listed).lower().split(",")))
    return CIMultiDict([header for header in headers.items() if header[0].lower() not in names])
