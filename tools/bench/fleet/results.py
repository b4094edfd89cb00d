"""What a run measured, and how it compares with the other runs of its case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .settings import PEERS, VLLM_DP, Case

# In float32, the same request gives the same logprob far more closely than this.
LOGPROB_TOLERANCE = 0.01


@dataclass(frozen=True)
class Result:
    """What one contender achieved on one case."""

    case: Case
    contender: str
    file_seed: int  # Runs with the same seed saw the same pictures.
    requests: int
    image_hit_rate: float | None
    prefix_hit_rate: float | None
    requests_per_second: float
    p50_first_token_seconds: float | None = None  # a batch command shows no first token
    p99_first_token_seconds: float | None = None
    p90_first_token_seconds: float | None = None
    cached_prompt_share: float | None = None
    engine_shares: Sequence[float] = ()
    api_server_cpu_seconds: float | None = None  # of vLLM engines that the benchmark started
    router_cpu_seconds: float | None = None
    kv_demand: float | None = None  # the open agents' last prompts, over the KV caches' size
    answers: Sequence[str] = ()  # in the order of the requests
    first_logprobs: Sequence[float | None] = ()


def gain(result: Result, over: str, results: Sequence[Result]) -> float | None:
    """The ratio of its requests a second to those of the contender `over`, if that one ran."""
    peers = (each for each in results if (each.case, each.contender) == (result.case, over))
    return next((result.requests_per_second / peer.requests_per_second for peer in peers), None)


def against_best_peer(result: Result, results: Sequence[Result]) -> dict[str, float | None]:
    """Divides each of three figures by the best that any peer reached for that figure."""
    peers = [each for each in results if each.case == result.case and each.contender in PEERS]
    ratios: dict[str, float | None] = {}
    for figure, best in (
        ("requests_per_second", max),
        ("p50_first_token_seconds", min),
        ("api_server_cpu_seconds", min),
    ):
        own = getattr(result, figure)
        theirs = [getattr(peer, figure) for peer in peers if getattr(peer, figure)]
        ratios[figure] = own / best(theirs) if theirs and own is not None else None
    return ratios


def differing_answers(result: Result, results: Sequence[Result]) -> int | None:
    """Counts the answers whose text differs from the reference's. None for the reference."""
    reference = _reference(result, results)
    if reference is result:
        return None
    return sum(own != other for own, other in zip(result.answers, reference.answers, strict=True))


def differing_logprobs(result: Result, results: Sequence[Result]) -> int | None:
    """Counts the first logprobs that differ from the reference's, or that only one of them has.

    Returns None for the reference, and where neither run has any logprob.
    """
    reference = _reference(result, results)
    pairs = list(zip(result.first_logprobs, reference.first_logprobs, strict=True))
    if reference is result or set(pairs) == {(None, None)}:
        return None
    return sum(not _are_close(own, other) for own, other in pairs)


def _are_close(own: float | None, other: float | None) -> bool:
    if own is None or other is None:
        return own is other
    return math.isclose(own, other, abs_tol=LOGPROB_TOLERANCE)


def _reference(result: Result, results: Sequence[Result]) -> Result:
    """Answers are compared with those of vllm-dp, or else of the first run of the same requests."""
    requests = result.case, result.file_seed
    alike = [each for each in results if (each.case, each.file_seed) == requests]
    return next((each for each in alike if each.contender == VLLM_DP), alike[0])
