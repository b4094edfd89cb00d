"""Turns what a router saw of a prompt into what an engine must compute."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from random import Random

from xxhash import xxh3_64

from limpet.router.media.blocks import Block, chain_of_media
from limpet.router.media.parts import Media
from limpet.router.media.sizes import Kind
from limpet.router.placement.traffic import Prices
from limpet.tools.simulator.traffic import Part

from .records import Request

QUESTION_TOKENS = 100  # where a log has no sizes
_WORTH_MOVING = 0.03  # the least share of requests whose image repeats behind a new text


class Sizer:
    """Scales the guessed sizes to the engines' counts. A prefix has one size in every request."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._prices = Prices()
        self._parts: dict[int, Part] = {}
        self._rng = Random(0)
        for request in requests:
            if request.prompt_tokens:
                self._prices.calibrate(request.hints.blocks, request.prompt_tokens)

    def parts(self, request: Request) -> list[Part]:
        hints = request.hints
        blocks = hints.blocks or (
            *chain_of_media(list(map(Media, hints.media)), hints.model),
            Block(self._rng.getrandbits(64), Kind.TEXT, QUESTION_TOKENS),
        )
        return [
            self._parts.setdefault(block.key, _part_of(block, price))
            for block, price in zip(blocks, self._prices.of(blocks), strict=True)
        ]


def _part_of(block: Block, price: float) -> Part:
    """A file whose size was guessed from its length has no image's header, so it is a video."""
    return Part(block.key, max(1, round(price)), block.media, is_video=block.kind is Kind.FILE)


def put_images_first(requests: Sequence[Request]) -> list[Request] | None:
    """Moves each repeated image ahead of the text that varies before it. None if few would move."""
    groups: dict[tuple[str | None, int], list[int]] = defaultdict(list)
    for place, request in enumerate(requests):
        for block in request.hints.blocks:
            if block.media is not None:
                groups[request.hints.model, block.media].append(place)
                break
    moved, hidden_repeats = list(requests), 0
    for places in groups.values():
        openings = {_leading_text(requests[place].hints.blocks) for place in places}
        if len(openings) > 1:
            hidden_repeats += len(openings) - 1
            columns = zip(*openings, strict=False)
            shared = len(list(takewhile(lambda blocks: len(set(blocks)) == 1, columns)))
            for place in places:
                moved[place] = _move_images(requests[place], shared)
    return moved if hidden_repeats > _WORTH_MOVING * len(requests) else None


def _leading_text(blocks: Sequence[Block]) -> tuple[Block, ...]:
    return tuple(takewhile(lambda block: block.media is None, blocks))


def _move_images(request: Request, to: int) -> Request:
    blocks = request.hints.blocks
    start = len(_leading_text(blocks))
    images = list(takewhile(lambda block: block.media is not None, blocks[start:]))
    chain = list(blocks[:to])
    hasher = xxh3_64(ascii((request.hints.model, chain[-1:])).encode())
    for block in (*images, *blocks[to:start], *blocks[start + len(images) :]):
        hasher.update((block.key if block.media is None else block.media).to_bytes(8))
        chain.append(block._replace(key=hasher.intdigest()))
    return replace(request, hints=replace(request.hints, blocks=tuple(chain)))
