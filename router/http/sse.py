"""Keeps a stream of server-sent events whole, so that an error can follow wherever it is cut."""

import json
import re

from .errors import Refusal

# Proxies cut a connection that is silent for a minute. Clients skip a comment.
COMMENT = b": waiting\n\n"
COMMENT_INTERVAL = 15  # seconds

_LONGEST_HELD = 4 * 2**20
_ENDINGS = (b"\n\n", b"\n\r\n", b"\r\r")
_LONGEST_ENDING = max(map(len, _ENDINGS))
_FINAL = re.compile(
    rb'^data: ?\[DONE\]|"type": ?"(message_stop|error|response\.(completed|failed|incomplete))"',
    re.MULTILINE,
)


class EventSplitter:
    """Cuts a stream between events, and reads each byte a bounded number of times."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._latest = b""
        self.is_inside_event = False

    @property
    def has_ended(self) -> bool:
        """Whether the latest events hold the one that an answer ends with."""
        return bool(_FINAL.search(self._latest))

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that `chunk` completes, and holds back the rest."""
        held = self._unfinished
        if not held and chunk.endswith(_ENDINGS):  # as nearly every token does
            self._latest, self.is_inside_event = chunk, False
            return chunk
        unsearched = max(0, len(held) - _LONGEST_ENDING + 1)
        held += chunk
        end = _end_of_last_event(held, unsearched)
        if not end and len(held) <= _LONGEST_HELD:
            return b""
        self.is_inside_event = not end
        self._latest = bytes(memoryview(held)[: end or len(held)])
        del held[: len(self._latest)]
        return self._latest

    def finish(self, *, is_framed: bool) -> bytes | None:
        """The last bytes of a stream that ended, or None if it ended too soon.

        Without HTTP framing, only a final event shows that the engine meant to stop.
        """
        rest = bytes(self._unfinished)
        if rest.strip() or self.is_inside_event:
            return rest if _FINAL.search(rest) and rest.rstrip().endswith((b"]", b"}")) else None
        return rest if is_framed or self.has_ended else None

    def error_event(self, refusal: Refusal) -> bytes:
        """The OpenAI SDK raises on the `error` key, and Anthropic's on the event's name."""
        event = f"event: error\ndata: {json.dumps(refusal.document())}\n\n".encode()
        return b"\n\n" + event if self.is_inside_event else event


def _end_of_last_event(data: bytearray, start: int) -> int:
    ends = (at + len(ending) for ending in _ENDINGS if (at := data.rfind(ending, start)) >= 0)
    return max(ends, default=0)
