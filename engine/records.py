"""The frozen records that pass between the engine's stages, in the order that they arise."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

Ending = Literal["new turn", "closed", "continued"]  # what follows a prompt's last message
Kind = Literal["image", "video"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class PartOption:
    """A field of a media part that asks for something, such as `detail`. It is not checked yet."""

    name: str
    value: object = field(repr=False)
    param: str


@dataclass(frozen=True)
class MediaRef:
    """An image or video as the client named it. `param` is its place in the request, for errors."""

    kind: Kind
    url: str = field(repr=False)
    param: str
    options: tuple[PartOption, ...] = ()

    @property
    def is_remote(self) -> bool:
        return self.url[:64].lstrip().lower().startswith(("http://", "https://"))

    @property
    def is_local(self) -> bool:
        return self.url[:64].lstrip().lower().startswith("file://")


@dataclass(frozen=True)
class Message:
    """One turn of a chat: its text and media, in the order in which they were sent."""

    role: str
    parts: tuple[str | MediaRef, ...] = field(repr=False)


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen, and when its answers end."""

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str | None = field(default=None, repr=False)  # in llguidance's format
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    include_stop_string: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each token's own


@dataclass(frozen=True)
class FrameOptions:
    """How a request's videos are read, before the processor's own options apply.

    Of a file, at most `num_frames` are taken, and at most `fps` for each second. A list of frames
    is cut after `num_frames`, and the other fields describe the video that it was taken from.
    """

    num_frames: int | None = None
    fps: float | None = None
    frames_indices: tuple[int, ...] = ()
    total_num_frames: int | None = None
    duration: float | None = None
    do_sample_frames: bool = False  # whether the processor samples a list as it would a file


@dataclass(frozen=True)
class Chat:
    """A validated request, in terms that do not depend on the HTTP API."""

    messages: tuple[Message, ...]
    sampling: SamplingParams
    cache_salt: str | None = None
    processor_kwargs: Mapping[str, object] = field(default_factory=dict)
    template_kwargs: Mapping[str, object] = field(default_factory=dict, repr=False)
    ending: Ending = "new turn"
    frame_options: FrameOptions = FrameOptions()

    @property
    def salt(self) -> bytes:
        """Stands for `cache_salt`, which may be of any length, in the keys of what is kept."""
        return hashlib.sha256(ascii(self.cache_salt).encode()).digest()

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
    options: Mapping[str, Any] | None = None  # for the processor, in place of the engine's own
    frame_options: FrameOptions = FrameOptions()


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

    @property
    def is_outline(self) -> bool:
        return self.tensors["features"].is_meta

    def outline(self) -> "EncodedMedia":
        """All that lays the item out in a prompt. Its features keep their shape, and no values."""
        tensors = {
            name: tensor.to("meta") if name.startswith("features") else tensor
            for name, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors)


@dataclass(frozen=True)
class Prompt:
    """The decoder's whole input: token ids, and the media for their placeholders, in order."""

    token_ids: tuple[int, ...] = field(repr=False)
    media: tuple[EncodedMedia, ...]
    # The files of the media that is here in outline, in case its features are needed after all.
    unencoded: tuple[MediaFile, ...] = ()


@dataclass(frozen=True)
class Logprob:
    """A token's log probability before biases and penalties, with the likeliest alternatives."""

    token: bytes  # not always whole characters
    value: float
    alternatives: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Delta:
    """What one token added to an answer, and the counts so far. The last has a finish reason."""

    index: int  # of the answer, among a request's `n`
    token_id: int
    text: str
    logprob: Logprob | None
    prompt_token_ids: tuple[int, ...] = field(repr=False)
    cached_tokens: int
    completion_tokens: int
    finish_reason: FinishReason | None

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_token_ids)
