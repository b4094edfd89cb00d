"""The engine's Prometheus metrics."""

from collections.abc import Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

# The buckets must span a cached image on a GPU (10 ms) and a tiled page on one core (minutes).
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """Every metric of one engine, in a registry of its own. Any thread may update them."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        # This exports the process's start time, from which a router can tell a restart.
        ProcessCollector(registry=self._registry)
        self.cache_queries = self._counter("mm_cache_queries", "Images looked up in the cache.")
        self.cache_hits = self._counter("mm_cache_hits", "Images served without a new encoding.")
        self.cache_evictions = self._counter("mm_cache_evictions", "Images evicted to make room.")
        self.cache_bytes = self._gauge("mm_cache_bytes", "Size of the cached encoder outputs.")
        self.cache_items = self._gauge("mm_cache_items", "Images in the cache.")
        self.cache_capacity = self._gauge("mm_cache_capacity_bytes", "The cache's budget.")
        self.prefix_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up.")
        self.prefix_hits = self._counter("prefix_cache_hits", "Prompt tokens that were cached.")
        self.prefix_bytes = self._gauge("prefix_cache_bytes", "Size of the cached keys and values.")
        self.prefix_capacity = self._gauge("prefix_cache_capacity_bytes", "That cache's budget.")
        self.kv_bytes = self._gauge("kv_cache_bytes", "Held by running requests alone.")
        self.kv_capacity = self._gauge("kv_cache_capacity_bytes", "Running requests' budget.")
        self.kv_tokens = self._gauge("kv_cache_capacity_tokens", "Both budgets, in tokens.")
        self.seats = self._gauge("seats", "The most answers that it writes at once.")
        self.preemptions = self._counter("preemptions", "Answers paused for lack of memory.")
        self.batch_size = self._histogram("batch_sequences", "Sequences in a step.", _SIZES)
        self.running = self._gauge("requests_running", "Requests that are producing tokens.")
        self.waiting = self._gauge("requests_waiting", "Requests that have no token yet.")
        self.requests = self._counter("requests", "Chat requests that have ended.", "outcome")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, images' included.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "Time from a valid request to its first token."
        )
        self.encode = self._histogram("mm_encode_seconds", "Time in the vision encoder, by image.")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"limpet_engine_{name}", text, labels, registry=self._registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(f"limpet_engine_{name}", text, registry=self._registry)

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        return Histogram(f"limpet_engine_{name}", text, buckets=buckets, registry=self._registry)
