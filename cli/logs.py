"""Applies `--log-level`, and queues output so that a full pipe never blocks the router."""

import atexit
import io
import logging
import sys
from functools import partial
from typing import Any, TextIO

from pydantic import BaseModel

from limpet.router.config.settings import LogLevel
from limpet.router.telemetry.log_writer import LogName, LogWriter, unbuffered
from limpet.tools.sources import Given

_MAX_QUEUED_BYTES = 4 * 2**20


class LogSettings(BaseModel):
    """The router's option for logging, which an engine's command takes too."""

    log_level: LogLevel = "info"


def set_log_level(given: Given) -> None:
    """Libraries never go below warnings, since their debug lines may quote prompts or keys."""
    if given.source("log_level"):
        level = logging.getLevelNamesMapping()[given.parse(LogSettings).log_level.upper()]
        logging.getLogger("limpet").setLevel(level)
        logging.getLogger().setLevel(max(level, logging.WARNING))


def never_block_on_stderr() -> None:
    """Replaces stderr with a queued stream for good, so that a fatal error cannot block either."""
    blocking = sys.__stderr__
    if blocking is None or blocking is not sys.stderr:
        return  # stderr is closed, or the caller has already replaced it
    sys.stderr = queued("stderr", sys.stderr)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is blocking:
            handler.setStream(sys.stderr)


def queued(name: LogName, stream: TextIO) -> TextIO:
    """Returns a stream that a thread copies to `stream`. If its queue is full, text is dropped."""
    writer = LogWriter(name, partial(unbuffered, stream), most_held=_MAX_QUEUED_BYTES)
    writer.start()
    atexit.register(writer.close)

    class Queue(io.RawIOBase):
        """Adapts the LogWriter to the raw file that TextIOWrapper needs."""

        name = stream.name

        def writable(self) -> bool:
            return True

        def isatty(self) -> bool:
            return stream.isatty()

        def write(self, data: Any) -> int:
            writer.put(bytes(data))
            return len(data)

    return io.TextIOWrapper(Queue(), stream.encoding, stream.errors, line_buffering=True)
