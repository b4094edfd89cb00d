"""A request's way through the engine: digest, look up, encode what is new, schedule, stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack

from .generation.answer import Answer
from .generation.jobs import Encoding, Sequence
from .generation.records import Delta
from .generation.worker import Worker
from .metrics import Metrics
from .model.loading import LoadedModel
from .model.runner import ModelRunner
from .prompting import PromptMaker
from .records import Chat, EncodedMedia, PreparedMedia
from .settings import EngineSettings


class Engine:
    """Lives on the event loop, and sends all slow work to other threads."""

    def __init__(self, model: LoadedModel, settings: EngineSettings) -> None:
        self.model_name = settings.model
        self.settings = settings
        self.context_length = model.context_length
        self.metrics = Metrics()
        self._model = model
        self._prompts = PromptMaker(model, settings, self.metrics, self._encode)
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
                prompt = await self._prompts.make(chat)
                answer = Answer(self._model, chat.sampling, len(prompt.token_ids), 0)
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
        await self._prompts.close()
        await asyncio.to_thread(self._worker.stop)

    async def _encode(self, media: PreparedMedia) -> EncodedMedia:
        encoding = Encoding(media)
        with self._worker.running(encoding):
            return await encoding.channel.receive()
