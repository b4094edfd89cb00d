"""Gives each load of an adapter a path that no other load has had, and that tells its time.

vLLM files cached prompts under an adapter's name and path. So new weights in the old folder would
be answered from the old weights' cache. A mark made of `/` and `/.` leads to the same folder, but
is another path to the cache. Its steps are the bits of a stamp: the time, and then some random
bits. Engines list their adapters' paths, so any router can tell which of two loads came later.
"""

import re
import time
from secrets import randbits

_STEPS = 64
_RANDOM_BITS = 20
# Earlier releases gave marks of half the length, with no time in them. Engines may still hold one.
_MARK = re.compile(rf"(?:/\.?){{{_STEPS}}}$|(?:/\.?){{{_STEPS // 2}}}$")


def stamp_at(seconds: float) -> int:
    """Returns the lowest stamp of that moment, which is given in seconds since 1970."""
    return int(seconds * 1000) << _RANDOM_BITS


def new_stamp(after: int) -> int:
    """Returns a stamp later than `after`, even if that came from a clock that is ahead."""
    milliseconds = max(stamp_at(time.time()), after + (1 << _RANDOM_BITS)) >> _RANDOM_BITS
    return milliseconds << _RANDOM_BITS | randbits(_RANDOM_BITS)


def marked(path: str, stamp: int) -> str:
    return unmarked(path) + "".join("/." if bit == "1" else "/" for bit in f"{stamp:0{_STEPS}b}")


def unmarked(path: str) -> str:
    return _MARK.sub("", path)


def stamp_of(path: str) -> int | None:
    """Returns None if the path has no mark, and 0 if its mark has no time."""
    if not (mark := _MARK.search(path)):
        return None
    bits = mark[0].replace("/.", "1").replace("/", "0")
    return int(bits, 2) if len(bits) == _STEPS else 0
