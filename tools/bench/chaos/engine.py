"""A stand-in for vLLM, run as a process. It falls sick as the lines on its standard input say."""

import asyncio
import os
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import cast

import httptools
import uvloop

from limpet.router.http.headers import PROBE_ID

from .answers import CACHE_MISS, DISGUISED_MISS, Script, answer_to, end_of_first_token, error_for
from .arrivals import Arrivals
from .processor_cache import ProcessorCache

_WHOLE = b"HTTP/1.1 %d \r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
_STREAM = b"HTTP/1.1 200 \r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_CHUNK, _LAST_CHUNK = b"%x\r\n%b\r\n", b"0\r\n\r\n"
_MODELS = b'{"object":"list","data":[{"id":"stand-in","object":"model","owned_by":"vllm"}]}'
_METRICS = b"vllm:num_requests_running %d\nvllm:num_requests_waiting 0\n"
# A large body takes this long to reach the cache, so that copies which follow it come too soon.
_LARGE_BODY = 64 * 1024
_DECODING_SECONDS = 0.03


class Condition(StrEnum):
    """How an engine behaves. Only `SLOW_PROBES` shows in `/health`."""

    WELL = "well"
    HANGS = "hangs"
    CUTS = "cuts streams after one token"
    NOT_FOUND = "answers 404"
    BUSY = "answers 429"
    FAILS = "answers 500"
    SLOW_PROBES = "streams, but answers no probe"


_STATUSES = {Condition.NOT_FOUND: 404, Condition.BUSY: 429, Condition.FAILS: 500}


class Engine:
    """What an engine's connections share. It takes up held work when its condition changes."""

    def __init__(self, arrivals: Arrivals) -> None:
        self.arrivals = arrivals
        self.cache = ProcessorCache()
        self.condition = Condition.WELL
        self.running: set[_Connection] = set()
        self.held: dict[_Connection, Callable[[], None]] = {}

    def become(self, condition: Condition) -> None:
        self.condition = condition
        held, self.held = self.held, {}
        for resume in held.values():
            resume()


class _Connection(asyncio.Protocol):
    """Answers one request at a time, with no task, since a run sends a million."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._later = asyncio.get_running_loop().call_later
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._id = b""
        self._parts: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._engine.running.discard(self)
        self._engine.held.pop(self, None)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-request-id":
            self._id = value

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)

    def on_message_complete(self) -> None:
        path, body = self._path, b"".join(self._parts)
        self._path, self._parts = b"", []
        if not body:
            self._answer_get(path)
            return
        if self._id == PROBE_ID.encode():
            self._answer_probe(body)
        elif len(body) > _LARGE_BODY:
            self._later(_DECODING_SECONDS, self._take_up, body)
        else:
            self._take_up(body)

    def _take_up(self, body: bytes) -> None:
        script = Script.of(body)
        try:
            body = self._engine.cache.restore(body)
        except KeyError:
            self._refuse_miss(script)
            return
        if not self._id.endswith(b"-trial"):  # No client gets the answer to a trial.
            self._engine.arrivals.add(script.number)
        self._answer(script, answer_to(script, body))

    def _refuse_miss(self, script: Script) -> None:
        """vLLM mostly answers a miss with a 400, but sometimes with a 500 or an error event."""
        if script.number % 4:
            self._send_whole(400, error_for(script, 400, CACHE_MISS))
        elif script.is_streamed and script.number % 8:
            events = b"data: %b\n\ndata: [DONE]\n\n" % error_for(script, 500, DISGUISED_MISS)
            self._send(_STREAM + _CHUNK % (len(events), events) + _LAST_CHUNK)
        else:
            self._send_whole(500, error_for(script, 500, DISGUISED_MISS))

    def _answer_probe(self, body: bytes) -> None:
        """A router asks whether the engine works, or whether it refuses an unknown name."""
        script = Script(0, is_streamed=True)
        if b'"uuid"' in body and self._engine.condition not in _STATUSES:
            self._send_whole(400, error_for(script, 400, CACHE_MISS))
        else:
            self._answer(script, answer_to(script, script.opening()))

    def _answer_get(self, path: bytes) -> None:
        engine = self._engine
        if engine.condition is Condition.SLOW_PROBES:
            engine.held[self] = lambda: self._answer_get(path)
            return
        pages = {b"/v1/models": _MODELS, b"/metrics": _METRICS % len(engine.running)}
        self._send_whole(200, pages.get(path, b"{}"))

    def _answer(self, script: Script, answer: bytes) -> None:
        if self._transport.is_closing():
            return
        self._engine.running.add(self)
        condition, pause = self._engine.condition, script.pause_ms / 1000
        if condition is Condition.HANGS:
            self._engine.held[self] = lambda: self._answer(script, answer)
        elif status := _STATUSES.get(condition):
            self._send_whole(status, error_for(script, status))
        elif condition is Condition.CUTS:
            if script.is_streamed:
                start = answer[: end_of_first_token(answer)]
                self._send(_STREAM + _CHUNK % (len(start), start))
            self._transport.close()
        elif script.is_streamed:
            # Writes of one size end inside events, which a router must put together again.
            size = -(-len(answer) // script.writes)
            self._later(pause, self._stream, _STREAM, memoryview(answer), size, pause)
        else:
            self._later(pause, self._send_whole, 200, answer)

    def _stream(self, head: bytes, rest: memoryview, size: int, pause: float) -> None:
        piece, rest = rest[:size], rest[size:]
        self._send(head + _CHUNK % (len(piece), piece) + (b"" if rest else _LAST_CHUNK))
        if rest and not self._transport.is_closing():
            self._later(pause, self._stream, b"", rest, size, pause)
        else:
            self._engine.running.discard(self)

    def _send_whole(self, status: int, body: bytes) -> None:
        self._engine.running.discard(self)
        self._send(_WHOLE % (status, len(body), body))

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


async def _serve(port: int, arrivals: Path) -> None:
    loop = asyncio.get_running_loop()
    engine, orders = Engine(Arrivals(arrivals)), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    await loop.create_server(lambda: _Connection(engine), "127.0.0.1", port, backlog=4096)
    os.write(sys.stdout.fileno(), b"listening\n")
    async for line in orders:
        engine.become(Condition(line.decode().strip()))


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), Path(sys.argv[2])))
