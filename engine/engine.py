"""A request's way through the engine: digest, look up, encode what is new, schedule, stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack

from .generation.answer import Answer
from .generation.jobs import Encoding, Sequence
from .generation.worker import Worker
from .media.cache import EncoderCache
from .media.images import decode_image
from .media.resolver import MediaResolver
from .media.sources import read_media
from .metrics import Metrics
from .model.loading import LoadedModel
from .model.preprocessing import prepare_image
from .model.prompts import PromptBuilder
from .model.runner import ModelRunner
from .records import Chat, Delta, EncodedMedia, MediaFile, PreparedMedia, Prompt
from .settings import EngineSettings


class Engine:
    """Lives on the event loop, and sends all slow work to other threads."""

    def __init__(self, model: LoadedModel, settings: EngineSettings) -> None:
        self.model_name = settings.model
        self.context_length = model.context_length
        self.metrics = Metrics()
        self._model = model
        self._prompts = PromptBuilder(model)
        cache = EncoderCache(int(settings.mm_cache_gb * 2**30), self.metrics)
        self._media = MediaResolver(cache, self._encode, self.metrics)
        self._worker = Worker(ModelRunner(model), self.metrics)

    @property
    def is_alive(self) -> bool:
        return self._worker.is_alive

    async def generate(self, chat: Chat) -> AsyncGenerator[Delta]:
        """Yield a delta for each token. Closing the generator stops the work.

        A `RequestError` can come only before the first delta.
        """
        started = time.perf_counter()
        with ExitStack() as cleanup:
            with self.metrics.waiting.track_inprogress():
                prompt = await self._build_prompt(chat)
                answer = Answer(self._model, chat.sampling, len(prompt.token_ids))
                sequence = Sequence(prompt, answer)
                cleanup.enter_context(self._worker.running(sequence))
                delta = await sequence.channel.receive()
            self.metrics.first_token.observe(time.perf_counter() - started)
            self.metrics.prompt_tokens.inc(delta.prompt_tokens)

            with self.metrics.running.track_inprogress():
                while True:
                    self.metrics.generation_tokens.inc()
                    yield delta
                    if delta.finish_reason:
                        return
                    delta = await sequence.channel.receive()

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.stop)

    async def _build_prompt(self, chat: Chat) -> Prompt:
        text = await asyncio.to_thread(self._prompts.render, chat)
        files = await asyncio.to_thread(self._read_files, chat)
        media = await self._media.resolve(files)
        return await asyncio.to_thread(self._prompts.build, text, media, chat.sampling.max_tokens)

    def _read_files(self, chat: Chat) -> list[MediaFile]:
        options = self._model.processor_kwargs
        return [read_media(image, options, chat.cache_salt) for image in chat.images]

    async def _encode(self, file: MediaFile) -> EncodedMedia:
        encoding = Encoding(await asyncio.to_thread(self._prepare, file))
        with self._worker.running(encoding):
            return await encoding.channel.receive()

    def _prepare(self, file: MediaFile) -> PreparedMedia:
        return prepare_image(self._model, file.key, decode_image(file.data))
