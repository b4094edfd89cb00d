"""Rendezvous hashing: every key ranks the engines, and its first choice is its home.

An engine's score depends only on the key and its own name, so all routers agree, and removing an
engine moves no other engine's keys. The scores must never change between releases.
"""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from xxhash import xxh3_64_intdigest


class Named(Protocol):
    @property
    def name(self) -> str: ...


E = TypeVar("E", bound=Named)


def rank(key: int, engines: Iterable[E]) -> list[E]:
    prefix = key.to_bytes(8)
    return sorted(
        engines, key=lambda engine: xxh3_64_intdigest(prefix + engine.name.encode()), reverse=True
    )
