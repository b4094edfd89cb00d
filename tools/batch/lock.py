"""Keeps two runs from writing one output, on a disk that has no `flock`."""

import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

_BEATS = 10  # that a holder makes in the time that a newcomer watches for one


class LockFile:
    """A file that its holder rewrites all the time, so that one which a crash left is known.

    No clocks or process ids are compared, so it also works between machines.
    """

    def __init__(self, path: Path, stale_after: float = 5) -> None:
        """Raises BlockingIOError if another run holds it, as `flock` does."""
        self._path = path
        self._interval = stale_after / _BEATS
        if self._is_stale():
            path.unlink(missing_ok=True)
        try:
            self._file = path.open("xb", buffering=0)
        except FileExistsError:
            raise BlockingIOError from None
        self._is_released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def release(self) -> None:
        self._is_released.set()
        self._heart.join()
        with self._file, suppress(OSError):
            # Another run has taken it over if this one was suspended for long.
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                self._path.unlink()

    def _is_stale(self) -> bool:
        with suppress(FileNotFoundError):
            first = self._path.read_bytes()
            for _ in range(_BEATS):
                time.sleep(self._interval)
                if self._path.read_bytes() != first:
                    return False
            return True
        return False

    def _beat(self) -> None:
        while not self._is_released.wait(self._interval):
            with suppress(OSError):  # A full disk stops the job at its next result.
                os.pwrite(self._file.fileno(), secrets.token_hex(8).encode(), 0)
                os.fsync(self._file.fileno())
