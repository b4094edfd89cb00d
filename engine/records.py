"""The frozen records that pass between the engine's stages, in the order that they arise."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from .generation.records import SamplingParams

Kind = Literal["image", "video"]


@dataclass(frozen=True)
class MediaRef:
    """An image or video as the client named it. `param` is its place in the request, for errors."""

    kind: Kind
    url: str = field(repr=False)
    param: str

    @property
    def is_remote(self) -> bool:
        return self.url[:64].lstrip().lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | MediaRef, ...] = field(repr=False)


@dataclass(frozen=True)
class Chat:
    """A valid request, free of any API's spelling."""

    messages: tuple[Message, ...]
    sampling: SamplingParams
    cache_salt: str | None = None

    @property
    def media(self) -> list[MediaRef]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, MediaRef)]


@dataclass(frozen=True)
class MediaFile:
    """A file's bytes, not yet decoded, and the digest under which its encoding is cached."""

    key: bytes
    kind: Kind
    data: bytes = field(repr=False)
    param: str


@dataclass(frozen=True)
class PreparedMedia:
    """One item, ready for the vision encoder. `inputs` are named as the processor names them."""

    key: bytes
    kind: Kind
    expansion: str
    inputs: Mapping[str, Tensor]


@dataclass(frozen=True)
class EncodedMedia:
    """All that a prompt needs of one item, so that a cache hit never opens the file.

    `expansion` replaces the item's placeholder in the prompt. It is text and not token ids,
    because its edges can merge with the text around it (Gemma's newlines do). `tensors` are
    the family's own: features, and whatever places them, such as a grid's size.
    """

    key: bytes
    kind: Kind
    expansion: str
    tensors: Mapping[str, Tensor]

    @property
    def nbytes(self) -> int:
        return len(self.expansion) + sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...] = field(repr=False)
    media: tuple[EncodedMedia, ...]
