"""Times each kind of work on one engine, and writes the times as an access log for replay."""

import asyncio
import json
import time
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from secrets import token_bytes, token_hex
from typing import Any, NamedTuple

from limpet.router.media.hints import read_hints
from limpet.router.telemetry.access_log import FORMAT, describe_block
from limpet.tools.batch.file_types import PDF, UNKNOWN, Medium, type_of
from limpet.tools.errors import CommandError
from limpet.tools.replay.log_entries import CHECK_ID

from .client import NameUnknown, RequestFailed
from .pictures import new_picture
from .subjects import Subject

_ROUNDS = 3
_TEXT_BYTES = (400, 2_000, 8_000, 20_000)
_USUAL_CONTEXT = 4096  # tokens, if the engine does not say
_LONG_ANSWER = 48
_AT_ONCE = 8
_SMALL_SIDE = 448
_USUAL_SIDE = 980
_LARGE_SIDE = 2240
_SMALL_CONTEXT = 2048  # tokens. In less, a picture of the usual size may not fit.
_FILL_TOKENS = 40_000  # more than the encoder cache that `limpet up` sets
_WORDS = "the a of to and in total page report price order market table figure note year sum cost"


class File(NamedTuple):
    """A picture or a video that no engine has seen, and the name under which vLLM will keep it."""

    field: str
    url: str
    name: str


class OwnFile(NamedTuple):
    """A file of the user's own, since the time to decode one depends on what is in it."""

    field: str
    mime_type: str
    content: bytes

    @classmethod
    def read(cls, path: Path) -> "OwnFile":
        kind = type_of(content := path.read_bytes())
        if kind not in (PDF, UNKNOWN) and Medium.PICTURE in kind.media:
            return cls("image_url", kind.mime_type or "image/png", content)
        if kind is not UNKNOWN and Medium.VIDEO in kind.media:
            return cls("video_url", "video/mp4", content)
        raise CommandError(f"--sample: {path} is {kind.name}. Give a picture or a video")

    def anew(self) -> File:
        """Bytes after a file's end make it new to every cache. These are a padding box in MP4."""
        content = self.content + (24).to_bytes(4) + b"free" + token_bytes(16)
        url = f"data:{self.mime_type};base64,{b64encode(content).decode()}"
        return File(self.field, url, token_hex(32))


