"""One fleet, ready to be simulated: its requests, who sends them, and what its engines are like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from limpet.tools.simulator.limpet_router import numbered_engines
from limpet.tools.simulator.traffic import Traffic

from .calibration import Calibration, calibrate
from .errors import ReplayError
from .fleets import Fleet
from .playing import Router, Run, play
from .records import Request
from .sizes import Sizer
from .workload import Senders, build_traffic, pick_stretch

_TOO_FEW = (
    "--calibrate-on: too few of its requests have usable times. Give the file from "
    "`limpet check --times-file`, or a longer access log from this version"
)


@dataclass(frozen=True)
class Scenario:
    """Only the number of engines changes from one run to the next, and never their speed."""

    fleet: Fleet
    stretch: Sequence[Request]  # those of the fleet's requests that are simulated
    senders: Senders
    calibration: Calibration

    @cached_property
    def sizer(self) -> Sizer:
        return Sizer([*self.stretch, *self.calibration.counted])

    @cached_property
    def traffic(self) -> Traffic:
        seconds_per_token = self.calibration.seconds_per_answer_token
        return build_traffic(self.stretch, self.sizer, self.senders, seconds_per_token)

    @property
    def is_decoding_measured(self) -> bool:
        """For every kind of file in the traffic. What sending names saves rests on that."""
        parts = (part for request in self.traffic.requests for part in request.parts)
        costs = {
            "decode_video" if p.is_video else "decode_image" for p in parts if p.media is not None
        }
        return bool(self.calibration.source) and costs.isdisjoint(self.calibration.assumed)

    def play(self, router: Router, engines: int | None = None) -> Run:
        names = self.fleet.engines  # With the logged names, each file has its real home.
        if engines and engines != len(names):
            names = numbered_engines(engines)
        return play(self.traffic, router, names, self.calibration.profile)


def prepare_scenarios(
    fleets: Sequence[Fleet],
    routers: Mapping[int, int],
    rate: float | None,
    timed: Sequence[Fleet] | None,
) -> list[Scenario]:
    """`timed` are the fleets of a file to calibrate on. Without it, each goes by its own times."""
    requests = sum(len(fleet.requests) for fleet in fleets)
    scenarios = []
    for fleet in fleets:
        stretch = pick_stretch(fleet.requests)
        senders = Senders(routers, fleet.clients, rate and rate * len(fleet.requests) / requests)
        other = _timed_like(fleet, timed, is_alone=len(fleets) == 1) if timed is not None else None
        calibration = _calibrate_on(other) if other else calibrate(stretch)
        scenarios.append(Scenario(fleet, stretch, senders, calibration))
    return scenarios


def _timed_like(fleet: Fleet, timed: Sequence[Fleet], *, is_alone: bool) -> Fleet | None:
    """The one with the same model. If each side has only one, its name does not matter."""
    if not timed:
        raise ReplayError(_TOO_FEW)
    if is_alone and len(timed) == 1:
        return timed[0]
    return next((each for each in timed if each.models & fleet.models), None)


def _calibrate_on(timed: Fleet) -> Calibration:
    calibration = calibrate(pick_stretch(timed.requests))
    if calibration.source is None:
        raise ReplayError(_TOO_FEW)
    # A busy engine takes about twice as long over a step as an idle one.
    return replace(calibration, seconds_per_answer_token=2 * calibration.profile.step)
