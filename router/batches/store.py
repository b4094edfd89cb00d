"""Each client's files and batches, in memory and on the disk, and the limits on them.

A change is on the disk before it is in memory, so whatever a client has been told survives a
crash. The disk is only ever touched from a thread. A method that changes it may raise OSError.
"""

import asyncio
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from errno import ENOSPC
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from ..config.settings import MIB
from ..http.errors import Refusal
from .folder import Folder, Unusable, sync
from .records import FILE_PREFIX, KEPT_FOR, Batch, File, new_id, now

log = logging.getLogger(__name__)

LARGEST_FILE = 10 * 1024 * MIB
MOST_FILES = 10_000  # of one client
MOST_UNFINISHED = 1_000  # batches of one client
MOST_ENDED = 10_000  # batches of one client that are still listed


@dataclass(eq=False)
class Upload:
    """A file that is still arriving."""

    id: str
    client: str
    contents: BinaryIO
    size: int = 0
    reserved: int = 0  # bytes of its client's quota


class BatchStore:
    """It is empty until `open` has succeeded."""

    folder: Folder

    def __init__(self, path: Path, quota_mb: float) -> None:
        self.path = path
        self.is_open = False
        self.fault = ""  # why it is not
        # These are by client and then by id, so a lookup cannot find another client's.
        self.files = defaultdict[str, dict[str, File]](dict)
        self.batches = defaultdict[str, dict[str, Batch]](dict)
        self.unfinished: dict[str, Batch] = {}  # the oldest first
        self._quota = int(quota_mb * MIB)
        self._uploads: set[Upload] = set()
        self._changing = asyncio.Lock()

    async def open(self) -> bool:
        """Tries to own the folder, unless it does already. It logs each new cause of failure."""
        if self.is_open:
            return True
        async with self._changing:
            try:
                if not self.is_open:
                    await self._load()
            except (Unusable, OSError) as error:
                fault = (isinstance(error, OSError) and error.strerror) or str(error)
                if fault != self.fault:
                    log.warning("The Batch API waits for --batch-dir %s: %s", self.path, fault)
                self.fault = fault
        return self.is_open

    def close(self) -> None:
        if self.is_open:
            self.folder.close()

    @asynccontextmanager
    async def receiving(self, client: str, expected: int) -> AsyncIterator[Upload]:
        """Refuses at once a file of that size which cannot fit. An upload not kept is removed."""
        file_id = new_id(FILE_PREFIX)
        async with self._changing:
            self._require_room(client, expected)
            if len(self.files[client]) >= MOST_FILES:
                raise _over_quota(f"This key has {MOST_FILES:,} files. Delete some.")
            if expected > (await asyncio.to_thread(shutil.disk_usage, self.path)).free:
                raise OSError(ENOSPC, os.strerror(ENOSPC))
            contents = await asyncio.to_thread(self.folder.create_contents, file_id)
            upload = Upload(file_id, client, contents, reserved=expected)
            self._uploads.add(upload)
        try:
            yield upload
        finally:
            self._uploads.remove(upload)
            with suppress(OSError):  # Closing writes what is left, which a full disk refuses.
                await asyncio.to_thread(contents.close)
            if file_id not in self.files[client]:
                await asyncio.to_thread(self.folder.contents_of(file_id).unlink, missing_ok=True)

    async def append(self, upload: Upload, chunk: bytes) -> None:
        upload.size += len(chunk)
        check_file_size(upload.size)
        if upload.size > upload.reserved:  # Its client did not state a length.
            self._require_room(upload.client, upload.size - upload.reserved)
            upload.reserved = upload.size
        await asyncio.to_thread(upload.contents.write, chunk)

    async def keep(self, upload: Upload, filename: str, kept_for: int) -> File:
        await asyncio.to_thread(sync, upload.contents)
        file = File(
            id=upload.id,
            client=upload.client,
            filename=filename,
            purpose="batch",
            bytes=upload.size,
            created_at=(created_at := now()),
            expires_at=created_at + kept_for,
        )
        async with self._changing:
            await asyncio.to_thread(self.folder.write_record, file)
            self.files[file.client][file.id] = file
            upload.reserved = 0
        return file

    async def delete(self, file: File) -> None:
        """A batch that still reads the file keeps its contents until it stops."""
        async with self._changing:
            await asyncio.to_thread(self.folder.remove_record, file)
            self.files[file.client].pop(file.id, None)
            await self._remove_if_unused(file.client, file.id)

    async def add(self, batch: Batch) -> None:
        async with self._changing:
            self.find_file(batch.client, batch.input_file_id)  # It may just have been deleted.
            self._require_room(batch.client, 0)
            if len(self._unfinished_of(batch.client)) >= MOST_UNFINISHED:
                message = f"This key has {MOST_UNFINISHED:,} unfinished batches. Wait for some."
                raise Refusal(429, "too_many_batches", message, {"Retry-After": "60"})
            await asyncio.to_thread(self.folder.write_record, batch)
            self._remember(batch)

    async def cancel(self, batch: Batch) -> None:
        """Does nothing to a batch that has ended. It works on a full disk."""
        async with self._changing:
            if not (batch.ended_at or batch.cancelling_at):
                await asyncio.to_thread(self.folder.mark_cancelled, batch)
                batch.cancelling_at = now()
                await self._remove_if_unused(batch.client, batch.input_file_id)

    async def save(self, batch: Batch) -> None:
        """Does nothing to a batch that has ended."""
        async with self._changing:
            if not batch.ended_at:
                await self._change(batch, {})

    async def finish(self, batch: Batch, **changes: Any) -> None:
        """Makes files of its output and errors, and ends it with those changes."""
        paths = self.folder.paths_of(batch)
        async with self._changing:
            output = await asyncio.to_thread(self._publish, batch, Path(paths.output), "output")
            errors = await asyncio.to_thread(self._publish, batch, Path(paths.errors), "error")
            ids = {"output_file_id": output and output.id, "error_file_id": errors and errors.id}
            await self._change(batch, changes | ids)
            for file in filter(None, (output, errors)):
                self.files[batch.client][file.id] = file
            del self.unfinished[batch.id]

    async def tidy(self) -> None:
        """Removes what has expired, and whatever a crash or a batch that ended has left behind."""
        async with self._changing:
            time = now()
            for files in self.files.values():
                for file in [each for each in files.values() if each.expires_at <= time]:
                    del files[file.id]
            for batches in self.batches.values():
                ended = [each for each in batches.values() if each.ended_at]
                ended.sort(key=lambda each: each.ended_at or time, reverse=True)
                for place, batch in enumerate(ended):
                    if place >= MOST_ENDED or (batch.ended_at or time) + KEPT_FOR <= time:
                        del batches[batch.id]
            records = set().union(*self.files.values(), *self.batches.values())
            contents = set().union(*self.files.values(), self.unfinished)
            contents.update(*map(self._inputs_in_use, self.batches))
            contents.update(upload.id for upload in self._uploads)
            await asyncio.to_thread(self.folder.remove_all_but, records, contents)

    def find_file(self, client: str, file_id: str) -> File:
        if file := self.files[client].get(file_id):
            return file
        raise Refusal(404, "file_not_found", "This key has no file with that id.")

    def find_batch(self, client: str, batch_id: str) -> Batch:
        if batch := self.batches[client].get(batch_id):
            return batch
        raise Refusal(404, "batch_not_found", "This key has no batch with that id.")

    async def _load(self) -> None:
        folder = await asyncio.to_thread(Folder, self.path)
        try:
            batches = await asyncio.to_thread(folder.read_batches)
            files = await asyncio.to_thread(list[File], folder.read_records(FILE_PREFIX, File))
        except BaseException:
            folder.close()
            raise
        for batch in batches:
            self._remember(batch)
        for file in files:
            # A crash came before that batch's own record, so the batch will make its files again.
            if file.batch_id not in self.unfinished:
                self.files[file.client][file.id] = file
        self.folder = folder
        self.is_open = True
        self.fault = ""

    def _remember(self, batch: Batch) -> None:
        self.batches[batch.client][batch.id] = batch
        if not batch.ended_at:
            self.unfinished[batch.id] = batch

    async def _change(self, batch: Batch, changes: dict[str, Any]) -> None:
        await asyncio.to_thread(self.folder.write_record, replace(batch, **changes))
        for name, value in changes.items():
            setattr(batch, name, value)

    def _publish(self, batch: Batch, path: Path, kind: str) -> File | None:
        """As at OpenAI, a batch with no line of one kind has no file for it."""
        if not (path.exists() and (size := path.stat().st_size)):
            return None
        file = File(
            id=new_id(FILE_PREFIX),
            client=batch.client,
            filename=f"{batch.id}_{kind}.jsonl",
            purpose="batch_output",
            bytes=size,
            created_at=(created_at := now()),
            expires_at=created_at + batch.outputs_kept_for,
            batch_id=batch.id,
        )
        path.rename(self.folder.contents_of(file.id))
        self.folder.write_record(file)
        return file

    def _unfinished_of(self, client: str) -> list[Batch]:
        return [batch for batch in self.unfinished.values() if batch.client == client]

    def _inputs_in_use(self, client: str) -> dict[str, int]:
        """Returns their sizes by id. A batch that is being cancelled reads its input no more."""
        batches = (each for each in self._unfinished_of(client) if not each.cancelling_at)
        return {batch.input_file_id: batch.input_bytes for batch in batches}

    async def _remove_if_unused(self, client: str, file_id: str) -> None:
        if file_id not in self.files[client] and file_id not in self._inputs_in_use(client):
            await asyncio.to_thread(self.folder.contents_of(file_id).unlink, missing_ok=True)

    def _require_room(self, client: str, more: int) -> None:
        sizes = self._inputs_in_use(client)
        sizes |= {file.id: file.bytes for file in self.files[client].values()}
        arriving = sum(upload.reserved for upload in self._uploads if upload.client == client)
        if sum(sizes.values()) + arriving + more > self._quota:
            limit = f"{self._quota / MIB:g} MiB"
            raise _over_quota(f"This key's files may have {limit} in all. Delete some.")


def check_file_size(size: int) -> None:
    if size > LARGEST_FILE:
        message = f"A file may have {LARGEST_FILE >> 30} GiB. Split it, and make several batches."
        raise Refusal(413, "file_too_large", message)


def _over_quota(message: str) -> Refusal:
    return Refusal(413, "storage_quota_exceeded", message)
