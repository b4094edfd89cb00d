"""Fills in an engine's record: what it says of itself, and what the trials show."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from pydantic import BaseModel

from limpet.router.dialects.metrics import Exposition
from limpet.router.http.headers import RANK

from .client import Client, NameUnknown, RequestFailed
from .measurements import EngineRecord
from .settings import CheckSettings
from .subjects import Subject
from .trials import Trials

_NO_SUCH_RANK = re.compile(r"data_parallel_rank \d+ is out of range \[0, (\d{1,6})\)")  # vLLM's
_IMPOSSIBLE_RANK = {RANK: "1000000"}
_USUAL_BLOCK, _LARGEST_BLOCK = 16, 4096
_LARGEST_DEFAULT_BLOCK = 128  # vLLM's, on a CPU


class Card(BaseModel):
    """One entry of `/v1/models`."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    max_model_len: int | None = None


class _Listing(BaseModel):
    """The reply of `/v1/models`."""

    data: list[Card]


class _Version(BaseModel):
    """The reply of vLLM's `/version`."""

    version: str


async def list_models(client: Client) -> dict[str, Card]:
    return {card.id: card for card in (await client.read_json("v1/models", _Listing)).data}


async def inspect(subject: Subject, model: str | None) -> None:
    """The part of a check that every engine gets."""
    record = subject.record
    if record.failure:
        return
    with _noting_failure(record):
        await identify(subject, model)
        if record.is_left_out:
            return
        await _count_ranks(subject)
        if subject.is_missing_rank:
            return
        trials = Trials(subject.client, record.model)
        await trials.warm_up()
        before = await scrape(subject)
        record.at_once = await trials.at_once()
        _note_caches(subject, before, await scrape(subject))
        if record.owner == "vllm" and subject.client.engine is None and not record.hides_ranks:
            await _try_names(record, trials)


async def inspect_later(subject: Subject, settings: CheckSettings) -> None:
    record = subject.record
    # A block's worth, since a word is at least one token.
    usual = _LARGEST_DEFAULT_BLOCK if record.owner == "vllm" else _USUAL_BLOCK
    words = min(record.block_size or usual, _LARGEST_BLOCK)
    with _noting_failure(record):
        record.later = await Trials(subject.client, record.model).later(words, settings)


@contextmanager
def _noting_failure(record: EngineRecord) -> Iterator[None]:
    try:
        yield
    except RequestFailed as error:
        if refusal := _NO_SUCH_RANK.search(str(error)):
            record.ranks_found = int(refusal[1])
        else:
            record.failure = str(error)


async def identify(subject: Subject, model: str | None) -> None:
    record, cards = subject.record, await list_models(subject.client)
    names = subject.models or list(cards)
    record.is_left_out = bool(model and names and model not in names)
    record.model = next(iter(names), None) if record.is_left_out or not model else model
    if card := cards.get(record.model or ""):
        record.owner = card.owned_by
        if subject.client.engine is None:  # a router lists one card for all engines of a model
            record.weights, record.max_model_len = card.root, card.max_model_len
    with suppress(RequestFailed):
        record.version = (await subject.client.read_json("version", _Version)).version[:50]


async def _try_names(record: EngineRecord, trials: Trials) -> None:
    """An engine that takes no names still works, so a refusal here does not end its check."""
    try:
        if await trials.refuses_unknown_name():
            record.both_ways = await trials.both_ways()
        else:
            record.why_no_names = "it took a name that it cannot know"
    except NameUnknown:
        record.why_no_names = (
            "it missed a name that it had just been given, "
            "as with a small cache or several API processes"
        )
    except RequestFailed as error:
        record.why_no_names = f"when it was asked by name, {error}"


async def _count_ranks(subject: Subject) -> None:
    record, client = subject.record, subject.client
    metrics = await scrape(subject)
    if record.owner == "limpet":
        record.ranks_found = 1
    elif metrics.reading().kind == "vllm" and metrics.ranks:
        record.ranks_found = len(metrics.ranks)
    elif record.owner == "vllm" and (client.engine is None or subject.rank is None):
        # vLLM names its number of ranks when it refuses one. A router passes this header on,
        # except to a rank, for which it sets its own.
        probe = replace(client, headers={**client.headers, **_IMPOSSIBLE_RANK})
        try:
            await probe.ask(record.model, None, "Hello")
        except RequestFailed as error:
            refusal = _NO_SUCH_RANK.search(str(error))
            record.ranks_found = int(refusal[1]) if refusal else None


async def scrape(subject: Subject) -> Exposition:
    """Empty through a router, whose `/metrics` is its own, and for an engine that has none."""
    if subject.client.engine is None:
        with suppress(RequestFailed):
            return Exposition(await subject.client.read("metrics"))
    return Exposition(b"")


def _note_caches(subject: Subject, before: Exposition, after: Exposition) -> None:
    """Reads the server as a whole: its ranks share their flags, and vLLM's processor cache."""
    record, earlier, reading = subject.record, before.reading(), after.reading()
    record.prefix_caching, record.block_size = reading.prefix_caching, reading.block_size
    rise = reading.since(earlier)
    # Counters that saw none of our requests belong to another process, and prove nothing.
    if rise["prompt_tokens"] or rise["prefix_queries"] or rise["mm_queries"]:
        counted = (cache for cache in ("mm", "prefix") if f"{cache}_hits" in reading.counts)
        record.cache_hits = {cache: rise[f"{cache}_hits"] for cache in counted}
