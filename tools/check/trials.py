"""The sequences of requests that show what a repeat costs."""

import asyncio
import time
from functools import partial
from itertools import cycle, islice
from secrets import token_hex

from .client import Client, NameUnknown
from .measurements import AtOnce, BothWays, Later, Sample
from .pictures import new_picture
from .settings import CheckSettings

# Whether vLLM needs an image's embeddings again depends on where in a block the image ends. Where
# a model's token count follows the size, these sizes end at different places.
_SIDES = (924, 952, 980)
# They differ from the first token on, so no more than the image can be cached.
_FIRST, _SECOND = "What is in this picture?", "Name its brightest colour."
_FIXED_TEXT = "Look at the picture with care and then answer in a few plain words."
_MOST_OTHER_IMAGES = 2000
_REPEATS_EACH_WAY = 3


class Trials:
    """Asks one model about new pictures, one request at a time. Raises RequestFailed."""

    def __init__(self, client: Client, model: str | None) -> None:
        self._client = client
        self._model = model

    async def warm_up(self) -> None:
        """An engine's first image can pay for loading and compiling, so it is not timed."""
        await self._ask(await _picture(max(_SIDES)), _FIRST)

    async def visit(self, side: int = _SIDES[0]) -> list[Sample]:
        """A new image, the same request again, and a new question."""
        picture = await _picture(side)
        return [await self._ask(picture, question) for question in (_FIRST, _FIRST, _SECOND)]

    async def at_once(self) -> AtOnce:
        visits = [await self.visit(side) for side in _SIDES]
        return AtOnce(*map(list, zip(*visits, strict=True)))

    async def refuses_unknown_name(self) -> bool:
        """A router sends no names to an engine that would answer without the picture."""
        try:
            await self._client.ask(self._model, None, _FIRST, name=token_hex(32))
        except NameUnknown:
            return True
        return False

    async def both_ways(self) -> BothWays:
        """Needs a direct way to the engine, since a router decides by itself what goes whole."""
        picture = await _picture(max(_SIDES))
        name = token_hex(32)
        # vLLM caches a picture with a name apart from one without, so each way first sends it anew.
        await self._ask(picture, _FIRST)
        whole = [await self._ask(picture, _FIRST) for _ in range(_REPEATS_EACH_WAY)]
        ask = partial(self._client.ask, self._model, text=_FIRST, name=name)
        await ask(picture)
        by_name = [await ask(None) for _ in range(_REPEATS_EACH_WAY)]
        return BothWays(whole, by_name)

    async def later(self, words: int, settings: CheckSettings) -> Later:
        """Repeats after other images. `words` is the length of the fixed text that it tries."""
        fixed = " ".join(islice(cycle(_FIXED_TEXT.split()), words)) + "\n"
        pairs = (_FIRST, _FIRST), (_FIRST, _SECOND), (fixed + _FIRST, fixed + _SECOND)
        # A repeat that runs the encoder refills its cache, so no two repeats share a picture. The
        # three kinds take turns, so that a burst of other traffic slows them alike.
        repeats = []
        for side in _SIDES:
            for first, again in pairs:
                picture = await _picture(side)
                await self._ask(picture, first)
                repeats.append((picture, again))
        others, tokens = await self._send_others(settings)
        samples = [await self._ask(*repeat) for repeat in repeats]
        by_kind = (samples[kind :: len(pairs)] for kind in range(len(pairs)))
        quickest = min(others, key=lambda sample: sample.seconds)
        return Later(len(others), tokens, tokens < settings.other_tokens, quickest, words, *by_kind)

    async def _send_others(self, settings: CheckSettings) -> tuple[list[Sample], int]:
        """A sample of each image that it sent, and their tokens without the text's."""
        text_tokens = (await self._ask(None, _FIRST)).prompt_tokens
        deadline = time.monotonic() + settings.other_seconds
        others: list[Sample] = []
        tokens = 0
        while tokens < settings.other_tokens and len(others) < _MOST_OTHER_IMAGES:
            sample = await self._ask(await _picture(max(_SIDES)), _FIRST)
            others.append(sample)
            tokens += max(0, sample.prompt_tokens - text_tokens)
            if time.monotonic() > deadline:
                break
        return others, tokens

    async def _ask(self, picture: str | None, text: str) -> Sample:
        return await self._client.ask(self._model, picture, text)


async def _picture(side: int) -> str:
    """Off the event loop, where it would add to the times of other engines' requests."""
    return await asyncio.to_thread(new_picture, side)
