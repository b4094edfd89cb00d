"""Finds the ways of writing a prompt that waste a prefix cache."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from xxhash import xxh3_64

from limpet.router.media.blocks import Block

from .records import Request

_WORTH_MOVING = 0.03  # the least share of requests whose image repeats behind a new text
_MOST_ADDED = 4  # images that one turn of an agent is taken to add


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


def count_sliding_windows(requests: Iterable[Request]) -> int:
    """Counts the requests that go on from an earlier one's last images, but leave out older ones.

    All that follows a dropped image has moved, so none of it is a prefix hit.
    """
    by_last_image: dict[int, tuple[int, ...]] = {}
    count = 0
    for request in requests:
        if len(media := request.hints.media) < 2:
            continue
        kept = reversed(media[-1 - _MOST_ADDED : -1])
        earlier = next(filter(None, map(by_last_image.get, kept)), ())
        count += media[: len(earlier)] != earlier
        by_last_image[media[-1]] = media
    return count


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
