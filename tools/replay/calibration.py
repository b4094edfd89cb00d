"""Makes the simulated engine like the user's own, from the times that a log shows for it.

The logged requests of an engine are played to the simulated one again and again, while its costs
and the sizes of its caches are changed, until each takes about as long as it really did. Where
the log shows them, the API server, the prompt and the answer are each timed apart.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import compress, pairwise
from statistics import median
from typing import Any, NamedTuple

from limpet.tools.simulator import traffic
from limpet.tools.simulator.api_server import ApiServer
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.engine import Job
from limpet.tools.simulator.profile import ESTIMATE, EngineProfile

from .fitting import TYPICAL, Model, find_unmeasured, fit_times, judge
from .records import Request, Stay
from .sizes import Sizer
from .workload import SECONDS_PER_ANSWER_TOKEN, answer_tokens

FEWEST_TIMED = 20  # requests
_MOST_PLAYED = 400
_JITTER = 0.002  # seconds that are added to each time, so that the shortest do not count for more
_EARLY = 0.005  # seconds; longer than a busy router lags, and shorter than a GPU's first token
_WARM_SHARE = 0.2
_CLEARLY_BETTER = 5  # in misfit, which is about two times that are each threefold off
# No engine states these, so each value is tried. The usual one is first, and then the nearest.
_CHOICES: dict[str, Sequence[Any]] = {
    "shares_core": [False, True],
    "encoder_tokens": [16_384, 32_768, 8_192, 65_536, 4_096, 2_048, 512],
    "processor_tokens": [400_000, 200_000, 800_000],
}


@dataclass(frozen=True)
class Calibration:
    """The profile of one fleet's engines, and where it comes from."""

    profile: EngineProfile = ESTIMATE
    source: str | None = None  # "access log" or "limpet check", or None if it is the estimate
    model: str | None = None
    timed_requests: int = 0
    error: float | None = None  # the share by which the median simulated time is off
    assumed: Sequence[str] = ()  # the fields of the profile that the times do not settle
    counted: Sequence[Request] = field(default=(), repr=False)  # from which sizes can be learnt
    seconds_per_answer_token: float = SECONDS_PER_ANSWER_TOKEN


class _Step(NamedTuple):
    """A logged request, and how its sending followed from what came before it."""

    request: traffic.Request
    stay: Stay
    left_out: frozenset[int]
    ended_before: int  # requests on its engine
    delay: float  # after the last of those ended, or after the request before it was sent


class _Seen(NamedTuple):
    """What the simulated engine did with one request, and when."""

    start: float
    headers: float
    first_token: float
    end: float
    cached_tokens: int


def calibrate(requests: Sequence[Request]) -> Calibration:
    """Returns the estimate if too few of the requests have times that say anything."""
    logged = [request for request in requests if request.stay]
    scripts = _scripts(logged)
    steps = [step for script in scripts for step in script]
    kv_tokens = next(filter(None, (step.stay.kv_tokens for step in steps)), None)
    start = replace(TYPICAL, kv_tokens=kv_tokens or TYPICAL.kv_tokens)

    def play(profile: EngineProfile) -> list[_Seen]:
        return [seen for script in scripts for seen in _Player(script, profile).play()]

    usable = [_is_usable(step, seen) for step, seen in zip(steps, play(start), strict=True)]
    if sum(usable) < FEWEST_TIMED:
        return Calibration()

    stays = [step.stay for step in steps]

    def times_of(timed: Sequence[Stay | _Seen]) -> list[float]:
        pairs = compress(zip(timed, stays, strict=True), usable)
        return [seconds for pair in pairs for seconds in _stages(*pair)]

    @lru_cache(maxsize=32)
    def model(profile: EngineProfile) -> list[float]:
        return times_of(play(profile))

    real = times_of(stays)
    assumed = [] if kv_tokens else ["kv_tokens"]
    for name in _CHOICES:
        values = _choose(name, model, real, start)
        start = replace(start, **{name: values[0]})
        assumed += [name] if len(values) > 1 else []
    best = fit_times(model, real, start)
    assumed += find_unmeasured(model, real, best.profile)
    return Calibration(
        profile=best.profile,
        source="limpet check" if all(stay.is_from_check for stay in stays) else "access log",
        model=logged[0].hints.model,
        timed_requests=sum(usable),
        error=best.error,
        assumed=assumed,
        counted=logged,
    )


def _choose(name: str, model: Model, real: Sequence[float], start: EngineProfile) -> list[Any]:
    """The values in `_CHOICES` that no other clearly beats."""
    profiles = (replace(start, **{name: value}) for value in _CHOICES[name])
    distinct = {tuple(model(profile)): profile for profile in profiles}
    if len(distinct) == 1:
        return [*_CHOICES[name]]
    # Each fit starts afresh, since the times of another were bent to make up for its value.
    fits = (fit_times(model, real, profile) for profile in distinct.values())
    best = min(fits, key=lambda fit: fit.misfit).profile
    # With the same times for every value, only the requests that a value affects can decide.
    misfits = {
        value: judge(model, real, replace(best, **{name: value})).misfit for value in _CHOICES[name]
    }
    good_enough = min(misfits.values()) + _CLEARLY_BETTER
    return [value for value, misfit in misfits.items() if misfit < good_enough]


