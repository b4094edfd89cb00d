"""Turns recorded requests into the simulator's traffic: when each is sent, and its answer."""

from collections.abc import Iterator, Mapping, Sequence
from random import Random

from limpet.tools.simulator import traffic

from .prompts import Sizer
from .records import Request, Stay

ANSWER_TOKENS = 100, 300  # where there is no log to go by
MOST_REQUESTS = 50_000  # which fill the caches of a usual fleet many times over
_SECONDS_PER_ANSWER_TOKEN = 0.02  # on a fairly busy engine of the model's speed
_LONGEST_ANSWER = 4096
_LONGEST_LULL = 30.0  # seconds; the simulator would spend a longer one reading idle gauges
_FEWEST_IN_A_PEAK = 100


def pick_stretch(requests: Sequence[Request]) -> list[Request]:
    """The logged requests in order of arrival, then the others. Of too many, the busiest run."""
    logged = sorted(filter(lambda request: request.stay, requests), key=_start)
    first = min(
        range(len(logged) - MOST_REQUESTS + 1),
        key=lambda first: _start(logged[first + MOST_REQUESTS - 1]) - _start(logged[first]),
        default=0,
    )
    return [*logged[first:], *(each for each in requests if not each.stay)][:MOST_REQUESTS]


def peak_rate(stretch: Sequence[Request]) -> float:
    """Requests served a second in the busiest tenth of a log, or 0 with no log."""
    timed = list(_send_times(stretch))
    size = max(len(timed) // 10, min(len(timed), _FEWEST_IN_A_PEAK), 1)
    rates = [0.0]
    for first in range(0, len(timed) - size + 1, size):
        ends = (sent + stay.end - stay.start for sent, stay in timed[first : first + size])
        rates.append(size / max(max(ends) - timed[first][0], 0.001))
    return max(rates)


def build_traffic(
    stretch: Sequence[Request], routers: Mapping[int, int], clients: int, speed: float
) -> traffic.Traffic:
    sizer, rng, times = Sizer(stretch), Random(0), _send_times(stretch)
    arrivals, sessions = [], []
    for request in stretch:
        parts = sizer.parts(request)
        if request.stay:
            sent, stay = next(times)
            simulated = traffic.Request(parts, _answer_tokens(stay, speed), request.hints)
            arrivals.append(traffic.Arrival(sent, simulated, routers[stay.file]))
        else:
            tokens = min(rng.randint(*ANSWER_TOKENS), request.max_tokens or _LONGEST_ANSWER)
            sessions.append([traffic.Burst([traffic.Request(parts, tokens, request.hints)])])
    return traffic.Traffic(arrivals, sessions, clients)


def _start(request: Request) -> float:
    return request.stay.start if request.stay else 0


def _send_times(stretch: Sequence[Request]) -> Iterator[tuple[float, Stay]]:
    now, last = 0.0, _start(stretch[0])
    for request in stretch:
        if stay := request.stay:
            now, last = now + min(stay.start - last, _LONGEST_LULL), stay.start
            yield now, stay


def _answer_tokens(stay: Stay, speed: float) -> int:
    """As many as keep about as many requests open as the log had."""
    seconds = stay.end - (stay.first_token or stay.start)
    return round(max(1, min(seconds * speed / _SECONDS_PER_ANSWER_TOKEN, _LONGEST_ANSWER)))
