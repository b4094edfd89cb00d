"""The requests of each case, and clients that send them."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random

from ..chat_client import ChatClient, TimedAnswer
from ..pages import page_url, question
from .settings import QUESTION_CASES, Case, FleetBenchSettings

SHORT_ANSWER, LONG_ANSWER = 4, 128

Request = tuple[str, str]  # a page's data URL, and a question


@dataclass(frozen=True)
class Traffic:
    """One case's requests: a first pass that fills the caches, then those that are timed."""

    first_pass: list[Request]
    timed: list[Request]
    answer_tokens: int


def draw_traffic(case: Case, settings: FleetBenchSettings, first_page: int) -> Traffic:
    """The same arguments give the same requests. No page gets a question twice."""
    if case == "by-question":
        known, pages = 0, [*range(settings.pages)] * settings.questions
    elif case in QUESTION_CASES:
        known, pages = 0, sorted([*range(settings.pages)] * settings.questions)
    elif case == "unique":
        known, pages = 0, list(range(settings.requests // 2))
    else:
        known, count = settings.pages, settings.requests // (4 if case == "long" else 1)
        pages = Random(settings.seed).choices(range(known), k=count)
    drawn = cache(page_url)
    requests = [
        (
            drawn(first_page + page),
            question(number // settings.pages if case == "by-question" else number),
        )
        for number, page in enumerate([*range(known), *pages])
    ]
    if case == "shuffled":
        Random(settings.seed).shuffle(requests)
    tokens = LONG_ANSWER if case == "long" else SHORT_ANSWER
    return Traffic(requests[:known], requests[known:], tokens)


async def send(
    client: ChatClient,
    requests: Sequence[Request],
    tokens: int,
    clients: int,
    on_answer: Callable[[], None],
) -> list[TimedAnswer]:
    """Each client sends the next request as soon as its last is answered. Answers keep order."""
    upcoming, answers = enumerate(requests), {}

    async def keep_asking() -> None:
        for number, (page, text) in upcoming:
            answers[number] = await client.ask([page], text, tokens)
            on_answer()

    tasks = [asyncio.create_task(keep_asking()) for _ in range(clients)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [answers[number] for number in range(len(requests))]
