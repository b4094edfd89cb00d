"""Cuts a prompt into a chain of blocks, as a prefix cache sees it, and finds its opening.

A block's key stands for all of the prompt up to its end, so two requests share a key exactly when
they share that prefix. Blocks grow with their distance from the start, so a chain stays short.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import takewhile
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from .digest import digest_text
from .parts import Media, MediaFinder
from .sizes import BYTES_PER_TEXT_TOKEN, Kind
from .skeleton import Skeleton, Span, Text

# An engine shares no cached prefix between requests that differ in one of these.
_PARTITIONS = (
    *("model", "cache_salt", "extra_key", "lora_path", "chat_template", "chat_template_kwargs"),
    *("mm_processor_kwargs", "media_io_kwargs", "reasoning_effort"),
)
# The fields that become the prompt, in the order that chat templates put them.
_CONTENT = (
    *("tools", "system", "instructions", "messages", "input", "inputs", "prompt", "text", "texts"),
    *("query", "documents", "token_ids", "input_ids"),
)
_NOT_IN_THE_PROMPT = frozenset({"type", "cache_control"})

_FIRST_BLOCK = 256 * BYTES_PER_TEXT_TOKEN
_GROWTH = 5  # a later block adds a fifth to the text before it
MOST_BLOCKS = 128
# An option of up to this many characters is hashed as it is. Even fully escaped, it is too short
# for the skeleton to replace with a placeholder.
_LONGEST_NAME = 128
_LONGEST_TEXT = 2**20  # characters that are hashed; the rest only adds to the size
_TEXT_READ = 65_536  # characters; texts that share so long a prefix belong together anyway
_FIRST_WORDS = 128  # bytes
_FROM_THE_MODEL = ("function_call", "computer_call", "reasoning")


class Block(NamedTuple):
    """A piece of a prompt. Only a block of media has a `media` key, which is the file's own."""

    key: int
    kind: Kind
    tokens: int
    media: int | None = None


class _Mark(IntEnum):
    """The start of a turn."""

    QUESTION = auto()
    ANSWER = auto()


_QUESTION, _ANSWER = _Mark


def read_blocks(
    document: dict[str, Any], skeleton: Skeleton, finder: MediaFinder, media: Sequence[Media]
) -> tuple[tuple[Block, ...], range, int | None]:
    """Returns the prompt's blocks, the range of those in its opening, and its first words' key.

    The opening's blocks end after the system prompt and before the model's first turn. The last
    block is never among them, since the next turn will lengthen it and so change its key.
    """
    chain = _Chain()
    for name in filter(document.__contains__, _PARTITIONS):
        if (value := document[name]) is not None:
            chain.partition(f"{name}={_shortened(value, skeleton)!r}")
    content = list(map(document.__getitem__, filter(document.__contains__, _CONTENT)))
    pieces = _flatten(content, finder if media else None)
    if media:  # Media outside the text, such as `image_data`, are put first.
        placed = {piece.key for piece in pieces if type(piece) is Media}
        pieces[:0] = [item for item in media if item.key not in placed]
    first: dict[_Mark, int] = {}
    for piece in pieces:
        if type(piece) is str:
            chain.add_string(skeleton.text(piece))
        elif type(piece) is _Mark:
            first.setdefault(piece, len(chain.blocks))
        elif type(piece) is Media:
            chain.add_media(piece)
        elif type(piece) is bytes:
            chain.add_text(piece)
    stop = min(first.get(_ANSWER, len(chain.blocks)), MOST_BLOCKS)
    return chain.finish(), range(first.get(_QUESTION, 0), stop), _first_words(pieces, skeleton)


def chain_of_media(media: Sequence[Media], model: str | None) -> tuple[Block, ...]:
    """The blocks of a request of which only the media are known, such as a form."""
    chain = _Chain()
    chain.partition(f"model={model!r}")
    for item in media:
        chain.add_media(item)
    return chain.finish()


@dataclass(slots=True)
class Opening:
    """The turns before the model's first answer. Every later request of a conversation has them."""

    turns: list[Any]
    text: int | None  # the key of the user's text in those turns
    is_answered: bool


def read_opening(document: dict[str, Any], skeleton: Skeleton) -> Opening:
    messages = document.get("messages", document.get("input"))
    if not isinstance(messages, list):
        messages = [{"content": messages}]
    opening = list(takewhile(lambda turn: not is_answer(turn), messages))
    # Skip the system prompt, which may hold the time, and which many conversations share.
    turns = (turn for turn in opening if type(turn) is dict and turn.get("role", "user") == "user")
    hasher = None
    for text in (text for turn in turns for text in _texts(turn, skeleton)):
        if hasher is None:
            hasher = xxh3_64(b"text:")
        else:
            hasher.update(b"\0")
        hasher.update(text.encode(errors="surrogatepass"))
    return Opening(opening, hasher and hasher.intdigest(), len(opening) < len(messages))


def is_answer(turn: Any) -> bool:
    return type(turn) is dict and (
        turn.get("role") == "assistant" or turn.get("type") in _FROM_THE_MODEL
    )


