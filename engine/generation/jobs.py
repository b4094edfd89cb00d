"""The work that the event loop hands to the model's thread, and the way back for its results."""

import asyncio
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..model.layout import Layout
from ..records import Delta, EncodedMedia, PreparedMedia, Prompt
from .answer import Answer

T = TypeVar("T")


class Channel(Generic[T]):
    """Made and read on the event loop; written from the model's thread, which never waits."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[T | Exception] = asyncio.Queue()
        self.is_closed = False

    def send(self, result: T | Exception) -> None:
        if not self.is_closed:
            self._loop.call_soon_threadsafe(self._queue.put_nowait, result)

    async def receive(self) -> T:
        result = await self._queue.get()
        if isinstance(result, Exception):
            raise result
        return result

    def fail(self, error: Exception) -> None:
        self.send(error)
        self.close()

    def close(self) -> None:
        """Either side may end a job. The scheduler drops it at its next step."""
        self.is_closed = True


@dataclass(eq=False)
class Encoding:
    """A job: run the vision encoder on one item. Its channel gets one result or an error."""

    media: PreparedMedia
    channel: Channel[EncodedMedia] = field(default_factory=Channel)


@dataclass(frozen=True)
class FeaturesWanted:
    """An answer has stalled on these items, which the prefix cache does not cover after all."""

    keys: set[bytes]


@dataclass(eq=False)
class Generation:
    """A job: answer one prompt. Its channel gets a delta for each token of each answer."""

    prompt: Prompt
    layout: Layout
    salt: bytes
    answers: list[Answer]
    channel: Channel[Delta | FeaturesWanted] = field(default_factory=Channel)


@dataclass(frozen=True)
class Resumption:
    """Tells the scheduler that a stalled generation's layout now has the features it wanted."""

    generation: Generation


@dataclass(eq=False)
class PrefixReset:
    """A job: empty the prefix cache. Its channel gets False if running requests prevent that."""

    channel: Channel[bool] = field(default_factory=Channel)


Job = Encoding | Generation | PrefixReset
