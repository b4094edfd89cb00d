"""A shape's traffic, drawn once so that every router meets the very same requests."""

from dataclasses import dataclass
from functools import cached_property
from random import Random

from limpet.router.media.hints import RoutingHints, read_hints

from .settings import PlacementSettings
from .shapes import sessions_of

_DECODE_MS = (200, 600)
_PAUSE = (0.0, 0.3)


@dataclass(frozen=True)
class Step:
    """A client sends one copy of `body` for each decoding time, awaits all, then pauses."""

    body: bytes
    images: list[str]
    decode_ms: list[int]
    pause: float

    @cached_property
    def hints(self) -> RoutingHints:
        return read_hints(self.body)


def draw_sessions(shape: str, settings: PlacementSettings) -> list[list[Step]]:
    rng, left = Random(f"{settings.seed} {shape}"), settings.requests
    shaped, sessions = sessions_of(shape, rng), []
    while left > 0:
        steps = [
            Step(
                body=request.body(text_first=settings.text_first, stream=True),
                images=request.images,
                decode_ms=[rng.randint(*_DECODE_MS) for _ in range(request.copies)],
                pause=rng.uniform(*_PAUSE),
            )
            for request in next(shaped)
        ]
        sessions.append(steps)
        left -= sum(len(step.decode_ms) for step in steps)
    return sessions
