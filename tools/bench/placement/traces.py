"""Reads a trace: the order and sizes of real requests, with no content."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random

from pydantic import BaseModel, Field, ValidationError

from limpet.tools.replay.lines import read_entries

from ..contenders import BenchError
from .prompts import Piece
from .workloads import SYSTEM, Ask, Workload, new_text

_BLOCK = 512
_IMAGE, _QUESTION, _ANSWER = 400, 30, (2, 4)  # tokens, where a trace gives none
_JITTER = 3.0  # seconds, since traces round their times so coarsely that requests come in clumps
_LONGEST_DAYS = 7  # idle time costs too, since routers go on reading the gauges


class TraceLine(BaseModel):
    """One request. Equal ids mean equal content, and a block's id stands for all before it too."""

    t: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    images: list[str | int] | None = None
    blocks: list[str | int] | None = None
    in_tokens: int | None = Field(default=None, ge=1, le=2**24)
    out_tokens: int | None = Field(default=None, ge=0, le=2**20)


def read_trace(path: Path, most: int | None = None) -> list[TraceLine]:
    """Its first `most` requests. One bad line fails it, since a gap would change the traffic."""
    lines: list[TraceLine] = []
    entries = read_entries(str(path), lambda _: None)
    for place, text in islice((each for each in entries if str(each.content).strip()), most):
        try:
            lines.append(_parse(text))
            if (lines[-1].t is None) != (lines[0].t is None):
                raise ValueError("either every request has a time, t, or none has")
        except ValueError as error:
            raise BenchError(f"{path}, {place}: {error}") from None
    if not lines:
        raise BenchError(f"{path} holds no requests")
    times = [line.t or 0 for line in lines]
    if max(times) - min(times) > _LONGEST_DAYS * 86_400:
        raise BenchError(f"{path} spans over {_LONGEST_DAYS} days: t must be in seconds")
    return lines


def _parse(text: str | Exception) -> TraceLine:
    if not isinstance(text, str):
        raise ValueError(str(text))
    try:
        line = TraceLine.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        cause = "it is not JSON" if first["type"] == "json_invalid" else first["msg"]
        raise ValueError(": ".join([*map(str, first["loc"][:1]), cause])) from None
    if not (line.images or line.blocks or line.in_tokens):
        raise ValueError("it has none of images, blocks and in_tokens")
    return line


def workload_of(lines: list[TraceLine], rng: Random, speed: float, clients: int) -> Workload:
    """A trace with times is played `speed` times as fast, and one without by `clients`."""
    asks = [[Ask(list(_pieces(line, rng)), [_answer(line, rng)])] for line in lines]
    if any(line.t is None for line in lines):
        return Workload(asks, clients=clients)
    start = min(line.t or 0 for line in lines)
    times = [((line.t or 0) - start + rng.uniform(0, _JITTER)) / speed for line in lines]
    return Workload(asks, times, is_streamed=True)


def _pieces(line: TraceLine, rng: Random) -> Iterator[Piece]:
    if not line.blocks:
        yield SYSTEM
    yield from (Piece(f"image {name}", _IMAGE, "image") for name in line.images or ())
    if not line.blocks:
        yield new_text(rng, line.in_tokens or _QUESTION)
        return
    total = line.in_tokens or _BLOCK * len(line.blocks)
    for place, name in enumerate(line.blocks):
        tokens = min(_BLOCK, max(1, total - place * _BLOCK))
        yield Piece(f"block {name} {tokens}", tokens)


def _answer(line: TraceLine, rng: Random) -> int:
    return rng.randint(*_ANSWER) if line.out_tokens is None else max(1, line.out_tokens)
