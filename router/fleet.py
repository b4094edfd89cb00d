"""The engines that a router knows, and what it believes about each."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from yarl import URL

from .address import EngineAddress

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, address: EngineAddress) -> None:
        self.address = address
        self.name = address.name
        self.weight = address.weight
        self.in_flight = 0
        self.healthy = False
        self.has_started = False
        self._base = str(address.url).rstrip("/")

    def url(self, raw_path: str) -> URL:
        return URL(self._base + raw_path, encoded=True)

    @contextmanager
    def slot(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1


class Fleet:
    def __init__(self, addresses: Iterable[EngineAddress]) -> None:
        self.engines = [Engine(address) for address in addresses]

    def healthy(self) -> list[Engine]:
        return [engine for engine in self.engines if engine.healthy]

    def mark_up(self, engine: Engine) -> None:
        if not engine.healthy:
            log.info("%s is up", engine.name)
        engine.healthy = engine.has_started = True

    def mark_down(self, engine: Engine, cause: str) -> None:
        if engine.healthy:
            log.warning("%s is down: %s", engine.name, cause)
        engine.healthy = False