class Timer:
    """Each request differs from an earlier one in one kind of work, so that each cost shows.

    Its methods raise RequestFailed.
    """

    def __init__(self, subject: Subject, *, takes_names: bool, kv_tokens: int | None) -> None:
        self.lines: list[dict[str, Any]] = []
        self._subject = subject
        self._takes_names = takes_names
        self._kv_tokens = kv_tokens
        self._rng = Random()
        self._context = subject.record.max_model_len or _USUAL_CONTEXT
        self._side = _SMALL_SIDE if self._context < _SMALL_CONTEXT else _USUAL_SIDE

    async def warm_up(self, samples: Sequence[OwnFile]) -> None:
        """An engine's first file of each kind can pay for loading and compiling."""
        for file in (await _picture(self._side), *(each.anew() for each in samples)):
            await self._ask(file, "Hello", tokens=4)
        self.lines.clear()

    async def time_texts(self) -> None:
        """New texts show prefill. Their repeats show the fixed costs, and long answers a step."""
        # A token has at least one byte, so each of these fits.
        for size in [each for each in _TEXT_BYTES if each < 0.8 * self._context] * _ROUNDS:
            text = self._text(size)
            for tokens in (1, 1, _LONG_ANSWER):
                await self._ask(text, tokens=tokens)
        for _ in range(_ROUNDS):
            texts = [self._text(100) for _ in range(_AT_ONCE)]
            await asyncio.gather(*(self._ask(text, tokens=_LONG_ANSWER) for text in texts))

    async def time_files(self, samples: Sequence[OwnFile]) -> None:
        """A new file costs everything, a whole repeat its decoding, and one by name nothing.

        Behind new text it costs its prefill. The last requests show whether the API server and the
        model slow each other down.
        """
        for side in (_SMALL_SIDE, _LARGE_SIDE):  # These show how many tokens a size becomes.
            with suppress(RequestFailed):  # The larger may not fit the model's context.
                await self._ask(await _picture(side), self._text(40))
        for _ in range(_ROUNDS):
            for sample in [*samples, *([] if _has_picture(samples) else [None])]:
                file = sample.anew() if sample else await _picture(self._side)
                question = self._text(40)
                await self._ask(file, question)
                await self._ask(file, question)
                await self._ask(file, question, by_name=True)
                await self._ask(self._text(40), file, question, by_name=True)
                repeats = (self._ask(file, question) for _ in range(3))
                await asyncio.gather(self._ask(self._text(100), tokens=_LONG_ANSWER), *repeats)

    async def time_encoder_cache(self, samples: Sequence[OwnFile], seconds: float) -> None:
        """Sends many pictures, and then asks about ever older ones, behind new text."""
        deadline = time.monotonic() + seconds
        own = [each for each in samples if each.field == "image_url"]
        pictures: list[File] = []
        tokens = 0
        while tokens < _FILL_TOKENS and time.monotonic() < deadline:
            pictures.append(own[0].anew() if own else await _picture(self._side))
            tokens += await self._ask(pictures[-1], "Well?")
        for picture in reversed(pictures):
            await self._ask(self._text(40), picture, "Well?", by_name=True)

    def _text(self, size: int) -> str:
        words = " ".join(self._rng.choices(_WORDS.split(), k=size // 2))
        return f"{token_hex(4)} {words}"[:size]

    async def _ask(self, *content: str | File, tokens: int = 1, by_name: bool = False) -> int:
        """Notes the request's time, and returns the tokens in its prompt."""
        record = self._subject.record
        by_name &= self._takes_names
        body: dict[str, Any] = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"model": record.model} if record.model else {}

        def with_parts(*, names: bool, payloads: bool) -> bytes:
            parts = [_part(each, has_name=names, has_payload=payloads) for each in content]
            return json.dumps(body | {"messages": [{"role": "user", "content": parts}]}).encode()

        hints = read_hints(with_parts(names=False, payloads=True))
        sent = with_parts(names=self._takes_names, payloads=not by_name)
        began = time.time()
        try:
            seconds, usage = await self._subject.client.stream(sent)
        except NameUnknown:
            if not by_name:
                raise
            # A small processor cache has dropped the file already, so it must go whole.
            return await self._ask(*content, tokens=tokens)
        self.lines.append(
            {
                "limpet_log": FORMAT,
                "id": CHECK_ID,
                "time": round(began, 4),
                "headers_seconds": round(seconds.headers, 4),
                "first_byte_seconds": seconds.first_token and round(seconds.first_token, 4),
                "seconds": round(seconds.end, 4),
                "stream": True,
                "model": record.model,
                "engine": record.name,
                "attempts": [{"kv_tokens": self._kv_tokens}],
                "media": [f"{key:016x}" for key in hints.media],
                "blocks": list(map(describe_block, hints.blocks)),
                "prompt_tokens": usage.prompt,
                "output_tokens": usage.output,
                "files_not_sent": len(hints.media) if by_name else 0,
            }
        )
        return usage.prompt


def _has_picture(samples: Sequence[OwnFile]) -> bool:
    return any(each.field == "image_url" for each in samples)


async def _picture(side: int) -> File:
    return File("image_url", await asyncio.to_thread(new_picture, side), token_hex(32))


def _part(content: str | File, *, has_name: bool, has_payload: bool) -> dict[str, Any]:
    if isinstance(content, str):
        return {"type": "text", "text": content}
    part = {"type": content.field, content.field: {"url": content.url} if has_payload else None}
    return part | ({"uuid": content.name} if has_name else {})
