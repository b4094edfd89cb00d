"""Reads what the router needs from a server's Prometheus text, whatever kind of engine it is.

This runs on the event loop, where a full parse of vLLM's thousand lines would hold up requests.
So a regular expression picks out the few lines that matter, once for all of a server's ranks.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Literal

from ..placement.policy import Gauges

EngineKind = Literal["vllm", "limpet", "sglang", "llama.cpp", "nim"]
# Each kind's `owned_by` in its list of models, which identifies it even with metrics off.
OWNERS: dict[str, EngineKind] = {
    "vllm": "vllm",
    "limpet": "limpet",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
}
# A hit in a processor cache skips only work on the CPU. One in an encoder cache skips the GPU's.
MediaCache = Literal["processor", "encoder"]
_STARTED = re.compile(rb"\nprocess_start_time_seconds +(\S+)")
_LARGEST_VALUE = 2**63


@dataclass(frozen=True)
class Dialect:
    """Maps Limpet's name for each quantity to one kind of engine's metric, less its `prefix`.

    `cached_tokens` and `prompt_tokens` are listed only where they count each request once, and
    count it with the cache turned off too. A quantity that an engine lacks is left out.
    """

    kind: EngineKind
    prefix: str
    counters: Mapping[str, tuple[str, ...]]  # each is the sum of the metrics listed
    gauges: Mapping[str, str]  # a name may be followed by a label that picks one series
    # Counters that show that the engine is working. The first must rise with every token.
    progress: tuple[str, ...] = ()
    rank_label: str | None = None
    config: str | None = None  # a metric whose labels are the cache's settings
    mm_cache: MediaCache | None = None  # the cache whose hits `mm_hits` counts
    omits_zeros: bool = False  # a counter appears only once it has counted something


DIALECTS = (
    Dialect(
        kind="vllm",
        prefix="vllm:",
        counters={
            # The prefix cache's own counters leave out every request that skips the lookup.
            "cached_tokens": ("prompt_tokens_cached_total",),
            "prompt_tokens": ("prompt_tokens_total",),
            "prefix_hits": ("prefix_cache_hits_total",),
            "prefix_queries": ("prefix_cache_queries_total",),
            "mm_hits": ("mm_cache_hits_total",),
            "mm_queries": ("mm_cache_queries_total",),
            "external_hits": ("external_prefix_cache_hits_total",),  # through a KV connector
        },
        gauges={
            "running": "num_requests_running",
            "waiting": "num_requests_waiting",
            "kv_usage": "kv_cache_usage_perc",
            "deferred": 'num_requests_waiting_by_reason reason="deferred"',
            "awake": 'engine_sleep_state sleep_state="awake"',
        },
        progress=("generation_tokens_total", "prompt_tokens_total"),
        rank_label="engine",
        config="cache_config_info",
        mm_cache="processor",
    ),
    Dialect(
        kind="limpet",
        prefix="limpet_engine_",
        counters={
            "cached_tokens": ("prefix_cache_hits_total",),
            "prompt_tokens": ("prefix_cache_queries_total",),
            "prefix_hits": ("prefix_cache_hits_total",),
            "prefix_queries": ("prefix_cache_queries_total",),
            "mm_hits": ("mm_cache_hits_total",),
            "mm_queries": ("mm_cache_queries_total",),
        },
        gauges={
            "running": "requests_running",
            "waiting": "requests_waiting",
            "kv_bytes": "kv_cache_bytes",
            "kv_capacity_bytes": "kv_cache_capacity_bytes",
            "kv_tokens": "kv_cache_capacity_tokens",
            "seats": "seats",
        },
        progress=("generation_tokens_total", "prompt_tokens_total"),
        mm_cache="encoder",
    ),
    Dialect(
        kind="sglang",
        prefix="sglang:",
        counters={
            "cached_tokens": ("cached_tokens_total",),
            "prompt_tokens": ("prompt_tokens_total",),
            "prefix_hits": ("cached_tokens_total",),
            "prefix_queries": ("prompt_tokens_total",),
        },
        gauges={
            "running": "num_running_reqs",
            "waiting": "num_queue_reqs",
            "kv_usage": "token_usage",
            "kv_tokens": "max_total_num_tokens",
        },
        progress=("realtime_tokens_total",),
        rank_label="dp_rank",  # only SGLang's gauges have this label
        omits_zeros=True,
    ),
    Dialect(
        kind="llama.cpp",
        prefix="llamacpp:",
        counters={
            # llama.cpp's `prompt_tokens_total` leaves out cached tokens, so add them back.
            "cached_tokens": ("prompt_tokens_cached_total",),
            "prompt_tokens": ("prompt_tokens_cached_total", "prompt_tokens_total"),
            "prefix_hits": ("prompt_tokens_cached_total",),
            "prefix_queries": ("prompt_tokens_cached_total", "prompt_tokens_total"),
        },
        gauges={"running": "requests_processing", "waiting": "requests_deferred"},
        progress=("n_decode_total",),
    ),
    Dialect(
        kind="nim",  # NIM 1. Later versions pass on the metrics of the engine inside.
        prefix="",
        counters={},
        gauges={
            "running": "num_requests_running",
            "waiting": "num_requests_waiting",
            "kv_usage": "gpu_cache_usage_perc",
        },
    ),
)


@dataclass(frozen=True)
class Scrape:
    """One engine's metrics at one moment. A field is None if the engine does not report it."""

    # Totals since the engine started, by their names in `Dialect.counters`. Either both
    # `cached_tokens` and `prompt_tokens` are present, or neither is.
    counts: Counter[str]
    started: bytes | None
    kind: EngineKind | None = None
    mm_cache: MediaCache | None = None
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None  # the share of its KV memory that running requests hold
    kv_tokens: int | None = None  # the size of that memory
    seats: int | None = None  # the most requests that it runs at once
    prefix_caching: bool | None = None
    block_size: int | None = None
    deferred: int | None = None  # waiting requests that lack something other than a seat
    tokens: int | None = None  # the sum of its dialect's `progress`
    is_asleep: bool | None = None

    @property
    def gauges(self) -> Gauges | None:
        if self.running is None:
            return None
        has_other_cache = self.mm_cache == "encoder" or self.counts["external_hits"] > 0
        return Gauges(
            running=self.running,
            waiting=self.waiting or 0,
            kv_usage=self.kv_usage,
            kv_tokens=self.kv_tokens,
            hits_out_of_order=self.mm_cache == "encoder",
            deferred=self.deferred or 0,
            tokens=self.tokens,
            is_asleep=self.is_asleep,
            prompt_tokens=self.counts.get("prompt_tokens"),
            cached_tokens=None if has_other_cache else self.counts.get("cached_tokens"),
        )

    def since(self, earlier: "Scrape") -> Counter[str]:
        """How much each counter has grown. After a restart, that is the counter's whole value."""
        has_restarted = self.started != earlier.started or not self.counts >= earlier.counts
        return self.counts if has_restarted else self.counts - earlier.counts


