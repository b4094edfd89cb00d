"""Which prefixes this router has sent to which engines. It is bounded, private and safe to lose."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp

from ..media.blocks import Block

MOST_BLOCKS = 65_536  # over all engines


@dataclass(slots=True)
class Prefix:
    """The engines that hold one prefix, and how many recent requests began with it."""

    holders: tuple[str, ...]
    uses: float
    last_used: int


class PrefixIndex:
    """An LRU of blocks for each engine, which loses tails first, as a prefix cache does."""

    def __init__(self) -> None:
        # True if the last eviction was for the index's own limit, and not for an engine's size.
        # Engines may then hold blocks that the index has lost.
        self.is_short_of_room = False
        self._prefixes: dict[int, Prefix] = {}
        self._blocks: dict[str, OrderedDict[int, float]] = {}  # with the tokens of each
        self._tokens: dict[str, float] = {}
        # For a block that an engine has yet to compute: how many requests there are to compute it.
        self._pending: dict[tuple[str, int], int] = {}

    def use(self, blocks: Sequence[Block], now: int, window: int) -> list[Prefix]:
        """Counts a request, and returns those of its prefixes that some engine holds."""
        known = []
        for block in blocks:
            if (prefix := self._prefixes.get(block.key)) is None:
                break
            prefix.uses = prefix.uses * exp((prefix.last_used - now) / window) + 1
            prefix.last_used = now
            known.append(prefix)
        return known

    def add(self, engine: str, blocks: Sequence[Block], prices: Sequence[float], now: int) -> int:
        """Records blocks as sent to an engine, and returns how many of the last ones are new to it.

        They count as held at once, so a like request follows. `settle` confirms or undoes that.
        """
        if (held := self._blocks.get(engine)) is None:
            held = self._blocks.setdefault(engine, OrderedDict())
            self._tokens[engine] = 0
        new = 0
        only_here = (engine,)
        for place in range(len(blocks) - 1, -1, -1):
            key = blocks[place].key
            if key in held:
                held.move_to_end(key)
                if (engine, key) in self._pending:
                    self._pending[engine, key] += 1
                continue
            new += 1
            held[key] = prices[place]
            self._pending[engine, key] = 1
            self._tokens[engine] += prices[place]
            if prefix := self._prefixes.get(key):
                prefix.holders += only_here
            else:
                self._prefixes[key] = Prefix(only_here, 1, now)
        while len(held) > MOST_BLOCKS // len(self._blocks):
            self.is_short_of_room = True
            self._drop(engine, next(iter(held)))
        return new

    def settle(self, engine: str, blocks: Sequence[Block], *, is_computed: bool) -> None:
        """Ends a request's `add`. A block is dropped once all requests for it have failed."""
        for block in blocks:
            requests = self._pending.pop((engine, block.key), 0)
            if requests > 1 and not is_computed:
                self._pending[engine, block.key] = requests - 1
            elif requests and not is_computed:
                self._drop(engine, block.key)

    def trim(self, engine: str, most_tokens: float) -> None:
        while (held := self._blocks.get(engine)) and self._tokens[engine] > most_tokens:
            self.is_short_of_room = False
            self._drop(engine, next(iter(held)))

    def forget(self, engine: str) -> None:
        self.trim(engine, -1)
        self._blocks.pop(engine, None)
        self._tokens.pop(engine, None)

    def _drop(self, engine: str, key: int) -> None:
        self._tokens[engine] -= self._blocks[engine].pop(key)
        self._pending.pop((engine, key), None)
        prefix = self._prefixes[key]
        if len(prefix.holders) == 1:
            del self._prefixes[key]
        else:
            prefix.holders = tuple(name for name in prefix.holders if name != engine)
