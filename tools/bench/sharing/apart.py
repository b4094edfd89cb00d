"""Whether one client can tell from a first token's wait that another has sent the same thing."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from ..chat_client import chat_client
from ..pages import new_page_url, question
from .results import ApartRun
from .setups import EQUAL_CLIENTS

_ROUNDS, _WORDS = 7, 150


async def play_apart(engine: str, model: str) -> ApartRun:
    """On one engine, so that a miss is not merely that of another home."""
    waits = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    async with (
        EQUAL_CLIENTS.routers(1, 1, [engine]) as [url],
        chat_client(url, EQUAL_CLIENTS.batch_headers, model=model) as owner,
        chat_client(url, EQUAL_CLIENTS.other_headers, model=model) as other,
    ):
        for _ in range(_ROUNDS):
            prompts: dict[str, tuple[Sequence[str], str]] = {
                "page": ([await asyncio.to_thread(new_page_url)], question(0)),
                "text": ([], " ".join(secrets.token_hex(1) for _ in range(_WORDS))),
            }
            for kind, (pages, text) in prompts.items():
                for turn, client in (("new", owner), ("another's", other), ("its own", owner)):
                    answer = await client.ask(pages, text, max_tokens=1)
                    waits[kind][turn].append(answer.seconds_to_first_token)
    medians = {kind: {turn: median(row[turn]) for turn in row} for kind, row in waits.items()}
    return ApartRun(case="apart", routers=1, failures=[], first_tokens=medians)
