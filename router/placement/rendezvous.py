"""Rendezvous hashing: every key ranks the engines, and its first choice is its home.

An engine's score depends only on the key and its own name and weight, so all routers agree, and
removing an engine moves no other engine's keys. The scores must never change between releases.
"""

from collections.abc import Iterable, Sequence
from math import log
from typing import Protocol, TypeVar

from xxhash import xxh3_64_intdigest


class Ranked(Protocol):
    """All that an engine's place in a ranking depends on."""

    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...


E = TypeVar("E", bound=Ranked)

_MARGIN = 2  # `first_ranked` sorts about this many times as many engines as it returns


def rank(key: int, engines: Iterable[E]) -> list[E]:
    """Orders the engines for a key, with the key's home first."""
    prefix = key.to_bytes(8)

    def score(engine: E) -> float:
        # Dividing a uniform draw's log by the weight makes an engine win in proportion to it.
        draw = xxh3_64_intdigest(prefix + engine.name.encode())
        return log((draw + 1) / 2**64) / engine.weight

    return sorted(engines, key=score, reverse=True)


def first_ranked(key: int, engines: Sequence[E], count: int) -> list[E]:
    """Equal to `rank(key, engines)[:count]`, but far quicker when all weights are equal."""
    if len({engine.weight for engine in engines}) > 1:
        return rank(key, engines)[:count]
    prefix = key.to_bytes(8)
    draws = [xxh3_64_intdigest(prefix + engine.name.encode()) for engine in engines]
    if count == 1 and engines:
        return [engines[draws.index(max(draws))]]
    places: Sequence[int] = range(len(engines))
    if len(engines) > _MARGIN * count:  # draws are uniform, so most are too low to be worth sorting
        bar = 2**64 - 2**64 * _MARGIN * count // len(engines)
        high = [place for place, draw in enumerate(draws) if draw > bar]
        places = high if len(high) >= count else places
    return [engines[place] for place in sorted(places, key=draws.__getitem__, reverse=True)[:count]]