@dataclass
class _Samples:
    """The lines of one rank."""

    values: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    config: bytes = b""  # the labels of the dialect's `config` metric


class Exposition:
    """Parses one server's `/metrics` text. It never raises, and skips lines it cannot read."""

    def __init__(self, text: bytes) -> None:
        text = b"\n" + text
        started = _STARTED.search(text)
        self._started = started[1] if started else None
        self._dialect: Dialect | None = None
        self._samples: dict[int | None, _Samples] = {}
        for dialect, pattern in _PATTERNS:
            if lines := pattern.findall(text):
                self._dialect = dialect
                self._samples = _by_rank(dialect, lines)
                break

    @property
    def ranks(self) -> frozenset[int]:
        """The data-parallel ranks that its metrics name. Only vLLM and SGLang name any."""
        return frozenset(rank for rank in self._samples if rank is not None)

    def reading(self, rank: int | None = None) -> Scrape:
        """The metrics of one data-parallel rank, or with no rank, those of the whole server."""
        dialect = self._dialect
        if dialect is None or (rank is not None and rank not in self._samples):
            return Scrape(Counter(), self._started)
        ranks = list(self._samples.values()) if rank is None else [self._samples[rank]]
        gauges = [_gauges(dialect, samples) for samples in ranks]

        def over_ranks(name: str, combine: Callable[[list[float]], float]) -> float | None:
            values = [each[name] for each in gauges if name in each]
            return combine(values) if values else None

        awake = over_ranks("awake", max)
        caching = _label(ranks[0].config, "enable_prefix_caching", "True|False")
        return Scrape(
            counts=_counts(dialect, ranks, is_caching_off=caching == b"False"),
            started=self._started,
            kind=dialect.kind,
            mm_cache=dialect.mm_cache,
            running=_int_or_none(over_ranks("running", sum)),
            waiting=_int_or_none(over_ranks("waiting", sum)),
            kv_usage=over_ranks("kv_usage", fmean),
            kv_tokens=_int_or_none(over_ranks("kv_tokens", sum)),
            seats=_int_or_none(over_ranks("seats", sum)),
            prefix_caching=None if caching is None else caching == b"True",
            block_size=_int_or_none(_label(ranks[0].config, "block_size")),
            deferred=_int_or_none(over_ranks("deferred", sum)),
            tokens=_int_or_none(over_ranks("tokens", sum)),
            is_asleep=None if awake is None else awake == 0,
        )


