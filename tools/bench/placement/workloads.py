"""Traffic for the GPU engine model, in the sizes of published benchmarks. Each is for 8 engines."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import log
from random import Random
from typing import NamedTuple

from .prompts import Piece

_P90 = 1.2816  # standard deviations
SYSTEM = Piece("system", 100, role="system")


class Ask(NamedTuple):
    """A prompt, sent once for each length in `answers`, all at the same time."""

    pieces: Sequence[Piece]
    answers: Sequence[int]


@dataclass(frozen=True)
class Workload:
    """Sessions of asks. Each starts at its time, or else `clients` take them in turn."""

    sessions: Sequence[Sequence[Ask]]
    times: Sequence[float] = ()
    clients: int = 0
    is_streamed: bool = False


def log_normal(rng: Random, median: float, p90: float, most: int = 16_384) -> int:
    return min(most, max(1, round(rng.lognormvariate(log(median), log(p90 / median) / _P90))))


def _name(rng: Random) -> str:
    return f"{rng.getrandbits(64):x}"


def new_text(rng: Random, tokens: int) -> Piece:
    return Piece(_name(rng), tokens)


def new_reply(rng: Random, tokens: int) -> Piece:
    return Piece(_name(rng), tokens, role="assistant")


def new_image(rng: Random, tokens: int) -> Piece:
    return Piece(_name(rng), tokens, "image")


def _poisson(rng: Random, rates: Sequence[float]) -> list[float]:
    return list(accumulate(map(rng.expovariate, rates)))


def llmd(rng: Random, scale: float) -> Workload:
    """llm-d's multimodal guide: 600 groups of three images, each with five prompts."""
    groups = [
        ([new_image(rng, 880) for _ in range(3)], [new_text(rng, 1200) for _ in range(5)])
        for _ in range(round(600 * scale))
    ]
    times = _poisson(rng, [5 * scale] * round(3000 * scale) + [40 * scale] * round(6000 * scale))
    drawn = (rng.choice(groups) for _ in times)
    asks = [[Ask([SYSTEM, *images, rng.choice(texts)], [300])] for images, texts in drawn]
    return Workload(asks, times, is_streamed=True)


def mixed(rng: Random, scale: float) -> Workload:
    """ServeGen's sizes: a few small images or, rarely, a long video. Half reuse earlier media."""
    times, asks = _poisson(rng, [52 * scale] * round(9000 * scale)), []
    sets: list[list[Piece]] = []
    for _ in times:
        if sets and rng.random() < 0.5:
            media = sets[-1 - int(rng.expovariate(1 / (300 * scale))) % len(sets)]
        elif rng.random() < 0.04:
            sets.append(media := [Piece(_name(rng), log_normal(rng, 1e4, 2e4, 65_536), "video")])
        else:
            sizes = [log_normal(rng, 540, 1224, 1280) for _ in range(log_normal(rng, 1.3, 3.5))]
            sets.append(media := [new_image(rng, size) for size in sizes])
        text = new_text(rng, log_normal(rng, 106, 1914, 3200))
        asks.append([Ask([SYSTEM, *media, text], [log_normal(rng, 100, 264)])])
    return Workload(asks, times, is_streamed=True)


def osworld(rng: Random, scale: float) -> Workload:
    """A GUI agent that keeps five screenshots, and lists the actions of older steps in words."""
    system = Piece("agent", 1200, role="system")

    def task() -> Iterator[Ask]:
        steps = rng.randint(6, 20)
        turns = [(new_reply(rng, 90), new_image(rng, 2040)) for _ in range(steps)]
        goal, actions = new_text(rng, 60), [new_text(rng, 20) for _ in range(steps)]
        for step in range(steps):
            dropped = max(0, step - 4)
            (_, oldest), *later = turns[dropped : step + 1]
            rest = (piece for turn in later for piece in turn)
            yield Ask([system, oldest, goal, *actions[:dropped], *rest], [rng.randint(60, 120)])

    return Workload([list(task()) for _ in range(round(260 * scale))], clients=round(48 * scale))


def chats(rng: Random, scale: float) -> Workload:
    """All is sent again at each turn. The first turn, and half of the others, add an image."""

    def chat() -> Iterator[Ask]:
        pieces = [SYSTEM]
        for turn in range(rng.randint(2, 9)):
            if turn == 0 or rng.random() < 0.5:
                pieces.append(new_image(rng, log_normal(rng, 900, 2500)))
            pieces.append(new_text(rng, log_normal(rng, 40, 120)))
            yield Ask(pieces.copy(), [answer := log_normal(rng, 100, 264)])
            pieces.append(new_reply(rng, answer))

    sessions = [list(chat()) for _ in range(round(900 * scale))]
    return Workload(sessions, clients=round(96 * scale), is_streamed=True)


def rollouts(rng: Random, scale: float) -> Workload:
    """RL: eight copies at once of a new prompt."""

    def group() -> Ask:
        pieces = [SYSTEM, new_image(rng, log_normal(rng, 1000, 2500)), new_text(rng, 150)]
        return Ask(pieces, [log_normal(rng, 300, 900)] * 8)

    return Workload([[group()] for _ in range(round(700 * scale))], clients=round(64 * scale))


def ocr(rng: Random, scale: float) -> Workload:
    """One prompt, and never the same page."""
    prompt = Piece("ocr", 80)
    pages = (new_image(rng, log_normal(rng, 1300, 2500)) for _ in range(round(5000 * scale)))
    asks = [[Ask([prompt, page], [log_normal(rng, 400, 1000)])] for page in pages]
    return Workload(asks, clients=round(128 * scale))


def fewshot(rng: Random, scale: float) -> Workload:
    """One of 24 long texts, then a new image."""
    texts = [new_text(rng, 6000) for _ in range(24)]
    asks = [
        [Ask([rng.choice(texts), new_image(rng, 600)], [rng.randint(30, 80)])]
        for _ in range(round(6000 * scale))
    ]
    return Workload(asks, clients=round(64 * scale))


# `scale` is the number of engines over 8. The load and the number of requests grow with it.
WORKLOADS: dict[str, Callable[[Random, float], Workload]] = {
    draw.__name__: draw for draw in (llmd, mixed, osworld, chats, rollouts, ocr, fewshot)
}
