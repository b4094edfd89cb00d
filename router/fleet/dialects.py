"""How each kind of engine spells the metrics that the router reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Kind = Literal["vllm", "limpet", "sglang", "llama.cpp", "nim"]
# What each writes as `owned_by` in its list of models, which it serves even with metrics off.
OWNERS: dict[str, Kind] = {
    "vllm": "vllm",
    "limpet": "limpet",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
}
# A hit in a processor cache skips only work on the CPU. One in an encoder cache skips the GPU's.
MediaCache = Literal["processor", "encoder"]


@dataclass(frozen=True)
class Dialect:
    """One kind of engine's metrics: what Limpet calls each, and its name after `prefix`.

    `cached_tokens` and `prompt_tokens` are listed only where they count each request once, and
    count it with the cache turned off too. A quantity that an engine lacks is left out.
    """

    kind: Kind
    prefix: str
    counters: Mapping[str, tuple[str, ...]]  # each is the sum of the metrics listed
    gauges: Mapping[str, str]  # a name may be followed by a label that picks one series
    # Counters that rise while it works, the first with each token. Others wait for a request's end.
    progress: tuple[str, ...] = ()
    rank_label: str | None = None
    config: str | None = None  # a metric whose labels are the cache's settings
    mm_cache: MediaCache | None = None  # what its `mm_hits` are hits in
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
        rank_label="dp_rank",  # on its gauges only
        omits_zeros=True,
    ),
    Dialect(
        kind="llama.cpp",
        prefix="llamacpp:",
        counters={
            # Its `prompt_tokens_total` holds only the tokens that it computed.
            "cached_tokens": ("prompt_tokens_cached_total",),
            "prompt_tokens": ("prompt_tokens_cached_total", "prompt_tokens_total"),
            "prefix_hits": ("prompt_tokens_cached_total",),
            "prefix_queries": ("prompt_tokens_cached_total", "prompt_tokens_total"),
        },
        gauges={"running": "requests_processing", "waiting": "requests_deferred"},
        progress=("n_decode_total",),
    ),
    Dialect(
        kind="nim",  # version 1. Later ones pass on the metrics of the engine inside.
        prefix="",
        counters={},
        gauges={
            "running": "num_requests_running",
            "waiting": "num_requests_waiting",
            "kv_usage": "gpu_cache_usage_perc",
        },
    ),
)
