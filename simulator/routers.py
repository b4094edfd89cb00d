"""Limpet as the simulator runs it: the serving policy, told only what a real router would see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from limpet.router.placement.gauges import Gauges
from limpet.router.placement.policies import PolicyName, make_policy
from limpet.router.placement.policy import Plan

from .traffic import Request


class Placement(NamedTuple):
    """A router's choice, and how to tell it what came of that."""

    engine: int
    on_first_token: Callable[[], None]
    on_end: Callable[[], None]


class RouterModel(Protocol):
    """One router. It knows only its own requests, and what engines say of themselves."""

    def place(self, request: Request) -> Placement: ...

    def submit(self, request: Request, send: Callable[[Placement], None]) -> None:
        """Calls `send` when the request may go, which by default is at once."""
        send(self.place(request))

    def on_gauges(self, engine: int, gauges: Gauges | None) -> None: ...

    def reading_interval(self, engine: int) -> float:
        """How soon it would scrape that engine again, if that is sooner than usual."""
        return inf


@dataclass(eq=False, slots=True)
class EngineView:
    """An engine as one router sees it."""

    number: int
    name: str
    in_flight: int = 0
    weight: float = 1
    healthy: bool = True
    capacity: float = inf
    is_reachable: bool = True


class LimpetRouter(RouterModel):
    """It sees a first token only in a stream, and token counts only in a reply that is not one."""

    def __init__(self, policy: PolicyName, names: Sequence[str]) -> None:
        self._policy = make_policy(policy)
        self._engines = [EngineView(number, name) for number, name in enumerate(names)]

    def place(self, request: Request) -> Placement:
        plan = self._policy(request.hints, len(self._engines))
        choice = plan.choose(self._engines, self._engines)
        assert choice is not None, "only a pinned request waits while an engine is usable"
        engine = choice.engine
        engine.in_flight += 1

        def release() -> None:
            engine.in_flight -= 1

        return self._follow(request, plan, engine, release)

    def on_gauges(self, engine: int, gauges: Gauges | None) -> None:
        self._policy.on_gauges(self._engines[engine], gauges)

    def _follow(
        self, request: Request, plan: Plan, engine: EngineView, release: Callable[[], None]
    ) -> Placement:
        def on_first_token() -> None:
            if request.hints.is_streamed:
                plan.on_answer()

        def on_end() -> None:
            if not request.hints.is_streamed:
                plan.on_answer()
                plan.on_usage(request.prompt_tokens)
            release()

        return Placement(engine.number, on_first_token, on_end)
