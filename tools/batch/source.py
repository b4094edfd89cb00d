"""The input as lines of UTF-8, any of which can be read again by its offset."""

import json
import os
import shutil
import stat
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from gzip import BadGzipFile, GzipFile
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from .errors import BatchError

STDIN = "-"
LONGEST_LINE = 256 * 2**20  # the largest body that a router takes by default
# Only the first byte of gzip's mark, as a pipe may hold no more yet. No JSON starts with it.
GZIP = b"\x1f"


class Line(NamedTuple):
    """A line that is not blank, without the space around it."""

    number: int
    offset: int
    text: bytes


@dataclass(frozen=True)
class Source:
    """An open input file, or a plain copy of one that could not be read twice."""

    name: str
    folder: Path  # that its media paths start from
    identity: os.stat_result  # of what the user named
    _file: IO[bytes]

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def lines(self) -> Iterator[Line]:
        offset = number = self._file.seek(0)
        while whole := self._file.readline(LONGEST_LINE + 1):
            number += 1
            if len(whole) > LONGEST_LINE:
                raise BatchError(f"{self.name}, line {number}: it is over {LONGEST_LINE >> 20} MiB")
            # Files that were joined each bring a byte-order mark, and DOS ends one with Ctrl-Z.
            rest = whole.removeprefix(BOM_UTF8).lstrip()
            if text := rest.rstrip(b" \t\r\n\x1a"):
                yield Line(number, offset + len(whole) - len(rest), text)
            offset += len(whole)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)


@contextmanager
def open_source(name: str, scratch: Path | None, shown: str = "") -> Iterator[Source]:
    """A copy, if one is needed, is an unnamed file in `scratch`, or else in `TMPDIR`.

    Messages call the input `shown`, if its name must not appear in them.
    """
    shown = shown or ("standard input" if name == STDIN else name)
    if name.startswith(("http://", "https://")):
        raise BatchError(
            "the input is not fetched. Download it, or pipe it: curl URL | limpet batch -i -"
        )
    with ExitStack() as stack:
        try:
            given = sys.stdin.fileno() if name == STDIN else name
            file = stack.enter_context(open(given, "rb", closefd=name != STDIN))
            identity = os.fstat(file.fileno())
            is_file = stat.S_ISREG(identity.st_mode) and name not in (STDIN, "/dev/stdin")
            plain = GzipFile(fileobj=file) if file.peek(1).startswith(GZIP) else file
            encoding = json.detect_encoding(plain.peek(4)[:4])
            readable: IO[bytes] = file
            if not (is_file and plain is file and encoding.startswith("utf-8")):
                readable = stack.enter_context(TemporaryFile(dir=scratch))
                _copy(plain, encoding, readable)
        except (EOFError, BadGzipFile, zlib.error):
            raise BatchError(f"{shown}: its gzip data is damaged or cut short") from None
        except UnicodeError:
            raise BatchError(f"{shown}: it begins as {encoding}, but is not that") from None
        except OSError as error:
            raise BatchError(f"cannot read {shown}: {error.strerror}") from None
        yield Source(shown, Path(name).parent if is_file else Path(), identity, readable)


def _copy(source: BufferedReader | GzipFile, encoding: str, target: IO[bytes]) -> None:
    if encoding.startswith("utf-8"):
        shutil.copyfileobj(source, target)
    else:
        target.writelines(line.encode() for line in TextIOWrapper(source, encoding))
    target.flush()
