"""Admits only as many conversations as the KV caches can keep from one turn to the next.

If more are open, each turn pushes out the history that the next one needs, and every turn misses.
So a conversation of a growing job holds *room* on its engine until it goes quiet, and a new one
waits until there is room. If those that are open still outgrow a cache, the youngest gives up its
room, and waits too. Requests of any other kind pass straight on.
"""

import asyncio
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ..clock import Clock, Timer
from ..fleet.engine import Engine
from ..http.headers import RANKS
from ..media.blocks import Block
from ..media.hints import RoutingHints
from ..placement.policy import Gauges, Policy
from .conversations import Conversation, Conversations, Job, lasting_blocks
from .kv_room import KvRoom
from .turns import LONGEST_WAIT, Ticket

_READ_WHILE_UNSURE = 0.25  # seconds


@dataclass(eq=False, slots=True)
class Turn:
    """One request of a conversation."""

    conversation: Conversation
    number: int
    blocks: Sequence[Block]
    ticket: Ticket
    is_follow_up: bool
    woken: asyncio.Future[None] | None = None  # while it waits
    has_waited: bool = False
    is_answered: bool = False

    @property
    def is_latest(self) -> bool:
        return self.number == self.conversation.turns

    def seniority(self) -> tuple[bool, float]:
        """Those that have begun go first, and then the others in order of arrival."""
        return not self.is_follow_up, self.conversation.began


