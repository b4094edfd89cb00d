"""Deals a job's groups out to the engines, so that each group stays on one and none stands idle.

Each engine has a lane, which works through one group at a time. A lane's requests carry a session
id whose home is that engine. That is only a wish: the router still moves them if the engine fails.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from limpet.router.media.digest import digest_salt
from limpet.router.media.hints import session_key
from limpet.router.placement.rendezvous import first_ranked

from .order import ALONE

_WORTH_SPLITTING = 16  # requests left in a group, since its image is then encoded once more
_TRIES_PER_ENGINE = 1000


@dataclass(eq=False)
class Lane:
    """An engine, and what is left of its group, as places in the job's order."""

    name: str
    weight: float
    session: str | None = None
    rest: range = range(0)
    opened: int = 0


class Lanes:
    """Gives out each request once. Until it is told of any engine, it goes down the order."""

    def __init__(self, numbers: Sequence[int], groups: Sequence[int]) -> None:
        """`groups` has each request's group, by its number."""
        self._numbers, self._groups = numbers, groups
        self._next = 0  # the first place that no lane has had
        self._dropped: deque[range] = deque()
        self._lanes = [Lane("", 1)]

    def set_engines(self, weights: dict[str, float], cache_salt: str | None) -> None:
        """Those that can serve the job now, and the salt that the router gives this client."""
        if not weights or weights == {lane.name: lane.weight for lane in self._lanes}:
            return
        kept = {lane.name: lane for lane in self._lanes if weights.get(lane.name) == lane.weight}
        self._dropped += (lane.rest for lane in self._lanes if lane.rest and lane.name not in kept)
        self._lanes = [kept.get(name) or Lane(name, weight) for name, weight in weights.items()]
        unset, salt = set(self._lanes), digest_salt(cache_salt) if cache_salt else None
        for number in range(_TRIES_PER_ENGINE * len(unset)):
            key = session_key(session := f"limpet-batch-{number}", salt)
            if key is not None and (home := first_ranked(key, self._lanes, 1)[0]) in unset:
                unset.remove(home)
                home.session = session
            if not unset:
                return

    def take(self) -> tuple[int, Lane] | None:
        """The next request of the quietest lane, whose `opened` the caller keeps."""
        lane = min(self._lanes, key=_load)
        if not lane.rest:
            lane.rest = self._dropped.popleft() if self._dropped else self._next_group()
        if not lane.rest:
            longest = max(self._lanes, key=lambda each: len(each.rest))
            if (half := len(longest.rest) // 2) >= _WORTH_SPLITTING / 2:
                longest.rest, lane.rest = longest.rest[:half], longest.rest[half:]
            elif longest.rest:
                lane = min((each for each in self._lanes if each.rest), key=_load)
            else:
                return None
        number, lane.rest = self._numbers[lane.rest[0]], lane.rest[1:]
        return number, lane

    def _next_group(self) -> range:
        first, numbers = self._next, self._numbers
        if first < len(numbers):
            group = self._groups[numbers[first]]
            self._next = next(
                place
                for place in count(first + 1)
                if group == ALONE or place == len(numbers) or self._groups[numbers[place]] != group
            )
        return range(first, self._next)


def _load(lane: Lane) -> float:
    return lane.opened / lane.weight
