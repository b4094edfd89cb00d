"""A request's way through the engine: make its prompt, lay it out, schedule it, stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import ExitStack

from .generation.answer import start_answers
from .generation.jobs import Encoding, FeaturesWanted, Generation, PrefixReset
from .generation.scheduler import Scheduler
from .generation.worker import Worker
from .input_processor import InputProcessor
from .metrics import Metrics
from .model.layout import lay_out
from .model.loading import LoadedModel
from .model.runner import ModelRunner
from .records import Chat, Delta, EncodedMedia, PreparedMedia
from .settings import EngineSettings

# Prompt tokens in one step: enough to keep the device busy, and few enough for streams to flow.
_CHUNK = {"cpu": 128, "cuda": 2048}


class Engine:
    """Turns chats into tokens. It lives on the event loop, and sends all slow work to threads."""

    def __init__(self, model: LoadedModel, settings: EngineSettings) -> None:
        self.settings = settings
        self.context_length = model.context_length
        self.generation_config: Mapping[str, object] = model.network.generation_config.to_dict()
        self.metrics = metrics = Metrics()
        self.metrics.seats.set(settings.max_num_seqs)
        loop = asyncio.get_running_loop()
        self.crash: asyncio.Future[BaseException] = loop.create_future()
        self._model = model
        self._inputs = InputProcessor(
            model, settings, metrics, self._encode, model.memory.prefix_tokens
        )
        self._worker = Worker(
            ModelRunner(model),
            Scheduler(model.memory, settings.max_num_seqs, _CHUNK[model.device.type], metrics),
            metrics,
            on_crash=lambda error: loop.call_soon_threadsafe(self.crash.set_result, error),
        )

    @property
    def is_alive(self) -> bool:
        return self._worker.is_alive

    async def generate(self, chat: Chat) -> AsyncGenerator[Delta]:
        """Yields a delta for each token of each answer. Closing the generator stops the work.

        A `RequestError` can come only before the first delta.
        """
        started = time.perf_counter()
        with ExitStack() as cleanup:
            with self.metrics.waiting.track_inprogress():
                job = await self._plan(chat)
                del chat  # Its data URLs would otherwise last as long as the answer.
                cleanup.enter_context(self._worker.running(job))
                delta = await self._next_delta(job)
            self.metrics.first_token.observe(time.perf_counter() - started)
            self.metrics.prompt_tokens.inc(delta.prompt_tokens)
            self._count_covered_media(job)

            unfinished = len(job.answers)
            with self.metrics.running.track_inprogress():
                while True:
                    self.metrics.generation_tokens.inc()
                    yield delta
                    if not (unfinished := unfinished - bool(delta.finish_reason)):
                        return
                    delta = await self._next_delta(job)

    def reset_encoder_cache(self) -> None:
        self._inputs.reset_cache()

    async def reset_prefix_cache(self) -> bool:
        """Does nothing, and returns False, while requests run."""
        with self._worker.running(reset := PrefixReset()):
            return await reset.channel.receive()

    async def close(self) -> None:
        await self._inputs.close()
        await asyncio.to_thread(self._worker.stop)

    async def _plan(self, chat: Chat) -> Generation:
        prompt = await self._inputs.make(chat)
        layout = await asyncio.to_thread(lay_out, self._model, prompt)
        answers = await asyncio.to_thread(start_answers, self._model, chat.sampling, prompt)
        return Generation(prompt, layout, chat.salt, answers)

    async def _next_delta(self, job: Generation) -> Delta:
        while isinstance(message := await job.channel.receive(), FeaturesWanted):
            keys = message.keys & job.layout.lacks()  # Each of `n` answers may ask for the same.
            files = [file for file in job.prompt.unencoded if file.key in keys]
            job.layout = job.layout.with_features(await self._inputs.encode(files))
            self._worker.resume(job)
        return message

    def _count_covered_media(self, job: Generation) -> None:
        """Media that the prefix cache covered needed no new encoding, which is what a hit is."""
        covered = sum(item.is_outline for item, _ in job.layout.media)
        self.metrics.cache_queries.inc(covered)
        self.metrics.cache_hits.inc(covered)

    async def _encode(self, media: PreparedMedia) -> EncodedMedia:
        encoding = Encoding(media)
        with self._worker.running(encoding):
            return await encoding.channel.receive()
