"""Splits server-sent events at their boundaries, so that an error event can follow any cut."""

import json
import re

from .errors import Refusal

# Proxies cut a connection that is silent for a minute, so send this comment, which clients skip.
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
    """Holds back an unfinished event until the rest arrives, and never rescans what it holds."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._latest = b""
        self.is_inside_event = False

    @property
    def has_ended(self) -> bool:
        """Whether the latest events include an answer's final one, such as `[DONE]`."""
        return bool(_FINAL.search(self._latest))

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that `chunk` completes, and holds back the rest."""
        held = self._unfinished
        if not held and chunk.endswith(_ENDINGS):  # the usual case: a chunk of whole events
            self._latest = chunk
            self.is_inside_event = False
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
        """Encodes an error. OpenAI's SDK raises on its `error` key, and Anthropic's on its name."""
        event = f"event: error\ndata: {json.dumps(refusal.document())}\n\n".encode()
        return b"\n\n" + event if self.is_inside_event else event


def _end_of_last_event(data: bytearray, start: int) -> int:
    ends = (at + len(ending) for ending in _ENDINGS if (at := data.rfind(ending, start)) >= 0)
    return max(ends, default=0)
