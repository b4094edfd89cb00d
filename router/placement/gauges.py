"""What an engine says of its own load."""

from typing import NamedTuple


class Gauges(NamedTuple):
    """One reading. It counts every router's requests, and those that passed no router."""

    running: int
    waiting: int
    kv_usage: float | None = None  # the share of its KV memory that running requests hold
    kv_tokens: int | None = None  # the size of that memory
    hits_out_of_order: bool = False  # a cached image saves its work wherever it is in a prompt
    deferred: int = 0  # of those that wait, for something other than a seat
    tokens: int | None = None  # a counter that rises while it works, and not only as requests end
    is_asleep: bool | None = None

    @property
    def queued(self) -> int:
        """Those that wait for a seat."""
        return max(0, self.waiting - self.deferred)

    def repeats(self, earlier: "Gauges | None") -> bool:
        """Whether it shows no step since then. A counter may run on while the gauges are stuck."""
        if earlier is None or self[:3] != earlier[:3]:
            return False
        return self.kv_usage is not None or self.tokens == earlier.tokens
