"""The output file, which is also all that a run needs in order to resume.

A result is appended as one line. Its `id` holds a digest of its request, so an output can be told
from another job's. A new result for a line that had failed goes to a second file, and the two are
then merged by a rename. So the output never has two lines for one `custom_id`.
"""

import fcntl
import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import msgspec

from .errors import BatchError
from .job import Job

_ID = "batch_req_"
_OPENING = b'{"id":"%b' % _ID.encode()


class State(IntEnum):
    """What the output holds for a request."""

    NOTHING = 0
    SUCCEEDED = 1
    FAILED = 2
    OUTDATED = 3  # it failed, and its line has been changed since


class Result(NamedTuple):
    """The fields of an output line that come from running its request."""

    custom_id: str | int
    response: dict[str, Any] | None
    error: dict[str, str] | None


class _Summary(msgspec.Struct):
    """The fields by which an output line is recognised. The reply is skipped, which is quick."""

    id: str
    custom_id: str | int
    error: Any


def _summarise(line: bytes) -> _Summary | None:
    try:
        return msgspec.json.decode(line, type=_Summary)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


class Results:
    """Holds the lock on the output for as long as its `with` block lasts. May raise OSError."""

    def __init__(self, path: Path, input_file: os.stat_result) -> None:
        self._name, self._path = path, path.resolve()
        self._retried_path = self._path.with_name(f"{self._path.name}.retried")
        self._retried: IO[bytes] | None = None
        with suppress(FileNotFoundError):
            if os.path.samestat(about := path.stat(), input_file):
                raise BatchError(f"the output {path} is the input. Name another")
            if not stat.S_ISREG(about.st_mode):
                raise BatchError(f"the output {path} must be a regular file, so that it can resume")
        self._file = self._open_locked(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._retried:
            self._retried.close()
        self._file.close()

    def resume(self, job: Job) -> None:
        """Learns what earlier runs have done. Refuses, and leaves as it is, another job's file."""
        self._job, self.states = job, bytearray(len(job))
        for number, state, _ in self._read(self._file, self._name):
            if self.states[number]:
                raise BatchError(f"{self._name} has two results for one custom_id. Name another")
            self.states[number] = state
        if self._retried_path.exists():
            self._retried = self._retried_path.open("a+b", buffering=0)
            self.merge()

    def counts(self) -> Counter[int]:
        return Counter(self.states)

    def write(self, number: int, result: Result) -> None:
        line = {"id": f"{_ID}{self._job.digests[number]:016x}{number:x}", **result._asdict()}
        if self.states[number] and not self._retried:
            self._retried = self._retried_path.open("a+b", buffering=0)
            self._copy_mode(self._retried)
        file = self._retried if self.states[number] and self._retried else self._file
        _append(file, msgspec.json.encode(line) + b"\n")
        self.states[number] = State.FAILED if result.error else State.SUCCEEDED

    def sync(self) -> None:
        for file in filter(None, (self._file, self._retried)):
            os.fsync(file.fileno())

    def merge(self) -> None:
        """Puts the new results of lines that had failed in place of the old ones."""
        if self._retried is None:
            return
        retried = {n: state for n, state, _ in self._read(self._retried, self._retried_path)}
        merged_path = self._path.with_name(f"{self._path.name}.merging")
        merged = self._open_locked(merged_path)
        try:
            merged.truncate(0)
            self._copy_mode(merged)
            for number, _, line in self._read(self._file, self._name):
                if number not in retried:
                    _append(merged, line)
            for number, state, line in self._read(self._retried, self._retried_path):
                _append(merged, line)
                self.states[number] = state
            os.fsync(merged.fileno())
            merged_path.replace(self._path)
        except BaseException:
            merged_path.unlink(missing_ok=True)
            merged.close()
            raise
        self._retried_path.unlink()
        self.__exit__()
        self._file, self._retried = merged, None

    def _open_locked(self, path: Path) -> IO[bytes]:
        file = path.open("a+b", buffering=0)
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # and not just replaced
                return file
        file.close()
        raise BatchError(f"another run is writing {self._name}")

    def _copy_mode(self, file: IO[bytes]) -> None:
        os.fchmod(file.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))

    def _read(self, file: IO[bytes], name: Path) -> Iterator[tuple[int, State, bytes]]:
        """Drops a last line that a crash left unfinished."""
        with open(file.fileno(), "rb", closefd=False) as lines:
            offset = lines.seek(0)
            for line_number, line in enumerate(lines, 1):
                summary, is_whole = _summarise(line), line.endswith(b"\n")
                written = line.rstrip(b"\0")  # as a file may end after a power cut
                if not (summary or is_whole) and _OPENING.startswith(written[: len(_OPENING)]):
                    file.truncate(offset)
                    return
                try:
                    if line.strip():
                        yield *self._identify(summary), line.rstrip() + b"\n"
                except ValueError as cause:
                    problem = f"{name} is not this job's output: its line {line_number} {cause}"
                    raise BatchError(f"{problem}. Name another, or remove it") from None
                offset += len(line)
                if not is_whole:
                    _append(file, b"\n")
                    return

    def _identify(self, summary: _Summary | None) -> tuple[int, State]:
        if summary is None:
            raise ValueError("is no result")
        if (number := self._job.find(summary.custom_id)) is None:
            raise ValueError("has a custom_id that the input lacks")
        if summary.id.startswith(f"{_ID}{self._job.digests[number]:016x}"):
            return number, State.FAILED if summary.error else State.SUCCEEDED
        if summary.error and summary.id.startswith(_ID):
            return number, State.OUTDATED
        raise ValueError("answers a request that differs from the input's")


def _append(file: IO[bytes], line: bytes) -> None:
    """All of it, or on a full disk none."""
    size, rest = file.seek(0, os.SEEK_END), memoryview(line)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        file.truncate(size)
        raise
