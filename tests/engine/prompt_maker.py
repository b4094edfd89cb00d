"""The engine's input side alone. Its prompts carry the encoder's inputs, not its outputs."""

from contextlib import aclosing, asynccontextmanager
from functools import cache
from types import SimpleNamespace

from limpet.engine.api.media_io import frame_options
from limpet.engine.api.messages import ChatMessage
from limpet.engine.input_processor import InputProcessor
from limpet.engine.metrics import Metrics
from limpet.engine.model.loading import load_model
from limpet.engine.records import Chat, EncodedMedia, SamplingParams
from limpet.engine.settings import EngineSettings

from .pictures import user


class Maker:
    def __init__(self, model, settings, before_encoding):
        self.processor = model.processor
        self.encodings = 0
        self._before_encoding = before_encoding
        self._metrics = Metrics()
        self._maker = InputProcessor(model, settings, self._metrics, self._encode)

    @property
    def queries(self):
        return self._metrics.cache_queries.collect()[0].samples[0].value

    async def make(self, *messages, max_tokens=None, video_io=None, **processor_kwargs):
        parsed = (
            ChatMessage(**message).to_message(f"messages[{i}]")
            for i, message in enumerate(messages)
        )
        sampling = SamplingParams(max_tokens=max_tokens)
        frames = frame_options({"video": video_io})
        chat = Chat(tuple(parsed), sampling, None, processor_kwargs, frame_options=frames)
        return await self._maker.make(chat)

    async def pixels(self, part):
        return (await self.make(user(part))).media[0].tensors["pixel_values"]

    async def aclose(self):
        await self._maker.close()

    async def _encode(self, media):
        if self._before_encoding:
            await self._before_encoding(media)
        self.encodings += 1
        return EncodedMedia(media.key, media.kind, media.expansion, media.inputs)


@cache
def _load(folder):
    return load_model(EngineSettings(model=str(folder), device="cpu"))


@asynccontextmanager
async def making(folder, before_encoding=None, processor=None, **options):
    settings = EngineSettings(**options)
    loaded = _load(folder)
    model = SimpleNamespace(
        family=loaded.family,
        device=loaded.device,
        processor=processor or loaded.processor,
        processor_kwargs={**loaded.processor_kwargs, **settings.mm_processor_kwargs},
        context_length=settings.max_model_len or loaded.context_length,
    )
    async with aclosing(Maker(model, settings, before_encoding)) as maker:
        yield maker
