"""The fields of `/status.json`. The router writes these types, and every command reads them.

This imports nothing else of the router's, so it is quick to load. States, verdicts and priorities
are plain strings, and unknown fields are ignored, so a reader also accepts a router that has more.
"""

import json
from typing import Annotated

import msgspec
from msgspec import Meta, Struct


class RequestCounts(Struct):
    """How recent requests ended. `retried` counts attempts that were given up for another."""

    served: int
    failed: int
    refused: int
    abandoned: int
    retried: int
    failed_share: float | None  # of those served or failed, so bad requests cannot dilute it


class PromptTokens(Struct):
    """Recent prompt tokens, and how many of them an engine did not have to compute."""

    total: int
    cached: int
    cached_share: float | None


class HitRates(Struct):
    """The recent hit rate of each cache, or None if it had no lookups."""

    mm: float | None
    prefix: float | None


class CacheStatus(Struct):
    """One kind of cache across the fleet: its recent hit rate, and what a hit saves."""

    hit_rate: float | None
    meaning: str


class SentByName(Struct):
    """Recent files that engines already had, and the requests for which that guess was wrong."""

    files_not_sent: int = 0
    bytes_not_sent: int = 0
    name_misses: int = 0


class NameStatus(Struct):
    """The kinds of file that may go to one engine by name, and why the others may not."""

    modalities: list[str]
    why_not: str | None


class EngineStatus(Struct, eq=False):
    """One engine. Its properties mirror `Engine`'s, so that placement's code can rank it too."""

    name: str
    state: str
    trouble: str | None
    drained: bool
    weight: Annotated[float, Meta(gt=0)]
    in_flight: int
    models: list[str]
    missed: bool  # It ought to be up, and is not.
    outage: str | None
    outage_seconds: int | None
    requests: RequestCounts
    capacity: float | None  # the hard limit on its requests, from its state and `--max-in-flight`
    limit: int | None  # the most that the queue sends it now: 0 while it is out, None for no limit
    kind: str | None
    prompt_tokens: PromptTokens | None
    mm_cache: str | None
    hit_rate: HitRates
    by_name: NameStatus

    @property
    def healthy(self) -> bool:
        return self.state == "up" and not self.drained

    @property
    def is_withdrawn(self) -> bool:
        return self.drained

    @property
    def has_room(self) -> bool:
        return self.capacity is None or self.in_flight < self.capacity


class ModelStatus(Struct):
    """One model's verdict, how full its engines are, and how many requests wait, by priority."""

    name: str
    verdict: str
    causes: list[str]
    engines_up: int
    waiting: dict[str, int]
    saturation: float


class WaitingRequests(Struct):
    """One client's requests of one priority that wait for an engine."""

    client: str
    priority: str
    requests: int
    oldest_wait_seconds: float


class ConversationStatus(Struct):
    """The conversations that hold room in the KV caches, those that wait for it, and why."""

    open: int
    waiting: int
    why: str


class BatchProgress(Struct):
    """One unfinished batch of the Batch API. `total` is 0 until its input has been checked."""

    id: str
    client: str
    status: str
    total: int
    completed: int
    failed: int
    obstacle: str | None  # why it makes no progress, if it does not


class HourlyChart(Struct):
    """Each list has a figure for each minute of the last hour, the oldest first."""

    step_seconds: int
    latest_since: int  # when the last of those minutes began, in Unix seconds
    requests: list[int]
    failed: list[int]
    given_up: list[int]
    mean_wait_seconds: list[float | None]
    longest_wait_seconds: list[float]
    cached_share: list[float | None]


class ClientUsage(Struct):
    """One client's finished requests for one model, since the router started."""

    client: str
    model: str
    requests: Annotated[int, Meta(gt=0)]
    wait_seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    replies_without_usage: int


class UncachedRequests(Struct):
    """One client's recent requests that could not use a cache, and how to get the cache back."""

    client: str
    requests: int
    cause: str
    remedy: str


class RolloutStatus(Struct):
    """How far `limpet up` has come in replacing its engines after an edit of the config."""

    state: str
    done: int
    total: int
    engine: str | None
    cause: str | None
    command: str | None


class RouterStatus(Struct):
    """The whole document. "Recent" means the last `window_seconds` throughout."""

    ready: bool
    verdict: str
    causes: list[str]
    policy: str
    paused: bool
    paused_since: int | None  # in Unix seconds
    paused_models: list[str]
    aliases: dict[str, str]
    change: RolloutStatus | None
    window_seconds: int
    requests: RequestCounts
    queued_requests: int
    waiting: list[WaitingRequests]
    conversations: ConversationStatus
    batches: list[BatchProgress]
    history: HourlyChart
    buffered_bytes: int
    prompt_tokens: PromptTokens
    caches: dict[str, CacheStatus]
    hit_rate: HitRates
    by_name: SentByName
    decisions: dict[str, int]  # recent attempts, by the reason for the choice of engine
    reasons: dict[str, str]  # what each reason means
    engines: list[EngineStatus]
    models: list[ModelStatus]
    usage: list[ClientUsage]
    uncached: list[UncachedRequests]
    cache_salt: str | None  # that of the client which asked

    @property
    def members(self) -> list[EngineStatus]:
        """The engines, without those that were removed and only finish their requests."""
        return [engine for engine in self.engines if engine.state != "leaving"]


# These use `json`, since msgspec's codec refuses the lone surrogates that a file's name can hold.
def encode_status(status: RouterStatus) -> bytes:
    return json.dumps(msgspec.to_builtins(status)).encode()


def decode_status(body: bytes) -> RouterStatus:
    """Raises ValueError, in words that follow the server's name, if `body` is anything else."""
    try:
        return msgspec.convert(json.loads(body), RouterStatus)
    except (ValueError, RecursionError, msgspec.ValidationError):
        cause = "is not a Limpet router of this version: /status.json holds something else"
        raise ValueError(cause) from None
