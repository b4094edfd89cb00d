"""Recognises a conversation by its prefix, and a job by how its conversations open.

No client need send an id. A turn *continues* a conversation if it starts with that one's last
prompt. A *job* is one client's conversations that begin with the same words, such as the agents of
an evaluation. What some of them have done tells what a new one will do.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import inf
from weakref import WeakValueDictionary

from ..fleet.engine import Engine
from ..fleet.pool import ModelPool
from ..http.headers import Priority
from ..media.blocks import MOST_BLOCKS, Block
from ..media.hints import RoutingHints
from .turns import Ticket

_CONVERSATIONS_KEPT = 8192  # between their turns
# An engine can fill its whole cache again in about this many seconds. So keeping room through a
# longer pause would cost more than the miss that it saves.
_LONGEST_PAUSE = 10
_SHORTEST_PAUSE = 0.25
_MOSTLY = 0.6
_MEMORY = 50  # turns, in a moving average


@dataclass(slots=True)
class _Average:
    """The plain mean of the first samples, and a moving average after that."""

    value: float = 0
    samples: int = 0

    def add(self, sample: float) -> None:
        self.samples = min(self.samples + 1, _MEMORY)
        self.value += (sample - self.value) / self.samples


@dataclass(eq=False)
class Job:
    """What is known of the conversations that one client opens in one way."""

    pool: ModelPool
    client: str
    weight: float
    priority: Priority
    tokens: _Average = field(default_factory=_Average)  # of a prompt
    # The share of its later turns that promptly continued a conversation. It starts as if one had
    # not, so that a person's one quick reply makes no job.
    continuity: _Average = field(default_factory=lambda: _Average(samples=1))
    pause: _Average = field(default_factory=_Average)  # seconds between an answer and a turn
    pause_deviation: _Average = field(default_factory=_Average)

    @property
    def is_growing(self) -> bool:
        """False for single questions, for people who pause, and for a sliding window of images."""
        return self.continuity.value > _MOSTLY

    @property
    def quiet_after(self) -> float:
        """Nothing says that a conversation has ended, but few pause for longer than this."""
        longest = self.pause.value + 3 * self.pause_deviation.value
        return min(max(longest, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def count_pause(self, seconds: float) -> None:
        self.continuity.add(seconds <= _LONGEST_PAUSE)
        if seconds <= _LONGEST_PAUSE:
            self.pause_deviation.add(abs(seconds - self.pause.value))
            self.pause.add(seconds)


@dataclass(eq=False, slots=True)
class Conversation:
    """One conversation, as of its latest turn."""

    job: Job
    began: float
    tip: int = 0  # the key of the last block that its next turn will also have
    tokens: int = 0
    turns: int = 0  # that this router has seen
    ended_at: float = inf  # when that turn did
    engine: Engine | None = None  # where it last went
    must_wait: bool = False  # It has yet to be given room, or has had to give its room up.


class Conversations:
    """A bounded index of the conversations that may go on. It has no clock, and is safe to lose."""

    def __init__(self) -> None:
        self._jobs = WeakValueDictionary[Hashable, Job]()  # Each lasts as its conversations do.
        self._by_age: OrderedDict[Conversation, None] = OrderedDict()
        self._by_tip: dict[int, dict[Conversation, None]] = {}  # Copies of a prompt share a tip.

    def begin_turn(self, hints: RoutingHints, ticket: Ticket, now: float) -> Conversation:
        """Returns the conversation that the request continues, or else a new one."""
        blocks = lasting_blocks(hints.blocks) or hints.blocks
        key = ticket.pool, ticket.client, ticket.priority, hints.start or hints.blocks[0].key
        if (job := self._jobs.get(key)) is None:
            job = self._jobs[key] = Job(ticket.pool, ticket.client, ticket.weight, ticket.priority)
        job.tokens.add(ticket.tokens)

        if conversation := self._find(job, blocks, ticket.tokens, hints.is_follow_up):
            self._remove(conversation)
            if ticket.tokens > conversation.tokens:  # Otherwise the same turn is being sent again.
                job.count_pause(max(0, now - conversation.ended_at))
        else:
            # One that was begun elsewhere, or has rewritten its past, is not kept waiting.
            conversation = Conversation(job, now, must_wait=not hints.is_follow_up)
            if hints.is_follow_up:
                job.continuity.add(False)
        conversation.tip = blocks[-1].key
        conversation.tokens = ticket.tokens
        conversation.turns += 1
        conversation.ended_at = inf
        return conversation

    def expect_turn(self, conversation: Conversation) -> None:
        """From now on, a request can continue it."""
        self._by_age[conversation] = None
        self._by_tip.setdefault(conversation.tip, {})[conversation] = None
        if len(self._by_age) > _CONVERSATIONS_KEPT:
            self._remove(next(iter(self._by_age)))

    def _find(
        self, job: Job, blocks: Sequence[Block], tokens: int, is_follow_up: bool
    ) -> Conversation | None:
        for block in reversed(blocks):
            if not (alike := self._by_tip.get(block.key)):
                continue
            conversation = next(reversed(alike))
            # Token ids show no roles, so there a further block tells a turn from a new question.
            has_grown = is_follow_up or block is not blocks[-1]
            # A client that timed out and asks again keeps its place among those that wait.
            is_same = has_grown or conversation.must_wait
            if is_same and conversation.job is job and conversation.tokens <= tokens:
                return conversation
        return None

    def _remove(self, conversation: Conversation) -> None:
        del self._by_age[conversation]
        alike = self._by_tip[conversation.tip]
        del alike[conversation]
        if not alike:
            del self._by_tip[conversation.tip]


def lasting_blocks(blocks: Sequence[Block]) -> Sequence[Block]:
    """Those that a longer prompt will also have. A last text changes its key as it grows."""
    return blocks[: min(MOST_BLOCKS, len(blocks) - (blocks[-1].media is None))]
