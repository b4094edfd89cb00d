"""Turns recorded requests into the simulator's traffic: when each is sent, and its answer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from random import Random

from limpet.tools.simulator import traffic

from .records import Request, Stay
from .sizes import Sizer

ANSWER_TOKENS = 100, 300  # where there is no log to go by
MOST_REQUESTS = 50_000  # which fill the caches of a usual fleet many times over
SECONDS_PER_ANSWER_TOKEN = 0.02  # on a fairly busy engine of the estimated speed
_LONGEST_ANSWER = 4096
# The simulator spends a lull reading idle gauges, so it is cut to this many seconds, and some more
# for each request since the last cut. That leaves the engines time to work off a large burst.
_SHORT_LULL = 30.0
_LULL_PER_REQUEST = 5.0


@dataclass(frozen=True)
class Senders:
    """Who sends the requests, and how fast."""

    routers: Mapping[int, int]  # of each log
    clients: int  # They take the requests that have no times, unless there is a rate.
    rate: float | None = None  # requests a second


def pick_stretch(requests: Sequence[Request]) -> list[Request]:
    """The logged requests in order of arrival, then the others. Of too many, the busiest run."""
    logged = sorted(filter(lambda request: request.stay, requests), key=_arrival)
    first = min(
        range(len(logged) - MOST_REQUESTS + 1),
        key=lambda first: _arrival(logged[first + MOST_REQUESTS - 1]) - _arrival(logged[first]),
        default=0,
    )
    return [*logged[first:], *(each for each in requests if not each.stay)][:MOST_REQUESTS]


def build_traffic(
    stretch: Sequence[Request],
    sizer: Sizer,
    senders: Senders,
    seconds_per_token: float = SECONDS_PER_ANSWER_TOKEN,
) -> traffic.Traffic:
    rng = Random(0)
    times = _send_times(stretch, senders.rate)
    arrivals = []
    sessions = []
    for request in stretch:
        if stay := request.stay:
            tokens = answer_tokens(stay, seconds_per_token)
        else:
            tokens = min(rng.randint(*ANSWER_TOKENS), request.max_tokens or _LONGEST_ANSWER)
        has_usage = request.prompt_tokens is not None
        simulated = traffic.Request(sizer.parts(request), tokens, request.hints, has_usage)
        if stay or senders.rate:
            router = senders.routers[stay.file] if stay else 0
            arrivals.append(traffic.Arrival(next(times), simulated, router))
        else:
            sessions.append([traffic.Burst([simulated])])
    return traffic.Traffic(arrivals, sessions, senders.clients)


def answer_tokens(stay: Stay, seconds_per_token: float = SECONDS_PER_ANSWER_TOKEN) -> int:
    """The engine's own count, or else as many as keep the request open as long as it was."""
    if stay.output_tokens is not None:
        return max(1, stay.output_tokens)
    seconds = stay.end - (stay.first_token or stay.start)
    return round(max(1, min(seconds / seconds_per_token, _LONGEST_ANSWER)))


def logged_seconds(stretch: Sequence[Request]) -> float:
    """From the first logged request's arrival to the last's."""
    arrivals = [_arrival(request) for request in stretch if request.stay]
    return max(arrivals, default=0) - min(arrivals, default=0)


def _arrival(request: Request) -> float:
    return request.stay.start - request.stay.queued if request.stay else 0


def _send_times(stretch: Sequence[Request], rate: float | None) -> Iterator[float]:
    """With a rate, a log keeps its bursts, and the other requests follow at random times."""
    logged = [_arrival(request) for request in stretch if request.stay]
    gaps = [later - earlier for earlier, later in pairwise(logged)]
    if rate:
        scale = len(gaps) / rate / (sum(gaps) or 1)
        rng = Random(0)
        gaps = [gap * scale for gap in gaps]
        gaps += (rng.expovariate(rate) for _ in range(len(stretch) - len(gaps) - 1))
    return accumulate(_cut_lulls(gaps), initial=0.0)


def _cut_lulls(gaps: Iterable[float]) -> Iterator[float]:
    longest = _SHORT_LULL
    for gap in gaps:
        yield min(gap, longest)
        longest = max(_SHORT_LULL, longest - gap) + _LULL_PER_REQUEST
