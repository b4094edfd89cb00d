"""Gets each request to a router, and records its verdict."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakSet

from .arrivals import Arrivals
from .connection import Connection, Ending, Reply
from .questions import Question
from .tally import Tally
from .verdicts import Violation, judge

VIOLATION = "a violation"
_RESEND_AFTER = 0.05


@dataclass
class Target:
    """A router as its clients know it, with the least and the most requests it can have counted."""

    name: str
    port: int
    is_stopping: bool = False
    sent: int = 0
    taken_up: int = 0  # a reply began, or an engine got it
    losses: int = 0  # of workers
    connections: WeakSet[Connection] = field(default_factory=WeakSet)


class Client:
    """Sends one request at a time, on a connection that it keeps for as long as the router does."""

    def __init__(self, choose: Callable[[], Target], arrivals: Arrivals, tally: Tally) -> None:
        self._choose = choose
        self._arrivals = arrivals
        self._tally = tally
        self._target = choose()
        self._connection: Connection | None = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def ask_once(self, question: Question) -> str:
        try:
            return await self.ask(question)
        finally:
            self.close()

    async def ask(self, question: Question) -> str:
        """Returns the kind of outcome."""
        number, tally = question.script.number, self._tally
        self._arrivals.expect(number)
        deadline = time.monotonic() + question.timeout
        reply = await self._send(question, question.timeout)
        while self._may_be_a_race(reply):
            await asyncio.sleep(_RESEND_AFTER)  # time for it to reach an engine, if it was taken up
            if self._arrivals.of(number):
                break
            tally.resent += 1
            reply = await self._send(question, deadline - time.monotonic())
        arrivals = self._arrivals.of(number)
        self._target.taken_up += reply.has_begun or arrivals > 0
        tally.moved += arrivals > 1
        try:
            outcome = judge(question, reply, bool(self._connection and self._connection.is_doomed))
        except Violation as violation:
            outcome = VIOLATION
            state = ", which was stopping" if self._target.is_stopping else ""
            tally.violate(f"request {number} to {self._target.name}{state}: {violation}")
        tally.outcomes[outcome] += 1
        return outcome

    def _may_be_a_race(self, reply: Reply) -> bool:
        """HTTP lets a server close an idle connection, or stop listening, as a request is sent."""
        if reply.ending is not Ending.CLOSED or reply.has_begun:
            return False
        return self._target.is_stopping or bool(self._connection and self._connection.requests > 1)

    async def _send(self, question: Question, timeout: float) -> Reply:
        if timeout <= 0:
            return Reply(Ending.TIMED_OUT)
        if not (self._connection and self._connection.is_open):
            self._connection, self._target = None, self._choose()
            try:
                async with asyncio.timeout(timeout):
                    _, self._connection = await asyncio.get_running_loop().create_connection(
                        lambda: Connection(self._on_stray), "127.0.0.1", self._target.port
                    )
            except TimeoutError:
                return Reply(Ending.TIMED_OUT)
            except ConnectionError:
                return Reply(Ending.CLOSED)
            self._target.connections.add(self._connection)
        self._target.sent += 1
        return await self._connection.exchange(question, timeout)

    def _on_stray(self) -> None:
        self._tally.violate(f"{self._target.name} sent a reply that no request was waiting for")
