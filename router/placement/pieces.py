"""Which requests belong together, because an engine would reuse the same piece for each.

A *piece* is an image, which an engine can reuse wherever it stands in a prompt, or a long text that
a prompt begins with. The router's queue and `limpet batch` both order requests by this.
"""

from collections.abc import Callable, Iterable, Iterator

from ..media.hints import RoutingHints
from .affinity import LONG_TEXT

# What an engine is taken to hold. Its encoder cache holds about one step's tokens.
IMAGES_HELD = 8
_TOKENS_HELD = 200_000
# The blocks of a text that count as pieces. They thin out, so that a long prompt costs little.
_TEXT_BLOCKS = frozenset((0, 1, 2, 3, 5, 7, 10, 14, 19, 25, 32))

Piece = tuple[int, int, bool]  # its key, its tokens, and whether it is an image


def pieces_of(hints: RoutingHints) -> Iterator[Piece]:
    sizes = {block.media: block.tokens for block in hints.blocks}
    for key in hints.media:
        yield key, sizes.get(key, 0), True
    tokens = 0
    for place, block in enumerate(hints.blocks):
        if block.media is not None:  # What follows can be shared only along with this file.
            break
        tokens += block.tokens
        if tokens >= LONG_TEXT and place in _TEXT_BLOCKS:
            yield block.key, tokens, False


def anchor_of(
    pieces: Iterable[Piece], uses: Callable[[int], int], requests: int, tokens: int
) -> int | None:
    """The key of the piece whose group a request should join, if it shares any.

    `uses` counts the requests that have a piece, among so many `requests` of so many `tokens`.
    The most used piece wins, so that the turns of a conversation all choose their first. But a logo
    or a system prompt comes round so often that it stays cached in any order. Such a piece counts
    only if the request shares no other.
    """

    def merit(piece: Piece) -> tuple[bool, int, int, int]:
        key, size, is_image = piece
        count = uses(key)
        needs_help = requests > IMAGES_HELD * count if is_image else tokens > _TOKENS_HELD * count
        return needs_help, count if needs_help else -count, size, key

    best = max((piece for piece in pieces if uses(piece[0]) > 1), key=merit, default=None)
    return best[0] if best else None
