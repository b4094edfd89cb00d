"""Holds a client to its tokens a minute."""


class TokenBucket:
    """Holds a minute's tokens, and refills evenly. It reads no clock: callers give the time.

    A request may overdraw it, since its cost is known only at its end. The debt delays the next.
    """

    def __init__(self) -> None:
        self._per_minute: int | None = None
        self._spent = 0.0  # and not the balance, so that it means the same under a new limit
        self._updated = 0.0

    def set_limit(self, per_minute: int | None, now: float) -> None:
        self._refill(now)
        self._per_minute = per_minute

    def spend(self, tokens: int, now: float) -> None:
        """A negative number gives tokens back."""
        self._refill(now)
        self._spent = max(0.0, self._spent + tokens) if self._per_minute else 0.0

    def wait(self, now: float, refund: int = 0) -> float:
        """Seconds until it holds a token, or would if `refund` tokens came back."""
        if not self._per_minute:
            return 0.0
        self._refill(now)
        return max(0.0, self._spent - refund + 1 - self._per_minute) * 60 / self._per_minute

    def _refill(self, now: float) -> None:
        earned = (now - self._updated) * (self._per_minute or 0) / 60
        self._spent, self._updated = max(0.0, self._spent - earned), now
