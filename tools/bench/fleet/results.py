"""What a run measured, and how it compares with the other runs of its case."""

from collections.abc import Sequence
from dataclasses import dataclass

from .settings import VLLM_DP, Case


@dataclass(frozen=True)
class Result:
    """What one contender achieved on one case."""

    case: Case
    contender: str
    requests: int
    image_hit_rate: float | None
    prefix_hit_rate: float | None
    requests_per_second: float
    p50_first_token_seconds: float | None = None  # a batch command shows no first token
    p99_first_token_seconds: float | None = None
    p90_first_token_seconds: float | None = None
    cached_prompt_share: float | None = None
    engine_shares: Sequence[float] = ()
    first_page: int | None = None
    answers: Sequence[str] = ()  # in the order of the requests


def gain(result: Result, over: str, results: Sequence[Result]) -> float | None:
    """The ratio of its requests a second to those of the contender `over`, if that one ran."""
    peers = (each for each in results if (each.case, each.contender) == (result.case, over))
    return next((result.requests_per_second / peer.requests_per_second for peer in peers), None)


def differing_answers(result: Result, results: Sequence[Result]) -> int | None:
    """Against vllm-dp, or else the first run that had the same requests. None for that run."""
    requests = result.case, result.first_page
    alike = [each for each in results if (each.case, each.first_page) == requests]
    reference = next((each for each in alike if each.contender == VLLM_DP), alike[0])
    if reference is result or not result.answers:
        return None
    return sum(own != other for own, other in zip(result.answers, reference.answers, strict=True))
