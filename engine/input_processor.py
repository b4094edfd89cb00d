"""From a request to a prompt: digest its media, look it up, and encode what is new."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from .errors import MediaError, RequestError
from .media.cache import EncoderCache
from .media.concurrency import Threads
from .media.fetching import Fetcher
from .media.local_files import LocalFiles
from .media.outlines import Outlines
from .media.resolver import MediaResolver
from .media.sources import read_files
from .metrics import Metrics
from .model.loading import LoadedModel
from .model.preprocessing import Preprocessor
from .model.prompts import Draft, PromptBuilder
from .model.request_options import RequestOptions
from .records import Chat, EncodedMedia, Kind, MediaFile, MediaRef, PreparedMedia, Prompt
from .settings import EngineSettings

DEFAULT_ITEM_LIMITS: Mapping[Kind, int] = {"image": 128, "video": 4}
# Enough misses to keep the encoder busy. More would only pile up pixel tensors, which are some
# twenty times the size of what they become.
_MISSES_ON_CPU = 2
_MISSES_ON_GPU = 4

Result = TypeVar("Result")


class InputProcessor:
    """Turns a chat into a prompt, and owns the encoder cache. It lives on the event loop.

    Cached media needs only the `_reading` threads, so a hit never queues behind a file's decoding.
    """

    def __init__(
        self,
        model: LoadedModel,
        settings: EngineSettings,
        metrics: Metrics,
        encode: Callable[[PreparedMedia], Awaitable[EncodedMedia]],
        outlined_tokens: int = 0,
    ) -> None:
        limits = {**DEFAULT_ITEM_LIMITS, **settings.limit_mm_per_prompt}
        self._limits = {kind: limits[kind] for kind in model.family.kinds}
        self._encode = encode
        self._preprocessor = Preprocessor(model)
        self._options = RequestOptions(model, settings.mm_processor_kwargs)
        self._prompts = PromptBuilder(model)
        self._fetcher = Fetcher(settings.allow_media_host)
        self._local_files = LocalFiles(settings.allowed_local_media_path)

        misses = _MISSES_ON_CPU if model.device.type == "cpu" else _MISSES_ON_GPU
        self._cache = EncoderCache(int(settings.mm_cache_gb * 2**30), metrics)
        self._outlines = Outlines(outlined_tokens)
        self._resolver = MediaResolver(self._cache, self._prepare_and_encode, misses, metrics)
        self._reading = Threads("reading", 4)
        self._measuring = Threads("measuring", 1)  # One, so that misses keep their order.
        self._preparing = Threads("preparing", misses)

    async def make(self, chat: Chat) -> Prompt:
        """Media of which only an outline is left is not encoded: the prefix cache may cover it."""
        self._check_item_counts(chat.media)
        draft = await self._reading.run(self._prompts.draft, chat)
        options = await self._reading.run(self._options.merge, chat.processor_kwargs, draft.media)
        if not draft.media:
            return Prompt(draft.token_ids, ())

        downloads = await self._fetcher.fetch(draft.media, chat.salt)
        if any(item.is_local for item in draft.media):
            downloads |= await self._reading.run(self._local_files.read, draft.media)
        files = await self._reading.run(
            read_files, draft.media, downloads, options, chat.frame_options, chat.cache_salt
        )
        with self._cache.pinned(file.key for file in files):
            outlines = self._outlines_of(files)
            await self._check_room(draft, files, outlines)
            encoded = await self.encode([file for file in files if file.key not in outlines])
        by_key = outlines | {item.key: item for item in encoded}
        media = [by_key[file.key] for file in files]
        for item in media:
            self._outlines.keep(item)
        prompt = await self._reading.run(self._prompts.build, draft, media)
        return replace(prompt, unencoded=tuple(file for file in files if file.key in outlines))

    async def encode(self, files: Sequence[MediaFile]) -> tuple[EncodedMedia, ...]:
        with self._cache.pinned(file.key for file in files):
            return await self._resolver.resolve(files)

    def reset_cache(self) -> None:
        self._cache.clear()
        self._outlines.clear()

    async def close(self) -> None:
        await self._fetcher.close()
        for threads in (self._reading, self._measuring, self._preparing):
            await threads.close()

    def _check_item_counts(self, media: Sequence[MediaRef]) -> None:
        for kind in DEFAULT_ITEM_LIMITS:
            items = [item for item in media if item.kind == kind]
            limit = self._limits.get(kind, 0)
            if len(items) <= limit:
                continue
            if kind in self._limits:
                code = "too_many_items"
                problem = (
                    f"a request may hold at most {limit} {kind}(s), but this one has {len(items)}; "
                    "the operator sets that with --limit-mm-per-prompt"
                )
            else:
                code, problem = f"invalid_{kind}", f"this model does not take {kind}"
            param = items[limit].param
            raise RequestError(f"{param}: {problem}", param=param, code=code)

    def _outlines_of(self, files: Sequence[MediaFile]) -> dict[bytes, EncodedMedia]:
        evicted = (self._outlines.get(file.key) for file in files if not self._cache.get(file.key))
        return {item.key: item for item in evicted if item}

    async def _check_room(
        self, draft: Draft, files: Sequence[MediaFile], outlines: Mapping[bytes, EncodedMedia]
    ) -> None:
        """Refuse a prompt that its media would overflow, before any of that media is encoded."""
        cached = (self._cache.get(file.key) or outlines.get(file.key) for file in files)
        expansions = {item.key: item.expansion for item in cached if item}
        new = [file for file in files if file.key not in expansions]
        if not new:
            return
        bounds = await self._measuring.run(_apply, self._preprocessor.measure, new)
        while True:
            known = await self._measuring.run(
                self._prompts.count_known, draft, [expansions.get(file.key) for file in files]
            )
            unknown = [bounds[file.key] for file in new]
            self._prompts.require_room(draft, known + sum(each.least for each in unknown))
            if self._prompts.has_room(draft, known + sum(each.most for each in unknown)):
                return
            # The bounds from the headers cannot tell whether the prompt fits. Preprocess one more
            # item to learn its exact length, and drop its pixels so that they do not pile up.
            expansions |= await self._preparing.run(_apply, self._expansion_of, new[:1])
            new = [file for file in new if file.key not in expansions]

    def _expansion_of(self, file: MediaFile) -> str:
        return self._preprocessor.prepare(file).expansion

    async def _prepare_and_encode(self, file: MediaFile) -> EncodedMedia:
        return await self._encode(await self._preparing.run(self._preprocessor.prepare, file))


def _apply(work: Callable[[MediaFile], Result], files: Sequence[MediaFile]) -> dict[bytes, Result]:
    """The result for each distinct file, by key. A bad file is named by its first place."""
    results = {}
    for file in files:
        try:
            if file.key not in results:
                results[file.key] = work(file)
        except MediaError as error:
            raise error.at(file.param, file.kind) from None
    return results