class Admission:
    """A request calls `enter`, and awaits `wait` if its turn is held. It must call `leave`.

    Turns that wait may hold `most_bytes` between them, so that others' bodies can still be read.
    """

    def __init__(
        self,
        policy: Policy,
        clock: Clock,
        most_bytes: int,
        ask_for_reading: Callable[[Engine, float], None],
    ) -> None:
        self._policy = policy
        self._clock = clock
        self._bytes_left = most_bytes
        self._ask_for_reading = ask_for_reading
        self._conversations = Conversations()
        self._rooms: dict[Engine, KvRoom] = {}
        self._open: dict[Job, dict[Conversation, Engine]] = {}  # in the order that they got room
        self._open_by_client = Counter[str]()
        self._quiet_timers: dict[Conversation, Timer] = {}
        self._lines: dict[Job, list[Turn]] = defaultdict(list)  # by seniority

    @property
    def open(self) -> int:
        return self._open_by_client.total()

    @property
    def tickets(self) -> Iterator[Ticket]:
        """Those that wait."""
        return (turn.ticket for line in self._lines.values() for turn in line)

    def explain(self, engines: Sequence[Engine]) -> str:
        """Says in a sentence why conversations wait, or why none does."""
        if self._lines:
            return "Open conversations fill the KV caches, so others wait for one to end."
        if not self._are_known(engines):
            return "None is held, since not every engine has shown its KV cache's size and hits."
        if not self._policy.is_alone:
            return "None is held, since the engines have requests that this router cannot see."
        return "The open conversations fit in the KV caches."

    def read(self, engine: Engine, gauges: Gauges | None) -> None:
        if engine not in self._rooms and gauges and gauges.kv_tokens:
            self._rooms[engine] = KvRoom()
        if room := self._rooms.get(engine):
            room.read(gauges)
        self.serve()

    def keep_only(self, engines: set[Engine]) -> None:
        for engine in self._rooms.keys() - engines:
            for conversation in list(self._rooms[engine].claims):
                self._close(conversation)
            del self._rooms[engine]
        self.serve()

    def enter(self, hints: RoutingHints, ticket: Ticket) -> Turn | None:
        """Returns None if the request is not followed at all."""
        if not (self._rooms and hints.blocks):
            return None
        conversation = self._conversations.begin_turn(hints, ticket, self._clock.now())
        blocks = lasting_blocks(hints.blocks)
        turn = Turn(conversation, conversation.turns, blocks, ticket, hints.is_follow_up)
        if timer := self._quiet_timers.pop(conversation, None):
            timer.cancel()
        if not conversation.job.is_growing:
            self._close(conversation)
            conversation.must_wait = False
        elif conversation.engine and not conversation.must_wait:
            self._claim(turn, conversation.engine)
        if conversation.must_wait and ticket.size > self._bytes_left:
            return turn  # It goes, but holds no room.
        if conversation.must_wait:
            turn.woken = self._clock.new_future()
            self._bytes_left -= ticket.size
            insort(self._lines[conversation.job], turn, key=Turn.seniority)
            self.serve()
            turn.has_waited = bool(turn.woken)
        return turn

    async def wait(self, turn: Turn) -> None:
        """Returns when the turn has room, or has waited as long as any request may."""
        assert turn.woken
        began = self._clock.now()
        timer = self._clock.call_later(LONGEST_WAIT, partial(self._give_up, turn))
        turn.ticket.pool.waiting.add(turn.ticket)
        try:
            await turn.woken
        finally:
            timer.cancel()
            turn.ticket.pool.waiting.discard(turn.ticket)
            turn.ticket.waited += self._clock.now() - began
            self._give_up(turn)

    def on_placed(self, turn: Turn, engine: Engine) -> None:
        conversation = turn.conversation
        turn.ticket.room_on = None
        has_moved = engine is not conversation.engine
        conversation.engine = engine
        if has_moved and conversation.job.is_growing and not conversation.must_wait:
            self._claim(turn, engine)

    def on_answer(self, turn: Turn, engine: Engine) -> None:
        """The next turn may arrive before this one's end is reported, so it is expected now."""
        turn.is_answered = True
        self._conversations.expect_turn(turn.conversation)
        if room := self._rooms.get(engine):
            room.on_answer(turn.ticket.tokens)

    def leave(self, turn: Turn, prompt_tokens: int | None) -> None:
        conversation = turn.conversation
        if prompt_tokens and conversation.engine in self._rooms:
            self._rooms[conversation.engine].on_usage(turn.ticket.tokens, prompt_tokens)
        if not turn.is_latest:
            return
        if not turn.is_answered:
            self._conversations.expect_turn(conversation)  # Its client may send it again.
        conversation.ended_at = self._clock.now()
        if conversation in self._open.get(conversation.job, ()):
            on_quiet = partial(self._on_quiet, conversation)
            timer = self._clock.call_later(conversation.job.quiet_after, on_quiet)
            self._quiet_timers[conversation] = timer

    def serve(self) -> None:
        """Admits waiting turns in order. None may pass one that does not fit, lest that starve."""
        hopeful = set(self._lines)
        while hopeful:
            job = min(hopeful, key=self._precedence)
            turn = self._lines[job][0]
            if not self._admit(turn):
                hopeful = {each for each in hopeful if not _compete(each, job)}
            elif job not in self._lines:
                hopeful.remove(job)

    def _admit(self, turn: Turn) -> bool:
        """Ends the turn's wait and returns True, unless there is no room for it."""
        conversation = turn.conversation
        job = conversation.job
        rooms = self._known_rooms(turn) if job.is_growing else {}
        is_tight = self._is_tight(turn)
        left = {
            engine: room.left_with(conversation, turn.blocks, is_tight=is_tight)
            for engine, room in rooms.items()
        }
        fitting = [engine for engine in rooms if left[engine] >= 0 or not rooms[engine].claims]
        engine = conversation.engine  # Part of its history may still be there.
        if rooms and engine not in fitting:
            engine = max(fitting, key=left.__getitem__, default=None) or self._take_room(job)
            if engine is None:
                return False
        conversation.must_wait = False
        if rooms and engine:
            self._claim(turn, engine)
            if turn.has_waited or len(fitting) < len(rooms):  # Otherwise placement may choose.
                turn.ticket.room_on = engine
        self._end_wait(turn)
        return True

    def _is_tight(self, turn: Turn) -> bool:
        """Until some turn has had to wait, conversations may fill the caches to the brim."""
        lines = (line for job, line in self._lines.items() if _compete(job, turn.conversation.job))
        return any(line != [turn] or turn.has_waited for line in lines)

    def _known_rooms(self, turn: Turn) -> dict[Engine, KvRoom]:
        """The rooms that it could use, or none if the router cannot see all that fills them."""
        ticket = turn.ticket
        engines = [e for e in ticket.pool.engines if e.healthy and e not in ticket.shunned]
        if not (self._are_known(engines) and self._policy.is_alone):
            return {}
        return {each: self._rooms[each] for each in engines}

    def _are_known(self, engines: Sequence[Engine]) -> bool:
        return all(each in self._rooms and self._rooms[each].is_known for each in engines)

    def _take_room(self, job: Job) -> Engine | None:
        """Takes the room of another job's youngest conversation, if this job is entitled to it."""
        others = (each for each in self._open if _compete(each, job))
        other = max(others, key=self._standing, default=None)
        if other is None:
            return None
        rank, share, count = self._standing(job, more=1)
        other_rank, other_share, other_count = self._standing(other)
        if job.client == other.client:
            share = count
            other_share = other_count
        if (rank, share) >= (other_rank, other_share):
            return None
        youngest, engine = next(reversed(self._open[other].items()))
        self._evict(youngest)
        return engine

    def _claim(self, turn: Turn, engine: Engine) -> None:
        """Gives the conversation room for this turn. If the cache overflows, the youngest leave."""
        conversation = turn.conversation
        job = conversation.job
        conversation.engine = engine
        if (room := self._rooms.get(engine)) is None:
            self._close(conversation)
            return
        opened = self._open.setdefault(job, {})
        if conversation in opened:
            self._rooms[opened[conversation]].remove(conversation)
        else:
            self._open_by_client[job.client] += 1
        opened[conversation] = engine
        room.add(conversation, turn.blocks)

        if not room.is_known and room.used > room.capacity / 2:
            self._ask_for_reading(engine, _READ_WHILE_UNSURE)
        is_tight = self._is_tight(turn)
        if room.overflows(is_tight=is_tight) and self._known_rooms(turn):
            while room.overflows(is_tight=is_tight):
                self._evict(max(room.claims, key=lambda c: (self._standing(c.job), c.began)))

    def _evict(self, conversation: Conversation) -> None:
        self._close(conversation)
        conversation.must_wait = True

    def _on_quiet(self, conversation: Conversation) -> None:
        self._close(conversation)
        self.serve()

    def _close(self, conversation: Conversation) -> None:
        job = conversation.job
        if conversation not in self._open.get(job, ()):
            return
        self._rooms[self._open[job].pop(conversation)].remove(conversation)
        self._open_by_client[job.client] -= 1
        if not self._open[job]:
            del self._open[job]
        if timer := self._quiet_timers.pop(conversation, None):
            timer.cancel()

    def _give_up(self, turn: Turn) -> None:
        """Ends a wait with no room, if it has not ended. The next turn must then wait again."""
        if turn.woken:
            self._end_wait(turn)
            self.serve()

    def _end_wait(self, turn: Turn) -> None:
        job = turn.conversation.job
        self._lines[job].remove(turn)
        if not self._lines[job]:
            del self._lines[job]
        self._bytes_left += turn.ticket.size
        woken = turn.woken
        turn.woken = None
        if woken and not woken.done():  # One that is done was cancelled, as its client left.
            woken.set_result(None)

    def _standing(self, job: Job, more: int = 0) -> tuple[int, float, int]:
        """The least has the best claim: by priority, by its client's share, and then by its own."""
        share = (self._open_by_client[job.client] + more) / job.weight
        return RANKS[job.priority], share, len(self._open.get(job, ())) + more

    def _precedence(self, job: Job) -> tuple[tuple[int, float, int], tuple[bool, float]]:
        return self._standing(job), self._lines[job][0].seniority()


def _compete(job: Job, other: Job) -> bool:
    return job.pool.turn_key == other.pool.turn_key
