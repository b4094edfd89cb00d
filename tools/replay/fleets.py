"""Works out from the requests what served them: which engines, behind how many routers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from limpet.tools.simulator.limpet_router import numbered_engines

from .records import Request, Stay
from .settings import CLIENTS_PER_ENGINE, ENGINES, ReplaySettings

_ROUNDING = 0.002  # seconds by which a log's rounded times may seem to overlap


@dataclass(frozen=True)
class Fleet:
    """Engines that serve the same models, and their requests."""

    engines: list[str]
    requests: list[Request]
    clients: int  # how many of the requests that have no times are sent at once

    @cached_property
    def models(self) -> set[str]:
        return {request.hints.model for request in self.requests if request.hints.model}


def find_fleets(requests: Sequence[Request], settings: ReplaySettings) -> list[Fleet]:
    """One for each model, unless a log shows that models share engines, as adapters do."""
    requests = [request for request in requests if not request.uncomputed]
    named = Counter(request.hints.model for request in requests if request.hints.model)
    usual = max(named, key=named.__getitem__, default="")
    leaders = _join_models(requests)
    groups: dict[str, list[Request]] = defaultdict(list)
    for request in requests:
        model = request.hints.model or usual
        groups[leaders.get(model, model)].append(request)
    return [_fleet(group, settings) for group in groups.values()]


def _join_models(requests: Iterable[Request]) -> dict[str, str]:
    """Maps all the models that are linked by an engine to one of them."""
    served: dict[str, set[str]] = defaultdict(set)
    for request in requests:
        if request.stay and request.hints.model:
            served[request.stay.engine].add(request.hints.model)
    groups: list[set[str]] = []
    for models in served.values():
        linked = models.union(*(group for group in groups if group & models))
        groups = [*(group for group in groups if not group & models), linked]
    leaders: dict[str, str] = {}
    for group in groups:
        leaders |= dict.fromkeys(group, min(group))
    return leaders


def _fleet(requests: list[Request], settings: ReplaySettings) -> Fleet:
    # With the logged names, each image has the home that it really had.
    names = sorted({request.stay.engine for request in requests if request.stay})
    size = settings.engines or len(names) or ENGINES
    if size != len(names):
        names = numbered_engines(size)
    return Fleet(names, requests, settings.clients or CLIENTS_PER_ENGINE * size)


def find_routers(stays: Iterable[Stay]) -> dict[int, int]:
    """Each file's router. Files written at the same time are from different routers."""
    ends: dict[int, list[float]] = defaultdict(list)
    for stay in stays:
        ends[stay.file].append(stay.end)
    routers: dict[int, int] = {}
    written_until: dict[int, float] = {}
    for first, last, file in sorted((min(at), max(at), file) for file, at in ends.items()):
        free = (router for router, until in written_until.items() if until <= first + _ROUNDING)
        routers[file] = next(free, len(written_until))
        written_until[routers[file]] = last
    return routers