def _pattern(dialect: Dialect) -> re.Pattern[bytes]:
    """Matches the name, labels and value of each line that the dialect uses."""
    gauges = (series.partition(" ")[0] for series in dialect.gauges.values())
    names = {*chain(*dialect.counters.values()), *gauges, *dialect.progress, dialect.config}
    either = "|".join(sorted(filter(None, names)))
    return re.compile(rf"\n{dialect.prefix}({either})(\{{.*\}})? +(\S+)".encode())


_PATTERNS = [(dialect, _pattern(dialect)) for dialect in DIALECTS]


def _by_rank(
    dialect: Dialect, lines: Iterable[tuple[bytes, bytes, bytes]]
) -> dict[int | None, _Samples]:
    ranks = defaultdict[int | None, _Samples](_Samples)
    picked = dict(series.encode().split() for series in dialect.gauges.values() if " " in series)
    for name, labels, text in lines:
        if picked.get(name, b"") not in labels:
            continue
        samples = ranks[
            _int_or_none(_label(labels, dialect.rank_label)) if dialect.rank_label else None
        ]
        if name.decode() == dialect.config:
            samples.config = labels
        with suppress(ValueError):
            if 0 <= (value := float(text)) < _LARGEST_VALUE:  # this also rejects NaN
                samples.values[name.decode()].append(value)
    return dict(ranks)


def _counts(dialect: Dialect, ranks: Sequence[_Samples], is_caching_off: bool) -> Counter[str]:
    counts = Counter[str]()
    for quantity, names in dialect.counters.items():
        found = [[value for each in ranks for value in each.values.get(name, ())] for name in names]
        if all(found) or dialect.omits_zeros:
            counts[quantity] = sum(map(int, chain(*found)))
    if is_caching_off:
        counts.setdefault("cached_tokens", 0)
    if not {"cached_tokens", "prompt_tokens"} <= counts.keys():
        # Keeping one without the other would distort the whole fleet's hit rate.
        del counts["cached_tokens"], counts["prompt_tokens"]
    return counts


def _gauges(dialect: Dialect, samples: _Samples) -> dict[str, float]:
    # SGLang repeats a gauge for each GPU of a rank, and breaks it down by priority beside the
    # total. Either way the largest is the one that is wanted.
    gauges = {
        quantity: max(values)
        for quantity, series in dialect.gauges.items()
        if (values := samples.values.get(series.partition(" ")[0]))
    }
    if dialect.progress and dialect.progress[0] in samples.values:
        gauges["tokens"] = sum(sum(samples.values.get(name, ())) for name in dialect.progress)
    if "kv_bytes" in gauges and (capacity := gauges.get("kv_capacity_bytes", 0)) >= 1:
        gauges["kv_usage"] = gauges["kv_bytes"] / capacity
    if tokens := _label(samples.config, "kv_cache_size_tokens"):
        gauges["kv_tokens"] = int(tokens)
    return gauges


def _label(labels: bytes, name: str, value: str = r"\d{1,15}") -> bytes | None:
    found = re.search(f'[{{,]{name}="({value})"'.encode(), labels)
    return found[1] if found else None


def _int_or_none(number: float | bytes | None) -> int | None:
    return None if number is None else int(number)
