"""A request's body, with a slot for each file, from which any engine's version can be written.

vLLM decodes every file that it is sent, even one that it has cached. But a part may carry a name
(`uuid`), and later only that name. So a slot is written in one of three ways: as the client sent
it, whole with a name, or as the name alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from blake3 import blake3

from .skeleton import Buffer, Piece, Span

Fragment = bytes | slice  # A slice is a range of the template's source.


class File(NamedTuple):
    """What the scheduler knows of a file that could be left out."""

    key: int  # a quick hash of all that goes into its name. A collision costs only a miss.
    field: str  # of the part that holds it, such as `video_url`
    size: int  # the bytes that leaving it out saves
    is_url: bool = False


class Naming(NamedTuple):
    """How one attempt's engine is to get the files."""

    is_vllm: bool = False  # Routers may name files there, so clients' own names are replaced.
    fields: frozenset[str] = frozenset()  # Files in these go under a name.
    left_out: frozenset[int] = frozenset()  # Files with these keys go by their name alone.
    has_doubtful_file: bool = False  # One goes whole, but the engine's cache may still fail on it.

    @property
    def may_miss(self) -> bool:
        return bool(self.left_out) or self.has_doubtful_file


@dataclass(slots=True)
class Slot:
    """The value of the field that holds a part's file, and the `uuid` that may follow it."""

    field: str
    value: Sequence[Fragment]
    key: int | None  # None if it is never left out
    is_always_named: bool  # as a client's own uuid is, and any file that must be kept apart
    name: str | None = None  # Unless it is given, it is worked out when it is first needed.
    named_after: tuple[bytes, Sequence[Fragment]] = (b"", ())  # a preamble, and the file


@dataclass(slots=True)
class Template:
    """It copies no file: each is a range of `source`, which may be swapped for an equal buffer."""

    source: Piece
    pieces: Sequence[Fragment | Slot]
    is_needed: bool = False  # The source itself is not fit for any engine.
    has_own_names: bool = False  # The source has a client's own names, and is not fit for vLLM.
    slots: Sequence[Slot] = field(default=(), repr=False)

    @property
    def written(self) -> int:
        """The bytes that it holds beside its source."""
        size = 0
        for piece in self.pieces:
            for fragment in piece.value if type(piece) is Slot else (piece,):
                if type(fragment) is bytes:
                    size += len(fragment)
        return size

    @property
    def fields(self) -> frozenset[str]:
        return frozenset([slot.field for slot in self.slots])

    def clear(self) -> None:
        """Frees its memory now, whoever still refers to it."""
        self.source = b""
        self.pieces = self.slots = ()

    def bytes_to_hash(self, naming: Naming) -> int:
        """How much work `write` will have."""
        size = 0
        for slot in self.slots:
            if slot.name is None and _is_named(slot, naming):
                size += size_of(slot.named_after[1])
        return size

    def write(self, naming: Naming) -> list[Piece]:
        """Returns the body for one attempt. It is the source's own bytes if nothing need change."""
        source = memoryview(self.source)
        must_change = self.is_needed or (naming.is_vllm and self.has_own_names)
        if not must_change and naming.fields.isdisjoint(self.fields):
            return [source]
        fragments: list[Fragment] = []
        for piece in self.pieces:
            if not isinstance(piece, Slot):
                fragments.append(piece)
                continue
            fragments += (b"null",) if piece.key in naming.left_out else piece.value
            if _is_named(piece, naming):
                piece.name = piece.name or self._digest(*piece.named_after)
                fragments.append(b',"uuid":"%b"' % piece.name.encode())
        return [source[each] if isinstance(each, slice) else each for each in fragments]

    def _digest(self, preamble: bytes, fragments: Iterable[Fragment]) -> str:
        hasher = blake3(preamble)
        for fragment in fragments:
            for chunk in self._unescaped(fragment) if isinstance(fragment, slice) else [fragment]:
                hasher.update(chunk)
        return hasher.hexdigest()

    def _unescaped(self, string: slice) -> Iterator[bytes | memoryview]:
        """Some languages write `/` or `+` in JSON as escapes, but the file is the same."""
        text = memoryview(self.source)[string]
        if isinstance(self.source, memoryview):  # A file on disk cannot be searched in place.
            buffer: Buffer = bytes(text)
            start = 0
        else:
            buffer = self.source
            start = string.start
        end = start + len(text)
        if buffer.find(b"\\", start, end) < 0:
            yield text
            return
        yield b'"'
        for chunk in Span(buffer, start + 1, end - 1).chunks():
            # A quote or a backslash stays escaped, so that no two values give the same bytes.
            yield chunk.replace("\\", "\\\\").replace('"', '\\"').encode(errors="surrogatepass")
        yield b'"'


def size_of(fragments: Iterable[Fragment]) -> int:
    size = 0
    for each in fragments:
        size += each.stop - each.start if isinstance(each, slice) else len(each)
    return size


def _is_named(slot: Slot, naming: Naming) -> bool:
    return slot.is_always_named or slot.field in naming.fields
