"""Calls between the scheduler's process and a worker's, over a socket that only those two hold."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from socket import socket
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ..http.errors import Refusal, own_fault

P = ParamSpec("P")
T = TypeVar("T")

_LENGTH = 4  # bytes, before each batch
_TELL, _ASK, _REPLY, _CANCEL = range(4)


class Channel:
    """Calls the methods of an object at the other end, in order, and serves calls to one here.

    All that one turn of the event loop sends goes in one write.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._loop = asyncio.get_running_loop()
        self._unsent: list[tuple[Any, ...]] = []
        self._numbers = count()
        self._replies: dict[int, asyncio.Future[Any]] = {}  # that this end waits for
        self._answering: dict[int, asyncio.Task[None]] = {}

    @classmethod
    async def over(cls, end: socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def tell(
        self, method: Callable[Concatenate[Any, P], None], *arguments: P.args, **_: P.kwargs
    ) -> None:
        self._send(_TELL, None, method.__name__, arguments)

    async def ask(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Raises the call's own Refusal, or ConnectionError. Cancelling this cancels the call."""
        if self._writer.is_closing():
            raise ConnectionResetError("the other process has ended")
        self._send(_ASK, number := next(self._numbers), method.__name__, arguments)
        reply = self._replies[number] = self._loop.create_future()
        try:
            result: T = await reply
        except asyncio.CancelledError:
            self._send(_CANCEL, number)
            raise
        finally:
            del self._replies[number]
        if isinstance(result, Exception):
            raise result
        return result

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self._writer.is_closing():
            batch = pickle.dumps(unsent, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(batch).to_bytes(_LENGTH) + batch)

    async def keep_pace(self) -> None:
        """Waits while the other end is far behind, so that what is unsent stays bounded."""
        await self._writer.drain()

    async def serve(self, target: object) -> None:
        """Returns when the other end closes. By then, every call from there has ended."""
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    length = int.from_bytes(await self._reader.readexactly(_LENGTH))
                    for kind, number, *rest in pickle.loads(await self._reader.readexactly(length)):
                        if kind != _CANCEL:
                            self._receive(target, kind, number, *rest)
                        elif number in self._answering:
                            await self._cancel(number)
        finally:
            self._writer.transport.abort()
            for number in self._replies:
                self._receive(target, _REPLY, number, ConnectionResetError())
            await self._cancel(*self._answering)

    def _receive(self, target: object, kind: int, number: int, *rest: Any) -> None:
        if kind == _ASK:
            self._answering[number] = self._loop.create_task(self._answer(target, number, *rest))
        elif kind == _TELL:
            try:
                getattr(target, rest[0])(*rest[1])
            except Exception as error:  # one request's bug must not end all the others
                own_fault(error)
        elif (reply := self._replies.get(number)) and not reply.done():
            reply.set_result(rest[0])

    async def _answer(self, target: object, number: int, name: str, arguments: Any) -> None:
        try:
            result = await getattr(target, name)(*arguments)
        except Exception as error:
            result = error if isinstance(error, Refusal) else own_fault(error)
        self._answering.pop(number, None)
        self._send(_REPLY, number, result)

    async def _cancel(self, *numbers: int) -> None:
        """Lets them unwind before the next call, as they would if both ends were one process."""
        if tasks := [self._answering.pop(number) for number in numbers]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _send(self, *message: object) -> None:
        if not self._unsent:
            self._loop.call_soon(self.flush)
        self._unsent.append(message)
