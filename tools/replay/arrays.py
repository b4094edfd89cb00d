"""Cuts a JSON array into the text of its items, without holding the whole array.

A streaming parser would stop at the first item that is not valid JSON. This follows only quotes and
brackets, so such an item is reported like a bad line, and those after it are still read.
"""

import re
from collections.abc import Iterator

from .records import BadLine, Entry

_PUNCTUATION = re.compile(r'[][{},"]')


class ArraySplitter:
    """Is fed what follows an array's `[`, in pieces. It holds at most one item, up to a limit."""

    def __init__(self, longest_item: int) -> None:
        self.rest: str | None = None  # once the array has closed, what followed in that piece
        self._longest_item = longest_item
        self._depth = 0
        self._in_string = self._is_escaped = False
        self._items = 0
        self._parts: list[str] = []
        self._length = self._first_line = 0

    def feed(self, piece: str, line: int) -> Iterator[Entry]:
        """Yields the items that end in `piece`, which is all or part of the line given."""
        start = 0
        for mark, index in self._punctuation(piece):
            if mark in "[{":
                self._depth += 1
            elif self._depth and mark in "]}":
                self._depth -= 1
                if not self._depth:
                    self._keep(piece[start : index + 1], line)
                    yield from self._finish_item()
                    start = index + 1
            elif not self._depth and mark in ",]":
                self._keep(piece[start:index], line)
                yield from self._finish_item()
                start = index + 1
                if mark == "]":
                    self.rest = piece[start:]
                    return
        self._keep(piece[start:], line)

    def cut_short(self, line: int) -> Entry:
        """What to report if the file ends, at `line`, before the array does."""
        if not self._length:
            return Entry(f"line {line}", BadLine("the array is cut short"))
        cause = (
            "cut short, or a bracket or quote is not closed, so the rest of the file is left out"
        )
        return Entry(f"item {self._items + 1}, line {self._first_line}", BadLine(cause))

    def _punctuation(self, piece: str) -> Iterator[tuple[str, int]]:
        """Each bracket and comma that is outside a string, with its index."""
        text, index = self._blank_escapes(piece), 0
        while True:
            if self._in_string:
                index = text.find('"', index) + 1
                # No string spans lines, so a lost quote does not spoil the lines after it.
                self._in_string = not index and not text.endswith("\n")
                if not index:
                    return
            if not (found := _PUNCTUATION.search(text, index)):
                return
            index = found.end()
            if found[0] == '"':
                self._in_string = True
            else:
                yield found[0], found.start()

    def _blank_escapes(self, piece: str) -> str:
        """Text of the same length, in which every quote opens or closes a string."""
        carried = "\\" if self._is_escaped else ""
        text = (carried + piece).replace("\\\\", "  ").replace('\\"', "  ")
        self._is_escaped = text.endswith("\\")
        return text[len(carried) :]

    def _keep(self, part: str, line: int) -> None:
        if not self._length:
            part, self._first_line = part.lstrip(), line
        self._length += len(part)
        if part and self._length <= self._longest_item:
            self._parts.append(part)

    def _finish_item(self) -> Iterator[Entry]:
        if not self._length:
            return
        is_whole = self._length <= self._longest_item
        content = "".join(self._parts) if is_whole else BadLine.too_long(self._longest_item)
        self._items, self._parts, self._length = self._items + 1, [], 0
        yield Entry(f"item {self._items}, line {self._first_line}", content)
