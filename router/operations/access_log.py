"""One line of JSON for each request. It holds digests, never content."""

import asyncio
import json
import logging
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ..config.errors import SettingsError
from ..fleet.supervisor import supervise
from ..forwarding.exchange import Exchange
from ..forwarding.observer import Observer
from ..media.blocks import Block
from ..media.hints import RoutingHints

log = logging.getLogger(__name__)

FORMAT = 1
_WRITE_EVERY = 0.25
_MOST_HELD = 64 * 2**20  # characters
_LONGEST_TEXT = 200


class AccessLog(Observer):
    """Writes from a thread, so that a slow disk holds up no request."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: list[str] = []
        self._held = self._lost = 0
        self._closing = asyncio.Event()

    async def __aenter__(self) -> Self:
        try:
            self._append("")
        except OSError as error:
            raise SettingsError(
                f"--access-log: cannot write {self._path}: {error.strerror}"
            ) from None
        self._writer = supervise("access log", self._keep_writing)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing.set()
        await self._writer
        await self._write()

    def on_finish(self, exchange: Exchange) -> None:
        if self._held > _MOST_HELD:
            self._lost += 1
            return
        self._lines.append(line := json.dumps(_entry(exchange), separators=(",", ":")) + "\n")
        self._held += len(line)

    async def _keep_writing(self) -> None:
        while not self._closing.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _WRITE_EVERY)
            await self._write()

    async def _write(self) -> None:
        lines, self._lines, self._held = self._lines, [], 0
        if not lines:
            return
        try:
            await asyncio.to_thread(self._append, "".join(lines))
        except OSError as error:
            if not self._lost:
                log.error("Cannot write the access log: %s", error.strerror)
            self._lost += len(lines)
        else:
            if self._lost:
                log.warning("The access log lacks %d requests", self._lost)
            self._lost = 0

    def _append(self, text: str) -> None:
        """Opening the file anew each time lets it be rotated with no signal."""
        if str(self._path) == "-":
            sys.stdout.write(text)
            sys.stdout.flush()
        else:
            with self._path.open("a") as file:
                file.write(text)


def _entry(exchange: Exchange) -> dict[str, Any]:
    hints, age, first_byte = (
        exchange.hints or RoutingHints(),
        exchange.age,
        exchange.first_byte_after,
    )
    is_placed_by_text = hints.is_follow_up or not hints.media
    keys = {
        "uuid": hints.uuid,
        "session": hints.session,
        "cache_key": hints.cache_key,
        "opening_text": hints.opening_text if is_placed_by_text else None,
    }
    return {
        "limpet_log": FORMAT,
        "time": round(time.time() - age, 3),
        "id": exchange.id[:_LONGEST_TEXT],
        "client": exchange.client.name,
        "priority": exchange.priority,
        "route": exchange.route,
        "model": hints.model and hints.model[:_LONGEST_TEXT],
        "media": list(map(_hex, hints.media)),
        "engine": exchange.engine or None,
        "reason": exchange.reason or None,
        "status": exchange.status,
        "queued_seconds": round(exchange.queued_for, 4),
        "first_byte_seconds": first_byte and round(first_byte, 4),
        "seconds": round(age, 4),
        "keys": {name: _hex(key) for name, key in keys.items() if key is not None},
        "opening_media": sorted(map(_hex, hints.opening_media)) if hints.is_follow_up else None,
        "blocks": list(map(_block, hints.blocks)),
        "opening_blocks": [hints.opening_blocks.start, hints.opening_blocks.stop],
        "stream": hints.is_streamed,
        "prompt_tokens": exchange.usage and exchange.usage.prompt,
        "cached_tokens": exchange.usage and exchange.usage.cached,
        "output_tokens": exchange.usage and exchange.usage.output,
    }


def _block(block: Block) -> str:
    text = f"{block.key:016x}:{block.kind:d}:{block.tokens}"
    return text if block.media is None else f"{text}:{block.media:016x}"


def _hex(key: int) -> str:
    return f"{key:016x}"
