"""Writes a line of JSON for each request. A line holds digests, and never the content."""

import asyncio
import io
import json
import logging
import sys
import time
from concurrent import futures
from pathlib import Path
from typing import Any, Self

from ..config.errors import SettingsError
from ..media.blocks import Block
from ..media.hints import RoutingHints
from ..scheduler.record import Attempt, Observer, Request
from .log_writer import LogWriter, unbuffered

log = logging.getLogger(__name__)

FORMAT = 1
_WRITE_EVERY = 0.25  # seconds
_OPEN_TIMEOUT = 1  # seconds
_MOST_HELD = 64 * 2**20  # bytes of lines that wait to be written
_LONGEST_TEXT = 200

_encode = json.JSONEncoder(separators=(",", ":")).encode


class AccessLog(Observer):
    """Queues a line as each request ends. A blocked file holds up no request, start or exit."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = LogWriter(
            "access", self._open, most_held=_MOST_HELD, gather_for=_WRITE_EVERY, unit="requests"
        )

    async def __aenter__(self) -> Self:
        opened = self._writer.start()
        await asyncio.to_thread(futures.wait, [opened], _OPEN_TIMEOUT)
        if not opened.done():
            log.warning("The access log's lines must wait until %s opens", self._path)
        elif isinstance(error := opened.exception(), OSError):
            await self.__aexit__()
            raise SettingsError(f"--access-log: cannot write {self._path}: {error.strerror}")
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._writer.close)

    def on_finish(self, request: Request) -> None:
        self._writer.put(_encode(_entry(request)).encode() + b"\n")

    def _open(self) -> io.RawIOBase:
        return unbuffered(sys.stdout) if str(self._path) == "-" else io.FileIO(self._path, "a")


def _entry(request: Request) -> dict[str, Any]:
    hints = request.hints or RoutingHints()
    age = request.age
    headers = request.headers_at and request.headers_at - request.arrived
    first_byte = request.first_byte_after
    is_placed_by_text = hints.is_follow_up or not hints.media
    keys = {
        "uuid": hints.uuid,
        "session": hints.session,
        "cache_key": hints.cache_key,
        "start": hints.start,
        "opening_text": hints.opening_text if is_placed_by_text else None,
    }
    return {
        "limpet_log": FORMAT,
        "time": round(time.time() - age, 3),
        "id": request.id[:_LONGEST_TEXT],
        "client": request.client.name,
        "priority": request.priority,
        "route": request.route,
        "model": hints.model and hints.model[:_LONGEST_TEXT],
        "media": list(map(_hex, hints.media)),
        "engine": request.engine or None,
        "reason": request.reason or None,
        "status": request.status,
        "queued_seconds": round(request.queued_for, 4),
        "headers_seconds": headers and round(headers, 4),
        "first_byte_seconds": first_byte and round(first_byte, 4),
        "seconds": round(age, 4),
        "attempts": [_attempt(each, request.arrived) for each in request.attempts],
        "keys": {name: _hex(key) for name, key in keys.items() if key is not None},
        "opening_media": sorted(map(_hex, hints.opening_media)) if hints.is_follow_up else None,
        "blocks": list(map(describe_block, hints.blocks)),
        "opening_blocks": [hints.opening_blocks.start, hints.opening_blocks.stop],
        "stream": hints.is_streamed,
        "prompt_tokens": request.usage and request.usage.prompt,
        "cached_tokens": request.usage and request.usage.cached,
        "output_tokens": request.usage and request.usage.output,
        "files_not_sent": request.files_not_sent,
        "bytes_not_sent": request.bytes_not_sent,
        "name_misses": request.name_misses,
    }


def _attempt(attempt: Attempt, arrived: float) -> dict[str, Any]:
    gauges = attempt.gauges
    return {
        "engine": attempt.engine.name,
        "reason": attempt.reason,
        "sent_seconds": round(attempt.sent - arrived, 4),
        "retry_cause": attempt.retry_cause,
        "in_flight": attempt.in_flight,
        "running": gauges and gauges.running,
        "waiting": gauges and gauges.waiting,
        "kv_usage": gauges and gauges.kv_usage and round(gauges.kv_usage, 3),
        "kv_tokens": gauges and gauges.kv_tokens,
    }


def describe_block(block: Block) -> str:
    text = f"{block.key:016x}:{block.kind:d}:{block.tokens}"
    return text if block.media is None else f"{text}:{block.media:016x}"


def _hex(key: int) -> str:
    return f"{key:016x}"
