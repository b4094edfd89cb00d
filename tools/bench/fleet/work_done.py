"""How many requests each engine has answered, and the prompt tokens that it did not compute."""

from collections import Counter
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

_ANSWERED = ("vllm:request_success_total", "limpet_engine_requests_total")
# Not vLLM's prefix hits, which count look-ups: a request that has to wait may make several.
_CACHED_TOKENS = ("vllm:prompt_tokens_cached_total", "limpet_engine_prefix_cache_hits_total")


@dataclass
class WorkDone:
    """A fleet's own counters at one moment. What its engines do not count is absent."""

    requests: Counter[tuple[int, int]] = field(default_factory=Counter)  # by server and rank
    cached_tokens: float | None = None

    def add(self, server: int, exposition: str) -> None:
        self.requests[server, 0] += 0  # an engine may list no counter before its first request
        for family in text_string_to_metric_families(exposition):
            for sample in family.samples:
                if sample.name in _ANSWERED:
                    self.requests[server, int(sample.labels.get("engine", 0))] += int(sample.value)
                elif sample.name in _CACHED_TOKENS:
                    self.cached_tokens = (self.cached_tokens or 0) + sample.value

    def request_shares_since(self, earlier: "WorkDone") -> list[float]:
        answered = self.requests - earlier.requests
        total = answered.total()
        return [answered[engine] / total for engine in sorted(self.requests)] if total else []

    def cached_share_since(self, earlier: "WorkDone", prompt_tokens: int) -> float | None:
        if self.cached_tokens is None:
            return None
        return (self.cached_tokens - (earlier.cached_tokens or 0)) / prompt_tokens
