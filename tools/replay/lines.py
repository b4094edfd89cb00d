"""Reads a file a line or an array item at a time, gzipped or not."""

import json
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from gzip import BadGzipFile, GzipFile
from io import BufferedReader, TextIOWrapper

from limpet.tools.batch.source import GZIP, LONGEST_LINE

from .arrays import ArraySplitter
from .errors import ReplayError
from .records import BadLine, Entry

STDIN = "-"
_PIECE = 2**16


def read_entries(name: str, on_progress: Callable[[int], None]) -> Iterator[Entry]:
    """`on_progress` is told how many more bytes of the file were read."""
    with ExitStack() as stack:
        try:
            source = sys.stdin.fileno() if name == STDIN else name
            file = stack.enter_context(open(source, "rb", closefd=name != STDIN))
        except OSError as error:
            raise ReplayError(f"cannot open {name}: {error.strerror}") from None
        has_position, position = file.seekable(), 0
        splitter = _Splitter()
        try:
            for entry in splitter.split(stack.enter_context(_as_text(file))):
                if has_position and (now := file.tell()) > position:
                    on_progress(now - position)
                    position = now
                yield entry
        except EOFError:
            yield Entry(f"line {splitter.line}", BadLine("the gzip data is cut short"))
        except (BadGzipFile, zlib.error):
            cause = "the gzip data is damaged, so the rest of the file is left out"
            yield Entry(f"line {splitter.line}", BadLine(cause))


def read_lines(name: str, on_progress: Callable[[int], None]) -> Iterator[str | BadLine]:
    """The entries without their positions."""
    return (entry.content for entry in read_entries(name, on_progress))


def _as_text(file: BufferedReader) -> TextIOWrapper:
    plain = GzipFile(fileobj=file) if file.peek(1).startswith(GZIP) else file
    return TextIOWrapper(plain, json.detect_encoding(plain.peek(4)[:4]), errors="replace")


class _Splitter:
    """Cuts text into the items of any arrays that it starts with, and then into lines."""

    def __init__(self) -> None:
        self.line = 1  # the one being read

    def split(self, text: TextIOWrapper) -> Iterator[Entry]:
        piece = text.readline(_PIECE)
        while piece:
            content = piece.lstrip("\ufeff \t\n")  # joined files each bring a byte order mark
            if content.startswith("["):
                piece = yield from self._items(text, content[1:])
            elif content:
                yield from self._lines(text, piece)
                return
            else:
                if piece.endswith("\n"):
                    yield Entry(f"line {self.line}", piece)
                piece = self._after(text, piece)

    def _items(self, text: TextIOWrapper, piece: str) -> Generator[Entry, None, str]:
        """Returns the piece that follows the array."""
        array = ArraySplitter(LONGEST_LINE)
        while True:
            yield from array.feed(piece, self.line)
            if array.rest is not None:
                return array.rest or text.readline(_PIECE)
            if not (piece := self._after(text, piece)):
                yield array.cut_short(self.line)
                return ""

    def _lines(self, text: TextIOWrapper, line: str) -> Iterator[Entry]:
        while line:
            if not line.endswith("\n"):
                line += text.readline(LONGEST_LINE + 1 - len(line))
            if len(line) <= LONGEST_LINE or line.endswith("\n"):
                yield Entry(f"line {self.line}", line)
            else:
                yield Entry(f"line {self.line}", BadLine.too_long(LONGEST_LINE))
                while line and not line.endswith("\n"):
                    line = text.readline(_PIECE)
            line = self._after(text, line)

    def _after(self, text: TextIOWrapper, piece: str) -> str:
        """The next piece: a line, or part of a long one."""
        self.line += piece.endswith("\n")
        return text.readline(_PIECE)
