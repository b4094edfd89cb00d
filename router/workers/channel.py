"""Carries calls between the scheduler's process and a worker's, over a socket of their own.

Each end has objects that the other may call, by number. A `Proxy` stands for one of those, and
carries any of its methods, so no interface needs code of its own here.
"""

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from inspect import getmembers, iscoroutinefunction
from itertools import count
from operator import attrgetter
from socket import socket
from typing import Any, Self, TypeVar, cast

from ..http.errors import Refusal, own_fault

T = TypeVar("T")

ROOT = -1  # the number of the object that each end has from the start

_LENGTH_BYTES = 4  # before each batch of messages
_TELL, _ASK, _REPLY, _CANCEL = range(4)


class Channel:
    """Makes calls at the other end in order, and serves the other end's calls.

    All that one turn of the event loop sends goes in one write. A call of `close` on an object
    also removes it from `objects`, and a call that is told to a removed object is dropped.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.objects: dict[int, Any] = {}
        self._reader = reader
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._unsent: list[tuple[Any, ...]] = []
        self._call_numbers = count()
        self._replies: dict[int, asyncio.Future[Any]] = {}  # that this end waits for
        self._answering: dict[int, asyncio.Task[None]] = {}

    @classmethod
    async def over(cls, end: socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def proxy(self, interface: Callable[..., T], target: int = ROOT) -> T:
        return cast(T, Proxy(self, interface, target))

    def tell(self, target: int, method: str, *arguments: object) -> None:
        self._send(_TELL, None, target, method, arguments)

    async def ask(self, target: int, method: str, *arguments: object) -> Any:
        """Raises the call's own Refusal, or ConnectionError. Cancelling this cancels the call."""
        if self._writer.is_closing():
            raise ConnectionResetError("the other process has ended")
        call = next(self._call_numbers)
        self._send(_ASK, call, target, method, arguments)
        reply = self._replies[call] = self._loop.create_future()
        try:
            result = await reply
        except asyncio.CancelledError:
            self._send(_CANCEL, call)
            raise
        finally:
            del self._replies[call]
        if isinstance(result, Exception):
            raise result
        return result

    def flush(self) -> None:
        unsent = self._unsent
        self._unsent = []
        if unsent and not self._writer.is_closing():
            batch = pickle.dumps(unsent, pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(batch).to_bytes(_LENGTH_BYTES) + batch)

    async def keep_pace(self) -> None:
        """Waits while the other end is far behind, so that what is unsent stays bounded."""
        await self._writer.drain()

    async def serve(self, root: object) -> None:
        """Returns when the other end closes. By then, every call from there has ended."""
        self.objects[ROOT] = root
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                    for kind, call, *rest in pickle.loads(await self._reader.readexactly(length)):
                        if kind == _TELL:
                            self._obey(*rest)
                        elif kind == _ASK:
                            self._answering[call] = asyncio.create_task(self._answer(call, *rest))
                        elif kind == _REPLY:
                            self._settle(call, rest[0])
                        elif call in self._answering:
                            await self._cancel(call)
        finally:
            self._writer.transport.abort()
            for call in self._replies:
                self._settle(call, ConnectionResetError())
            await self._cancel(*self._answering)
            del self.objects[ROOT]

    def _obey(self, target: int, method: str, arguments: tuple[Any, ...]) -> None:
        found = self.objects.pop(target, None) if method == "close" else self.objects.get(target)
        try:
            if found is not None:
                attrgetter(method)(found)(*arguments)
        except Exception as error:  # One request's bug must not end all the others.
            own_fault(error)

    async def _answer(
        self, call: int, target: int, method: str, arguments: tuple[Any, ...]
    ) -> None:
        try:
            result = await attrgetter(method)(self.objects[target])(*arguments)
        except Exception as error:
            result = error if isinstance(error, Refusal) else own_fault(error)
        self._answering.pop(call, None)
        self._send(_REPLY, call, result)

    def _settle(self, call: int, result: object) -> None:
        if (reply := self._replies.get(call)) and not reply.done():
            reply.set_result(result)

    async def _cancel(self, *calls: int) -> None:
        """Lets these calls unwind before the next, as they would if both ends were one process."""
        if tasks := [self._answering.pop(call) for call in calls]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _send(self, *message: object) -> None:
        if not self._unsent:
            self._loop.call_soon(self.flush)
        self._unsent.append(message)


class Proxy:
    """Stands for an object at the other end. Arguments must be given by position.

    A method that `interface` declares as a coroutine waits for its result. Any other is sent, and
    returns None at once.
    """

    def __init__(self, channel: Channel, interface: Callable[..., object], target: int) -> None:
        self._channel = channel
        self._target = target
        self._awaited = _coroutines_of(interface)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        send = self._channel.ask if method in self._awaited else self._channel.tell
        return partial(send, self._target, method)


@cache
def _coroutines_of(interface: Callable[..., object]) -> frozenset[str]:
    return frozenset(name for name, _ in getmembers(interface, iscoroutinefunction))