def _held_back(stays: Sequence[Stay]) -> dict[str, Any]:
    """Returns None for each moment of a stream that does not usually come well before the next.

    vLLM opens a stream once it has prepared the files, so its headers time the API server. But
    another engine may hold them until the first token, and a proxy may hold everything to the end.
    """
    leads = {
        "headers": [s.first_token - s.headers for s in stays if s.first_token and s.headers],
        "first_token": [s.end - s.first_token for s in stays if s.first_token and _has_answer(s)],
    }
    return {moment: None for moment, seconds in leads.items() if median(seconds or [0]) <= _EARLY}


def _has_answer(stay: Stay) -> bool:
    """Otherwise its first token is its end."""
    return stay.output_tokens != 1


def _stages(timed: Stay | _Seen, logged: Stay) -> list[float]:
    """The seconds from each moment to the next, of those moments that the log shows."""
    is_shown = [True, logged.headers, _has_answer(logged) and logged.first_token, True]
    moments = [timed.start, timed.headers or 0, timed.first_token or 0, timed.end]
    stages = pairwise(compress(moments, is_shown))
    return [max(0, later - earlier) + _JITTER for earlier, later in stages]


def _is_usable(step: _Step, seen: _Seen) -> bool:
    """A time says something only if the work behind it is known."""
    stay = step.stay
    # The engine may have cached its prompt before the log began.
    was_warm = stay.cached_tokens - seen.cached_tokens > _WARM_SHARE * step.request.prompt_tokens
    is_known = bool(
        step.request.hints.blocks and (stay.first_token or stay.output_tokens is not None)
    )
    return stay.is_whole and is_known and not was_warm


def _scripts(logged: Sequence[Request]) -> list[list[_Step]]:
    """The first requests of the busiest engine, and of further engines if those are few."""
    by_engine = defaultdict[str, list[tuple[Stay, Request]]](list)
    for request in logged:
        if stay := request.stay:
            by_engine[stay.engine].append((stay, request))
    chosen: list[list[tuple[Stay, Request]]] = []
    for visits in sorted(by_engine.values(), key=len, reverse=True):
        if room := _MOST_PLAYED - sum(map(len, chosen)):
            chosen.append(sorted(visits, key=lambda visit: visit[0].start)[:room])
    sizer = Sizer(request for visits in chosen for _, request in visits)
    unseen = _held_back([stay for visits in chosen for stay, _ in visits])
    believed = ([(replace(stay, **unseen), each) for stay, each in visits] for visits in chosen)
    return [list(_steps(visits, sizer)) for visits in believed]


def _steps(visits: Sequence[tuple[Stay, Request]], sizer: Sizer) -> Iterator[_Step]:
    ends = sorted(stay.end for stay, _ in visits)
    last_start = visits[0][0].start
    sent: set[int] = set()
    for place, (stay, request) in enumerate(visits):
        ended = min(place, bisect(ends, stay.start))
        delay = stay.start - max(last_start, ends[ended - 1] if ended else last_start)
        # The log says only how many files went by name. They can only be ones that were sent.
        known = [key for key in request.hints.media if key in sent]
        played = traffic.Request(sizer.parts(request), answer_tokens(stay), request.hints)
        yield _Step(played, stay, frozenset(known[: stay.files_not_sent]), ended, delay)
        last_start = stay.start
        sent.update(request.hints.media)


class _Player:
    """Sends each request once as many have ended as had in the log.

    With the logged times, an engine that was a little too slow would fall ever further behind, and
    that would drown all else.
    """

    def __init__(self, script: Sequence[_Step], profile: EngineProfile) -> None:
        self._script = script
        self._clock = SimulatedClock()
        self._server = ApiServer(self._clock, profile)
        self._sent = 0
        self._is_due = False  # The next request has been given its time.
        self._seen: dict[int, _Seen] = {}

    def play(self) -> list[_Seen]:
        self._go_on()
        self._clock.run()
        return [self._seen[place] for place in range(len(self._script))]

    def _go_on(self) -> None:
        if self._sent < len(self._script) and not self._is_due:
            step = self._script[self._sent]
            if len(self._seen) >= step.ended_before:
                self._is_due = True
                self._clock.call_at(self._clock.now + step.delay, partial(self._send, step))

    def _send(self, step: _Step) -> None:
        clock = self._clock
        place = self._sent
        sent_at = first_token = clock.now

        def on_first_token() -> None:
            nonlocal first_token
            first_token = clock.now

        def on_end() -> None:
            moments = sent_at, job.prepared_at, first_token, clock.now
            self._seen[place] = _Seen(*moments, job.cached_tokens)
            self._go_on()

        def on_miss() -> None:
            job.left_out = frozenset()
            self._server.submit(job)

        job = Job(step.request, on_first_token, on_end, step.left_out, on_miss)
        self._server.submit(job)
        self._sent += 1
        self._is_due = False
        self._go_on()
