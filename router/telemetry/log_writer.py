"""Writes a log from a thread, so that a blocked file or pipe never stalls the event loop."""

import io
import logging
import os
import select
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, TextIO, get_args

log = logging.getLogger(__name__)

LogName = Literal["access", "stderr", "stdout"]

# These counts are global, since stdout and stderr belong to the process and not to one router.
dropped_lines: dict[LogName, int] = dict.fromkeys(get_args(LogName), 0)

_CLOSE_TIMEOUT = 2  # seconds


class LogWriter:
    """Queues up to `most_held` bytes of lines for a thread to write. It drops and counts any more.

    Only that thread touches the file, since even opening one can block for good. It is a daemon,
    so it cannot keep the process from exiting, as an executor's thread would.
    """

    def __init__(
        self,
        name: LogName,
        open_file: Callable[[], io.RawIOBase],
        *,
        most_held: int,
        gather_for: float = 0,
        unit: str = "lines",
    ) -> None:
        self._opened: Future[None] = Future()
        self._name = name
        self._unit = unit  # what the warning about lost lines calls them
        self._open_file = open_file
        self._most_held = most_held
        self._gather_for = gather_for  # seconds to wait for more lines before a write
        self._file: io.RawIOBase | None = None
        self._changed = threading.Condition()
        self._queue = bytearray()
        self._lines_in_write = 0
        self._unreported = 0  # lines dropped since the last warning
        self._is_closing = False
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name=f"{name} log", daemon=True)

    def start(self) -> Future[None]:
        """Starts the thread, and returns the outcome of its first try to open the file."""
        self._thread.start()
        return self._opened

    def put(self, lines: bytes) -> None:
        with self._changed:
            if len(self._queue) > self._most_held:
                self._drop(lines.count(b"\n"))
                return
            if not self._queue:
                self._changed.notify()
            self._queue += lines

    def close(self) -> None:
        """Waits a short while for the last lines to get out."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(_CLOSE_TIMEOUT)
        with self._changed:
            self._drop(self._lines_in_write + self._queue.count(b"\n"))
            self._queue.clear()
        self._report_gap()

    def _run(self) -> None:
        try:
            self._append(bytearray())
            self._opened.set_result(None)
        except OSError as error:
            self._opened.set_exception(error)
        while batch := self._next_batch():
            self._write(batch)
        self._close_file()

    def _next_batch(self) -> bytearray:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closing)
            self._changed.wait_for(lambda: self._is_closing, self._gather_for)
            batch = self._queue
            self._queue = bytearray()
            self._lines_in_write = batch.count(b"\n")
            return batch

    def _write(self, batch: bytearray) -> None:
        try:
            self._append(batch)
        except OSError as error:
            self._drop(batch.count(b"\n"))
            if not self._is_failing:
                log.error("Cannot write the %s log: %s", self._name, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False
            if len(self._queue) < self._most_held / 2:  # The warning may go into this same queue.
                self._report_gap()
        self._lines_in_write = 0

    def _append(self, batch: bytearray) -> None:
        """A file is opened anew each time, so that it can be rotated with no signal.

        A pipe stays open, since its reader would take a close for the end.
        """
        self._file = self._file or self._open_file()
        try:
            _write_whole_lines(self._file, batch)
        except OSError:
            self._close_file()
            raise
        if self._file.seekable():
            self._close_file()

    def _close_file(self) -> None:
        file = self._file
        self._file = None
        if file:
            file.close()

    def _drop(self, lines: int) -> None:
        with self._changed:
            self._unreported += lines
            dropped_lines[self._name] += lines

    def _report_gap(self) -> None:
        with self._changed:
            lost = self._unreported
            self._unreported = 0
        if lost:
            log.warning("The %s log lacks %d %s", self._name, lost, self._unit)


def unbuffered(stream: TextIO) -> io.RawIOBase:
    """Bypasses a stream's buffer, as Python aborts at exit if a blocked thread holds its lock."""
    try:
        return io.FileIO(stream.fileno(), "w", closefd=False)
    except io.UnsupportedOperation:
        return _Redirected(stream)


class _Redirected(io.RawIOBase):
    """A standard stream that the program around the router has replaced with one in memory."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, data: Any) -> int:
        self._stream.write(data.decode())
        return len(data)


def _write_whole_lines(file: io.RawIOBase, batch: bytearray) -> None:
    """Removes from `batch` the lines that it writes. If the disk fills, it erases a half line."""
    written = 0
    try:
        while written < len(batch):
            more = file.write(batch[written:])
            if more is None:  # A non-blocking pipe is full, so wait until it has room.
                select.select([], [file], [])
            written += more or 0
    finally:
        whole = batch.rfind(b"\n", 0, written) + 1
        if whole < written < len(batch):
            with suppress(OSError):
                file.truncate(file.seek(whole - written, os.SEEK_CUR))
        del batch[:whole]