def _texts(turn: dict[str, Any], skeleton: Skeleton) -> Iterator[str]:
    content = turn.get("content")
    for part in content if type(content) is list else [content]:
        if type(parsed := part.get("text") if type(part) is dict else part) is str:
            text = skeleton.text(parsed)
            yield text.decode(_TEXT_READ) if isinstance(text, Span) else text[:_TEXT_READ]


def _shortened(value: Any, skeleton: Skeleton) -> Any:
    """Returns `value` with each long text replaced by its key, so that it is cheap to hash."""
    if type(value) is str:
        text = skeleton.text(value)
        is_short = isinstance(text, str) and len(text) <= _LONGEST_NAME
        return text if is_short else digest_text("option", text)
    if type(value) is list:
        return [_shortened(item, skeleton) for item in value]
    if type(value) is dict:
        return {_shortened(key, skeleton): _shortened(value[key], skeleton) for key in value}
    return value


def _flatten(content: list[Any], finder: MediaFinder | None) -> list[str | bytes | Media | _Mark]:
    """The prompt's texts and media in order, and where each turn starts."""
    pieces: list[str | bytes | Media | _Mark] = []
    pending = content[::-1]
    while pending:
        node = pending.pop()
        if type(node) is str:
            pieces.append(node)
        elif type(node) is list:
            if node and isinstance(node[0], int):
                pieces.append(_pack_token_ids(node))
            else:
                pending += reversed(node)
        elif type(node) is dict and node.get("type") == "text":
            pending.append(node.get("text"))
        elif type(node) is dict:
            if is_answer(node):
                pieces.append(_ANSWER)
            elif node.get("role") == "user":
                pieces.append(_QUESTION)
            if finder and (media := finder.in_part(node)):
                pieces += media
            else:  # sorted, since clients order an object's fields as they please
                pending += map(node.__getitem__, sorted(node.keys() - _NOT_IN_THE_PROMPT))
    return pieces


def _first_words(pieces: list[str | bytes | Media | _Mark], skeleton: Skeleton) -> int | None:
    """A key for how the first turn with any text begins. A job's prompts tend to share it."""
    words = b""
    for piece in pieces:
        if type(piece) is str:
            text = skeleton.text(piece)
            start = text.decode(_FIRST_WORDS) if isinstance(text, Span) else text[:_FIRST_WORDS]
            words += start.encode(errors="surrogatepass")
        elif type(piece) is bytes:
            words += piece[:_FIRST_WORDS]
        if len(words) >= _FIRST_WORDS or (words and type(piece) is _Mark):
            break
    return xxh3_64_intdigest(words[:_FIRST_WORDS]) if words else None


def _pack_token_ids(ids: list[Any]) -> bytes:
    """Packs ids at four bytes each, so that they count like text at `BYTES_PER_TEXT_TOKEN`."""
    try:
        return array("I", ids).tobytes()
    except (TypeError, OverflowError):
        return b""


class _Chain:
    """Builds the blocks in order. Where a block ends depends only on what comes before it."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._hasher = xxh3_64()
        self._text = 0  # bytes
        self._text_in_blocks = 0  # bytes
        self._next_cut = _FIRST_BLOCK

    def partition(self, name: str) -> None:
        self._hasher.update(name.encode(errors="surrogatepass") + b"\0")

    def add_text(self, text: bytes) -> None:
        rest: bytes | memoryview = text
        while self._text + len(rest) >= self._next_cut:
            rest = memoryview(rest)
            room = self._next_cut - self._text
            self._hasher.update(rest[:room])
            rest = rest[room:]
            self._text = self._next_cut
            self._end_text()
            self._next_cut += max(_FIRST_BLOCK, self._next_cut // _GROWTH)
        self._hasher.update(rest)
        self._text += len(rest)

    def add_string(self, text: Text) -> None:
        if isinstance(text, str):
            self.add_text(text.encode(errors="surrogatepass"))
            return
        plain = text.decode(_LONGEST_TEXT)
        self.add_text(plain.encode(errors="surrogatepass"))
        if len(plain) == _LONGEST_TEXT:
            unread = text.end - text.start - _LONGEST_TEXT
            self._text += unread
            self._next_cut += unread

    def add_media(self, media: Media) -> None:
        self._end_text()
        self._hasher.update(media.key.to_bytes(8))
        self.blocks.append(Block(self._hasher.intdigest(), *media.size, media.key))

    def finish(self) -> tuple[Block, ...]:
        self._end_text()
        if len(self.blocks) <= MOST_BLOCKS:
            return tuple(self.blocks)
        blocks = self.blocks[:MOST_BLOCKS]
        rest = self.blocks[MOST_BLOCKS:]
        for kind in Kind:  # Merge the excess blocks by kind, so that their size still counts.
            if same := [block for block in rest if block.kind is kind]:
                key = self._hasher.intdigest() ^ kind
                blocks.append(Block(key, kind, sum(block.tokens for block in same)))
        return tuple(blocks)

    def _end_text(self) -> None:
        if tokens := (self._text - self._text_in_blocks) // BYTES_PER_TEXT_TOKEN:
            self.blocks.append(Block(self._hasher.intdigest(), Kind.TEXT, tokens))
            self._text_in_blocks = self._text
