"""The output file, which is also all that a run needs in order to resume.

A result is appended as one line. Its `id` holds a digest of its request, so an output can be told
from another job's. A new result for a line that has one goes to a second file, and the two are
then merged by a rename. So the output never has two lines for one `custom_id`.
"""

import errno
import fcntl
import os
import stat
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import msgspec

from .errors import BatchError
from .job import Job
from .json_text import read_json, write_json
from .lock import LockFile
from .verdict import judge

_ID = "batch_req_"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_OPENING = b'{"id":"%b' % _ID.encode()


class State(IntEnum):
    """What the output holds for a request."""

    NOTHING = 0
    SUCCEEDED = 1
    FAILED = 2
    OUTDATED = 3  # it failed, and its line has been changed since
    AT_TOKEN_LIMIT = 4  # it succeeded, though the model had no room to finish
    FALSE_SUCCESS = 5  # it is stored without an error, but its reply is no whole answer


SUCCESSES = (State.SUCCEEDED, State.AT_TOKEN_LIMIT)


class Result(NamedTuple):
    """The fields of an output line that come from running its request."""

    custom_id: str | int
    response: dict[str, Any] | None
    error: dict[str, str] | None


class _Stored(msgspec.Struct):
    """A line of the output."""

    id: str
    custom_id: str | int
    error: Any
    response: dict[str, Any] | None = None


def _parse(line: bytes) -> _Stored | None:
    try:
        return msgspec.convert(read_json(line), _Stored)
    except (ValueError, RecursionError):
        return None


class Results:
    """Holds the lock on the output for as long as its `with` block lasts. May raise OSError."""

    def __init__(self, path: Path, input_file: os.stat_result) -> None:
        self._name, self._path = path, path.resolve()
        self._retried_path = self._path.with_name(f"{self._path.name}.retried")
        self._retried: IO[bytes] | None = None
        self._lock_file: LockFile | None = None  # on a disk with no `flock`
        with suppress(FileNotFoundError):
            if os.path.samestat(about := path.stat(), input_file):
                raise BatchError(f"the output {path} is the input. Name another")
            if not stat.S_ISREG(about.st_mode):
                raise BatchError(f"the output {path} must be a regular file, so that it can resume")
        self._file = self._open_locked(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
        if self._lock_file:
            self._lock_file.release()

    def _close(self) -> None:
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
            self._merge()
        self._size = os.fstat(self._file.fileno()).st_size

    def lines_to_send(self, *, retry_failed: bool) -> Sequence[int]:
        """Returns the numbers of the requests that still need a result, in the planned order."""
        wanted = {State.NOTHING, State.OUTDATED, State.FALSE_SUCCESS}
        if retry_failed:
            wanted.add(State.FAILED)
        planned = self._job.order.planned()
        return array("I", (number for number in planned if self.states[number] in wanted))

    def counts(self) -> Counter[int]:
        return Counter(self.states)

    def write(self, number: int, result: Result) -> None:
        self._check_untouched()
        line = {"id": f"{_ID}{self._job.digests[number]:016x}{number:x}", **result._asdict()}
        if self.states[number] and not self._retried:
            self._retried = self._retried_path.open("a+b", buffering=0)
            self._copy_mode(self._retried)
        file = self._retried if self.states[number] and self._retried else self._file
        _append(file, write_json(line) + b"\n")
        self._size = os.fstat(self._file.fileno()).st_size
        self.states[number] = self._state_of(number, result)

    def sync(self) -> None:
        for file in filter(None, (self._file, self._retried)):
            os.fsync(file.fileno())

    def finish(self) -> None:
        """Leaves the output on the disk, with the latest result of each line."""
        self._check_untouched()
        self.sync()
        self._merge()

    def _check_untouched(self) -> None:
        """Results that go to a file which was deleted or replaced would be counted, and lost."""
        about = os.fstat(self._file.fileno())
        with suppress(FileNotFoundError):
            if os.path.samestat(about, self._path.stat()) and about.st_size == self._size:
                return
        raise BatchError(f"{self._name} was moved, removed or changed while the job ran")

    def _merge(self) -> None:
        """Puts the new results of lines that were sent again in place of the old ones."""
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
        self._retried_path.unlink(missing_ok=True)
        self._close()
        self._file, self._retried = merged, None

    def _open_locked(self, path: Path) -> IO[bytes]:
        file = path.open("a+b", buffering=0)
        with suppress(BlockingIOError, FileNotFoundError):
            self._lock(file)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # and not just replaced
                return file
        file.close()
        raise BatchError(f"another run is writing {self._name}")

    def _lock(self, file: IO[bytes]) -> None:
        """Raises BlockingIOError if another run has the output."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            if self._lock_file is None:
                self._lock_file = LockFile(self._path.with_name(f"{self._path.name}.lock"))

    def _copy_mode(self, file: IO[bytes]) -> None:
        os.fchmod(file.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))

    def _read(self, file: IO[bytes], name: Path) -> Iterator[tuple[int, State, bytes]]:
        """Drops a last line that a crash left unfinished."""
        with open(file.fileno(), "rb", closefd=False) as lines:
            offset = lines.seek(0)
            for line_number, line in enumerate(lines, 1):
                stored = _parse(line)
                is_whole = line.endswith(b"\n")
                written = line.rstrip(b"\0")  # as a file may end after a power cut
                if not (stored or is_whole) and _OPENING.startswith(written[: len(_OPENING)]):
                    file.truncate(offset)
                    return
                try:
                    if line.strip():
                        yield *self._identify(stored), line.rstrip() + b"\n"
                except ValueError as cause:
                    problem = f"{name} is not this job's output: its line {line_number} {cause}"
                    raise BatchError(f"{problem}. Name another, or remove it") from None
                offset += len(line)
                if not is_whole:
                    _append(file, b"\n")
                    return

    def _identify(self, stored: _Stored | None) -> tuple[int, State]:
        if stored is None:
            raise ValueError("is no result")
        if (number := self._job.find(stored.custom_id)) is None:
            raise ValueError("has a custom_id that the input lacks")
        if stored.id.startswith(f"{_ID}{self._job.digests[number]:016x}"):
            return number, self._state_of(number, stored)
        if stored.error and stored.id.startswith(_ID):
            return number, State.OUTDATED
        if stored.id.startswith(f"{_ID}{self._job.earlier_digest(number):016x}"):
            return number, self._state_of(number, stored)
        raise ValueError("answers a request that differs from the input's, in its text or media")

    def _state_of(self, number: int, result: Result | _Stored) -> State:
        if result.error:
            return State.FAILED
        # A stored success is judged again, since earlier releases took any status 200 for one.
        body = (result.response or {}).get("body")
        verdict = judge(self._job.expectations[number], 200, body)
        if verdict.error:
            return State.FALSE_SUCCESS
        return State.AT_TOKEN_LIMIT if verdict.reached_token_limit else State.SUCCEEDED


def _append(file: IO[bytes], line: bytes) -> None:
    """All of it, or on a full disk none."""
    size, rest = file.seek(0, os.SEEK_END), memoryview(line)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        file.truncate(size)
        raise
