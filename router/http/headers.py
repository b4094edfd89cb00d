"""The headers that the router reads or sets, and the values of its priority header."""

from enum import StrEnum

from multidict import CIMultiDict, istr

ENGINE = istr("x-limpet-engine")
JOB = istr("x-limpet-job")  # the credential of a batch that the router itself runs
PRIORITY = istr("x-limpet-priority")
REASON = istr("x-limpet-reason")
RANK = "X-data-parallel-rank"
REQUEST_ID = istr("x-request-id")
SESSION_ID = istr("x-session-id")
SGLANG_PRIORITY = istr("x-override-priority")
VLLM_PRIORITY = istr("X-Vllm-Priority")

NO_BUFFERING = {"X-Accel-Buffering": "no"}  # tells nginx not to buffer a stream

KEY_HEADERS = ("authorization", "x-api-key")

# These describe one connection, so a proxy must not pass them on (RFC 9110, section 7.6.1).
HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"proxy-connection", "proxy-authenticate", "proxy-authorization"}
)
PROBE_ID = "limpet-probe"  # the request id of the router's own short request


def for_lookup(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    """A client's headers without those about bodies, for a GET whose reply the router parses."""
    about_bodies = ("content-", "accept-encoding")
    return CIMultiDict(
        each for each in headers.items() if not each[0].lower().startswith(about_bodies)
    )


class Priority(StrEnum):
    """The values of `x-limpet-priority`, the most urgent first."""

    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"


RANKS = {priority: rank for rank, priority in enumerate(Priority)}  # a lower number is served first
