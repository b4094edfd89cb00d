"""A GPU engine's KV memory: running requests hold part of it, and the rest is a prefix cache."""

from collections import Counter, OrderedDict

from .traffic import Request


class KvCache:
    """Finished prompts stay until their room is needed. The oldest go first, from their tails."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders = Counter[int]()
        self._free: OrderedDict[int, int] = OrderedDict()
        self._held_tokens = self._free_tokens = 0

    @property
    def usage(self) -> float:
        return self._held_tokens / self.capacity

    def has_room(self, request: Request) -> bool:
        unheld = sum(part.tokens for part in request.parts if part.prefix not in self._holders)
        return self._held_tokens + unheld + request.answer_tokens <= self.capacity

    def hold(self, request: Request) -> int:
        """Takes room for a prompt and its answer. Returns how many first parts were cached."""
        cached = 0
        for place, (prefix, tokens, *_) in enumerate(request.parts):
            if cached == place and (prefix in self._holders or prefix in self._free):
                cached += 1
            if prefix not in self._holders:
                self._free_tokens -= self._free.pop(prefix, 0)
                self._held_tokens += tokens
            self._holders[prefix] += 1
        self._held_tokens += request.answer_tokens
        while self._free and self._held_tokens + self._free_tokens > self.capacity:
            self._free_tokens -= self._free.popitem(last=False)[1]
        return cached

    def release(self, request: Request) -> None:
        self._held_tokens -= request.answer_tokens
        for prefix, tokens, *_ in reversed(request.parts):
            self._holders[prefix] -= 1
            if not self._holders[prefix]:
                del self._holders[prefix]
                self._held_tokens -= tokens
                self._free[prefix] = tokens
                self._free_tokens += tokens
