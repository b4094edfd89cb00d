"""A plan that is made only when its request is about to leave the queue."""

from collections.abc import Sequence

from ..media.hints import RoutingHints
from .policy import Choice, E, Plan, Policy


class Deferred(Plan):
    """What the engines hold changes during a wait, not least by the requests ahead of this one."""

    def __init__(self, policy: Policy, hints: RoutingHints, fleet_size: int) -> None:
        self._policy, self._hints, self._fleet_size = policy, hints, fleet_size
        self._plan: Plan | None = None

    @property
    def key(self) -> int | None:
        """What ranked the engines for it, under a policy that has such a key."""
        return getattr(self._plan, "key", None)

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E] | None:
        return (self._plan or self._make()).choose(engines, usable)

    def worth_waiting_for(self, engines: Sequence[E], usable: Sequence[E]) -> E | None:
        return (self._plan or self._make()).worth_waiting_for(engines, usable)

    def on_answer(self) -> None:
        if self._plan:
            self._plan.on_answer()

    def on_usage(self, prompt_tokens: int) -> None:
        if self._plan:
            self._plan.on_usage(prompt_tokens)

    def on_release(self) -> None:
        if self._plan:
            self._plan.on_release()

    def _make(self) -> Plan:
        self._plan = self._policy(self._hints, self._fleet_size)
        return self._plan
