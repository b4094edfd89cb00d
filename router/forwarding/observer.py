"""How forwarding tells metrics and logs what became of a request, without knowing them."""

from .attempt import RetryCause
from .exchange import Exchange


class Observer:
    """Hears of each step of a request. Its methods run on the request's path: none may block."""

    def on_hints(self, exchange: Exchange) -> None:
        """Its body is read, and it is about to queue."""

    def on_attempt(self, exchange: Exchange) -> None:
        """The request is about to go to `exchange.engine`, for `exchange.reason`."""

    def on_retry(self, exchange: Exchange, cause: RetryCause) -> None:
        """That attempt is given up, and the request will be placed again."""

    def on_finish(self, exchange: Exchange) -> None:
        """Called exactly once for each request, however it ended."""


class Observers(Observer):
    """Passes each report to several observers, in order."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def on_hints(self, exchange: Exchange) -> None:
        for observer in self._observers:
            observer.on_hints(exchange)

    def on_attempt(self, exchange: Exchange) -> None:
        for observer in self._observers:
            observer.on_attempt(exchange)

    def on_retry(self, exchange: Exchange, cause: RetryCause) -> None:
        for observer in self._observers:
            observer.on_retry(exchange, cause)

    def on_finish(self, exchange: Exchange) -> None:
        for observer in self._observers:
            observer.on_finish(exchange)
