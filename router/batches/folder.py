"""The layout of `--batch-dir`, and how it is changed so that a crash loses nothing.

Each file and each batch has a record, `ID.json`, which is replaced by a rename. Whatever else
belongs to it has a name that begins with that id. Contents reach the disk before the record that
names them, so contents with no record were never acknowledged, and can be removed.

Every method blocks, and may raise OSError.
"""

import fcntl
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from .records import BATCH_PREFIX, FILE_PREFIX, Batch, File, Paths

Record = TypeVar("Record", File, Batch)

FORMAT = "1"
# The folder may also hold the operator's own files, which are never touched.
_OURS = re.compile(rf"((?:{FILE_PREFIX}|{BATCH_PREFIX})[0-9a-f]{{32}})(\..+)")
_RECORD = ".json"
_CANCELLED = ".cancelled"


class Unusable(Exception):
    """This router cannot own the folder. The text says why."""


class Folder:
    """Holds the folder's lock from when it is made until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A job's process inherits this, so the lock lasts until the router's last job has ended.
        self.lock = open(path / "limpet.lock", "ab", opener=_private)  # noqa: SIM115
        try:
            self._take_lock()
            self._check_format()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.lock.close()

    def contents_of(self, file_id: str) -> Path:
        return self.path / f"{file_id}.jsonl"

    def paths_of(self, batch: Batch) -> Paths:
        own = (self.path / f"{batch.id}.{name}.jsonl" for name in ("results", "output", "errors"))
        return Paths(str(self.contents_of(batch.input_file_id)), *map(str, own))

    def create_contents(self, file_id: str) -> BinaryIO:
        return open(self.contents_of(file_id), "xb", opener=_private)

    def read_records(self, prefix: str, kind: type[Record]) -> Iterator[Record]:
        """Yields the oldest first."""
        for path in sorted(self.path.glob(f"{prefix}*{_RECORD}")):
            if _OURS.fullmatch(path.name):
                try:
                    yield msgspec.json.decode(path.read_bytes(), type=kind)
                except msgspec.DecodeError:
                    raise Unusable(f"its {path.name} is damaged. Restore or remove that") from None

    def write_record(self, record: File | Batch) -> None:
        self._replace(record.id + _RECORD, msgspec.json.encode(record))

    def mark_cancelled(self, batch: Batch) -> None:
        """The mark is an empty file, which fits on a disk that has no room for a new record."""
        (self.path / (batch.id + _CANCELLED)).touch(0o600)
        self._sync()

    def read_batches(self) -> list[Batch]:
        batches = list(self.read_records(BATCH_PREFIX, Batch))
        for batch in batches:
            mark = self.path / (batch.id + _CANCELLED)
            if not (batch.ended_at or batch.cancelling_at) and mark.exists():
                batch.cancelling_at = int(mark.stat().st_mtime)
        return batches

    def remove_record(self, record: File | Batch) -> None:
        """This needs no free space, so a client can make room on a full disk."""
        (self.path / (record.id + _RECORD)).unlink(missing_ok=True)
        self._sync()

    def remove_all_but(self, records: Container[str], contents: Container[str]) -> None:
        """Keeps the records that have those ids, and the contents that have these."""
        for name in os.listdir(self.path):
            found = _OURS.fullmatch(name)
            if found and found[1] not in (records if found[2] == _RECORD else contents):
                (self.path / name).unlink(missing_ok=True)

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unusable("another router owns it") from None
        except OSError:
            raise Unusable("its disk has no file locks. Name a folder on another disk") from None

    def _check_format(self) -> None:
        path = self.path / "limpet.format"
        if not path.exists():
            self._replace(path.name, f"{FORMAT}\n".encode())
        elif path.read_bytes().strip() != FORMAT.encode():
            raise Unusable("a later version of Limpet wrote it. Upgrade, or name another folder")

    def _replace(self, name: str, content: bytes) -> None:
        draft = self.path / f"{name}.draft"
        with open(draft, "wb", opener=_private) as file:
            file.write(content)
            sync(file)
        draft.replace(self.path / name)
        self._sync()

    def _sync(self) -> None:
        """Without this, a power cut could undo a rename or a removal."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
