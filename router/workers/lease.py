"""A worker's part of the byte budget.

While the budget has plenty of room, a worker leases blocks of it, and a body that fits in them
costs no message. Any other body asks the scheduler, and so waits its turn as in one process.
"""

from ..messages import Room
from .channel import Channel
from .scheduler_end import SchedulerEnd

_BLOCKS = 128  # in the whole budget


class Lease:
    """Follows the most that the worker's bodies have lately needed, with a block to spare."""

    def __init__(self, budget: int) -> None:
        self.size = self.used = 0
        self._block = max(1, budget // _BLOCKS)
        self._needed = self._most_needed = 0

    def count(self, change: int) -> None:
        self._needed += change
        self._most_needed = max(self._most_needed, self._needed)

    def renew(self) -> tuple[int, int, int]:
        """The bytes that are used, kept and wanted. What it gives up, it gives up at once."""
        wanted = (self._most_needed // self._block + 2) * self._block
        self.size, self._most_needed = min(self.size, wanted), self._needed
        return self.used, max(self.used, self.size), wanted


class LeasedRoom(Room):
    """One body's bytes: first those from the lease, and then those that it had to ask for."""

    def __init__(self, lease: Lease, channel: Channel, number: int) -> None:
        self.expected = 0
        self._lease, self._channel, self._number = lease, channel, number
        self._leased = self._granted = 0

    @property
    def size(self) -> int:
        return self._leased + self._granted

    @property
    def is_in_demand(self) -> bool:
        return self._granted > 0

    async def grow_to(self, size: int) -> None:
        lease, leased = self._lease, self._leased
        if (more := size - self.size) <= 0:
            return
        if not self._granted and lease.used + more <= lease.size:
            self._resize(size, 0)
        else:
            wanted = self._number, size - leased, self.expected - leased
            self._resize(leased, await self._channel.ask(SchedulerEnd.grow, *wanted))

    def shrink_to(self, size: int) -> None:
        """What was granted goes back first, since others may be waiting for it."""
        if (granted := max(0, size - self._leased)) < self._granted:
            self._channel.tell(SchedulerEnd.shrink, self._number, granted)
        self._resize(min(size, self._leased), granted)

    def _resize(self, leased: int, granted: int) -> None:
        self._lease.count(leased + granted - self.size)
        self._lease.used += leased - self._leased
        self._leased, self._granted = leased, granted
