"""What is read from a file, and what is kept of it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

from limpet.router.media.hints import RoutingHints


class BadLine(Exception):
    """A line or an array's item cannot be used. The message names the cause and quotes nothing."""

    @classmethod
    def too_long(cls, limit: int) -> Self:
        return cls(f"longer than {limit // 2**20} MiB")


class Entry(NamedTuple):
    """The text of one line or array item, or why it cannot be read, and its place in the file."""

    position: str
    content: str | BadLine


@dataclass(frozen=True, slots=True)
class Stay:
    """A request's time on an engine, as a log tells it."""

    engine: str
    start: float
    end: float
    file: int  # which of the inputs it is from
    # These two moments are seen only in a stream.
    headers: float | None = None
    first_token: float | None = None
    queued: float = 0  # seconds in the router, before `start`
    output_tokens: int | None = None
    cached_tokens: int = 0
    files_not_sent: int = 0
    kv_tokens: int | None = None  # the size of that engine's KV cache
    is_whole: bool = True  # It ran once, to its end.
    is_low_priority: bool = False
    is_from_check: bool = False


class Uncomputed(Enum):
    """Why a request took no GPU time and warmed no cache."""

    NO_MODEL = auto()
    FAILED = auto()


@dataclass(frozen=True, slots=True)
class Request:
    """What placement needs of one request. It holds no image and no prompt."""

    hints: RoutingHints
    stay: Stay | None = None
    # For each signed URL, its key and the key that it would have with no signature.
    signed: tuple[tuple[int, int], ...] = ()
    prompt_tokens: int | None = None  # by an engine's count
    max_tokens: int | None = None
    uncomputed: Uncomputed | None = None
