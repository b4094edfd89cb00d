"""From a request to a prompt: digest its media, look it up, and encode what is new."""

import asyncio
from collections.abc import Awaitable, Callable

from .media.cache import EncoderCache
from .media.images import decode_image
from .media.resolver import MediaResolver
from .media.sources import read_media
from .metrics import Metrics
from .model.loading import LoadedModel
from .model.preprocessing import prepare_image
from .model.prompts import PromptBuilder
from .records import Chat, EncodedMedia, MediaFile, PreparedMedia, Prompt
from .settings import EngineSettings


class PromptMaker:
    def __init__(
        self,
        model: LoadedModel,
        settings: EngineSettings,
        metrics: Metrics,
        encode: Callable[[PreparedMedia], Awaitable[EncodedMedia]],
    ) -> None:
        self._model = model
        self._encode = encode
        self._prompts = PromptBuilder(model)
        cache = EncoderCache(int(settings.mm_cache_gb * 2**30), metrics)
        self._media = MediaResolver(cache, self._prepare_and_encode, metrics)

    async def make(self, chat: Chat) -> Prompt:
        text = await asyncio.to_thread(self._prompts.render, chat)
        files = await asyncio.to_thread(self._read_files, chat)
        media = await self._media.resolve(files)
        return await asyncio.to_thread(self._prompts.build, text, media, chat.sampling.max_tokens)

    async def close(self) -> None:
        pass

    def _read_files(self, chat: Chat) -> list[MediaFile]:
        options = self._model.processor_kwargs
        return [read_media(image, options, chat.cache_salt) for image in chat.images]

    async def _prepare_and_encode(self, file: MediaFile) -> EncodedMedia:
        return await self._encode(await asyncio.to_thread(self._prepare, file))

    def _prepare(self, file: MediaFile) -> PreparedMedia:
        return prepare_image(self._model, file.key, decode_image(file.data))
