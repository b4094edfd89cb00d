"""One round of measurements on a running server."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import count
from statistics import median

from ..chat_client import ChatClient, TimedAnswer
from ..contenders import BenchError
from ..pages import page_url, question

CLIENTS, MISSES, ANSWER_TOKENS = 8, 5, 32
# The cached request is sent after this share of one miss's time, so that it queues behind misses.
_HEAD_START = 0.25
_FILLER = "The tide comes in and the tide goes out. "


@dataclass(frozen=True)
class Figures:
    """One server's latencies and throughputs, from one round of measurements."""

    new_image_first_token_seconds: float
    new_image_seconds_per_token: float
    cached_image_first_token_seconds: float
    one_client_tokens_per_second: float
    many_clients_tokens_per_second: float
    hit_behind_misses_first_token_seconds: float
    last_miss_first_token_seconds: float
    long_context_seconds_per_token: float = 0


class Trial:
    """Puts the same requests, in the same order, to any server. No question is asked twice.

    Trials that share `prompt_tokens` fail unless their servers count each prompt alike.
    """

    def __init__(self, client: ChatClient, prompt_tokens: dict[int, int]) -> None:
        self._client = client
        self._pages = map(page_url, count())
        self._numbers = count()
        self._prompt_tokens = prompt_tokens

    async def warm_up(self) -> None:
        page = next(self._pages)
        await self._ask([page], 4)
        await asyncio.gather(self._ask([page], 4), self._ask([], 4))

    async def round(self) -> Figures:
        page = next(self._pages)
        new = await self._ask([page], ANSWER_TOKENS)
        cached = await self._ask([page], 1)
        # Text alone: with images, this would measure the encoder cache again, and not batching.
        one = [await self._ask([], ANSWER_TOKENS)]
        many = await asyncio.gather(*(self._ask([], ANSWER_TOKENS) for _ in range(CLIENTS)))
        hit, misses = await self._hit_behind_misses(page, new.seconds_to_first_token)
        return Figures(
            new_image_first_token_seconds=new.seconds_to_first_token,
            new_image_seconds_per_token=new.seconds_per_token,
            cached_image_first_token_seconds=cached.seconds_to_first_token,
            one_client_tokens_per_second=_tokens_per_second(one),
            many_clients_tokens_per_second=_tokens_per_second(many),
            hit_behind_misses_first_token_seconds=hit.seconds_to_first_token,
            last_miss_first_token_seconds=max(miss.seconds_to_first_token for miss in misses),
        )

    async def long_context(self, tokens: int, options: Mapping[str, object]) -> float:
        """The seconds for each token of an answer, after a prompt of about `tokens` tokens."""
        client = self._client.with_options(options)
        short, longer = [await client.ask([], _FILLER * times, 1) for times in (1, 2)]
        times = tokens // (longer.prompt_tokens - short.prompt_tokens)
        answer = await client.ask([], _FILLER * max(times, 1), ANSWER_TOKENS)
        self._check(next(self._numbers), answer, ANSWER_TOKENS)
        return answer.seconds_per_token

    async def _hit_behind_misses(
        self, known_page: str, seconds_per_miss: float
    ) -> tuple[TimedAnswer, list[TimedAnswer]]:
        async def hit() -> TimedAnswer:
            await asyncio.sleep(_HEAD_START * seconds_per_miss)
            return await self._ask([known_page], 1)

        pages = [next(self._pages) for _ in range(MISSES)]
        return await asyncio.gather(
            hit(), asyncio.gather(*(self._ask([page], 1) for page in pages))
        )

    async def _ask(self, pages: Sequence[str], tokens: int) -> TimedAnswer:
        number = next(self._numbers)
        answer = await self._client.ask(pages, question(number), tokens)
        self._check(number, answer, tokens)
        return answer

    def _check(self, number: int, answer: TimedAnswer, tokens: int) -> None:
        if answer.completion_tokens != tokens:
            raise BenchError(f"an answer had {answer.completion_tokens} tokens, not {tokens}")
        expected = self._prompt_tokens.setdefault(number, answer.prompt_tokens)
        if answer.prompt_tokens != expected:
            raise BenchError(
                f"the servers do different work: one prompt was {expected} tokens to the first "
                f"and {answer.prompt_tokens} to the second"
            )


def medians(rounds: Sequence[Figures]) -> Figures:
    return Figures(*map(median, zip(*map(astuple, rounds), strict=True)))


def _tokens_per_second(answers: Sequence[TimedAnswer]) -> float:
    """From the first request's start to the last answer's end, so prefill counts too."""
    seconds = max(each.ended_at for each in answers) - min(each.sent_at for each in answers)
    return sum(each.completion_tokens for each in answers) / seconds
