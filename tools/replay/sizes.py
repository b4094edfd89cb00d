"""Turns the router's guesses at a prompt's size into the tokens that an engine makes of it."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import log2
from random import Random
from statistics import median

from limpet.router.media.blocks import Block, chain_of_media
from limpet.router.media.parts import Media
from limpet.router.media.sizes import Kind
from limpet.tools.simulator.traffic import Part

from .records import Request

QUESTION_TOKENS = 100  # where a log has no sizes
_LONG_TEXT = 100  # tokens. In a shorter prompt, the chat template makes most of the count.

_Point = tuple[float, float]  # a file's guessed size, and its real one


class Sizer:
    """Learns from the requests that an engine has counted. A prefix has one size in every request.

    What is new in such a request gets the part of its count that is still unexplained. Other text
    goes by the usual rate, and other files by the counted files that are nearest in size.
    """

    def __init__(self, requests: Iterable[Request]) -> None:
        counted = [(each.hints.blocks, each.prompt_tokens or 0) for each in requests]
        counted = [(blocks, tokens) for blocks, tokens in counted if blocks and tokens]
        self.has_counts = bool(counted)
        self._text_rate = _text_rate(counted)
        self._parts: dict[int, Part] = {}
        self._file_tokens: dict[int | None, float] = {}
        self._rng = Random(0)
        self._curves: dict[Kind, list[_Point]] = {}
        points = defaultdict[Kind, list[_Point]](list)
        for blocks, tokens in counted:
            for file in self._share_out(blocks, tokens):
                points[file.kind].append((file.tokens, self._file_tokens[file.media]))
        self._curves = {kind: _curve_through(found) for kind, found in points.items()}

    def parts(self, request: Request) -> list[Part]:
        hints = request.hints
        blocks = hints.blocks or (
            *chain_of_media(list(map(Media, hints.media)), hints.model),
            Block(self._rng.getrandbits(64), Kind.TEXT, QUESTION_TOKENS),
        )
        return [self._parts.get(each.key) or self._add(each, self._guess(each)) for each in blocks]

    def _share_out(self, blocks: Sequence[Block], tokens: float) -> list[Block]:
        """Sizes the new blocks so that all add up to `tokens`. Returns the new files among them."""
        new = [block for block in blocks if block.key not in self._parts]
        files = [each for each in new if each.media is not None]
        files = [each for each in files if each.media not in self._file_tokens]
        unknown = files or [block for block in new if block.media is None]
        known = sum(self._guess(block) for block in blocks if block not in unknown)
        guessed = sum(block.tokens for block in unknown) or 1
        for block in unknown:
            self._add(block, (tokens - known) * block.tokens / guessed)
        for block in new:
            if block.key not in self._parts:
                self._add(block, self._guess(block))
        return files

    def _guess(self, block: Block) -> float:
        if part := self._parts.get(block.key):
            return part.tokens
        if block.media is None:
            return block.tokens * self._text_rate
        if block.media in self._file_tokens:
            return self._file_tokens[block.media]
        curve = self._curves.get(block.kind)
        return _read_off(curve, block) if curve else block.tokens

    def _add(self, block: Block, tokens: float) -> Part:
        # A file whose size was guessed from its length has no image's header, so it is a video.
        is_video = block.kind is Kind.FILE
        part = Part(block.key, max(1, round(tokens)), block.media, is_video, block.tokens)
        self._parts[block.key] = part
        if block.media is not None:
            self._file_tokens.setdefault(block.media, part.tokens)
        return part


def _text_rate(counted: Iterable[tuple[Sequence[Block], int]]) -> float:
    rates = []
    for blocks, tokens in counted:
        guess = sum(block.tokens for block in blocks)
        if guess >= _LONG_TEXT and all(block.media is None for block in blocks):
            rates.append(tokens / guess)
    return median(rates or [1])


def _curve_through(points: Iterable[_Point]) -> list[_Point]:
    """Gives one point for all the files of about one size, the smallest first."""
    alike = defaultdict[int, list[_Point]](list)
    for guess, tokens in points:
        alike[round(2 * log2(guess + 1))].append((max(guess, 1), tokens))
    return sorted(
        (median(guess for guess, _ in group), median(tokens for _, tokens in group))
        for group in alike.values()
    )


def _read_off(curve: Sequence[_Point], block: Block) -> float:
    """Beyond the curve, an image goes on as its last stretch does. That is flat past a model's cap.

    A video's tokens follow from a fixed number of frames, so there it takes the nearest point's.
    """
    place = bisect(curve, (block.tokens,))
    if block.kind is not Kind.IMAGE and place in (0, len(curve)):
        return curve[-1 if place else 0][1]
    place = min(place, len(curve) - 1)
    low_guess, low = curve[place - 1] if place else (0, 0)
    high_guess, high = curve[place]
    slope = max(0, high - low) / (high_guess - low_guess)
    return high + slope * (block.tokens - high_guess)
