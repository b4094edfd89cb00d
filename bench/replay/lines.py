"""Reads a file a line at a time, gzipped or not."""

import json
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from gzip import BadGzipFile, GzipFile
from io import BufferedReader, TextIOWrapper

from ..contenders import BenchError
from .records import BadLine

STDIN = "-"
LONGEST_LINE = 256 * 2**20  # the largest body that a router takes by default
_GZIP = b"\x1f"  # one byte, since a pipe may have no more yet; no JSON starts with it


def read_lines(name: str, on_progress: Callable[[int], None]) -> Iterator[str | BadLine]:
    """One item for each line. `on_progress` is told how many more bytes of the file were read."""
    with ExitStack() as stack:
        try:
            source = sys.stdin.fileno() if name == STDIN else name
            file = stack.enter_context(open(source, "rb", closefd=name != STDIN))
        except OSError as error:
            raise BenchError(f"cannot open {name}: {error.strerror}") from None
        has_position, position = file.seekable(), 0
        try:
            for line in _split(stack.enter_context(_as_text(file))):
                if has_position and (now := file.tell()) > position:
                    on_progress(now - position)
                    position = now
                yield line
        except EOFError:
            yield BadLine("the gzip data is cut short")
        except (BadGzipFile, zlib.error):
            yield BadLine("the gzip data is damaged, so the rest of the file is left out")


def _as_text(file: BufferedReader) -> TextIOWrapper:
    plain = GzipFile(fileobj=file) if file.peek(1).startswith(_GZIP) else file
    return TextIOWrapper(plain, json.detect_encoding(plain.peek(4)[:4]), errors="replace")


def _split(text: TextIOWrapper) -> Iterator[str | BadLine]:
    while line := text.readline(LONGEST_LINE + 1):
        if len(line) <= LONGEST_LINE or line.endswith("\n"):
            yield line
            continue
        yield BadLine(f"longer than {LONGEST_LINE // 2**20} MiB")
        while line and not line.endswith("\n"):
            line = text.readline(2**20)
