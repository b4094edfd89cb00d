"""The state of the router at a glance, as the status page and `limpet status` show it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from math import inf
from typing import Any

from ..admin.changeover import Changeover
from ..admin.inventory import Inventory
from ..clients.client import Viewer
from ..clients.registry import ClientRegistry
from ..clients.scope import UNSCOPED
from ..clients.scoped_body import Uncached
from ..clients.usage import UsageLedger
from ..fleet.engine import Engine, State
from ..fleet.membership import Membership
from ..http.headers import RANKS, Priority
from ..placement.policy import Reason
from ..scheduler.scheduler import Scheduler
from .cache_stats import CACHES, FleetCacheStats, cached_share, hit_rate
from .history import Tally
from .model_health import ModelHealth
from .model_load import OTHER_MODEL, model_loads
from .sliding_counter import WINDOW, SlidingCounter
from .verdict import Finding, describe_outage, is_missed, judge, judge_model, seconds_out

_MEANINGS = {
    Reason.HOME: "went to its image's home engine",
    Reason.SESSION: "placed by its session id or cache key",
    Reason.CONVERSATION: "placed by its opening text",
    Reason.GROUPED: "joined the other pages of its document",
    Reason.FOLLOWED: "followed its prompt away from home",
    Reason.SPREAD: "a new image, sent to a quieter engine",
    Reason.SPILLED: "its engine was too busy",
    Reason.DRAINED: "its engine was drained, or was being replaced",
    Reason.FAILOVER: "its engine was down, or failed it",
    Reason.PINNED: "named an image by uuid",
    Reason.STORED_RESPONSE: "needed a response that one engine stores",
    Reason.LEAST_LOADED: "went to the quietest engine",
    Reason.ROUND_ROBIN: "went to the next engine in turn",
}
_REMEDIES = {
    Uncached.URL: (
        "Media sent by URL is encoded anew each time, so that no other client can detect it. "
        "To cache it, send it inline, give its part a uuid, or give the client "
        f"cache_group: {UNSCOPED}."
    ),
    Uncached.LLAMA_CPP: (
        "llama.cpp cannot keep clients apart in its prompt cache, so the router turns that off. "
        "To have it back, give every client the same cache_group."
    ),
}
_SAVINGS = {
    "prefix": "a hit skips prefill, but not always the vision encoder",
    "encoder": "a hit skips the vision encoder",
    "processor": "a hit skips preprocessing on the CPU, and nothing on the GPU",
}


@dataclass(frozen=True)
class Status:
    """Builds `/status.json` from the parts that own the figures."""

    policy: str
    scheduler: Scheduler
    clients: ClientRegistry
    caches: FleetCacheStats
    decisions: SlidingCounter
    usage: UsageLedger
    health: ModelHealth
    is_ready: Callable[[], bool]
    is_stopping: Callable[[], bool]
    config_fault: Callable[[], str | None]
    unapplied_edits: Callable[[], list[str]]
    changeover: Changeover
    membership: Membership
    inventory: Inventory
    started: float = field(default_factory=lambda: time.monotonic())

    def document(self, viewer: Viewer) -> dict[str, Any]:
        outcomes, findings = self.health.outcomes, self.health.findings()
        recent, tallies = self.caches.fleet_recent.totals(), outcomes.by_engine()
        engines = [*self.scheduler.fleet.engines, *self.scheduler.fleet.leaving]
        if (config_fault := self.config_fault()) and not viewer.sees_all:
            config_fault = "the log has the cause"  # which may name another client
        if (change := self.changeover.progress) and change.cause and not viewer.sees_all:
            change = replace(change, cause="the log has the cause")
        scope = viewer.client and viewer.client.scope
        paused_since, now = self.scheduler.queue.paused_since, time.monotonic()
        verdict, causes = judge(
            self.scheduler.fleet.engines,
            findings,
            self.health.in_use(),
            started=self.started,
            is_ready=self.is_ready(),
            paused_since=paused_since,
            is_stopping=self.is_stopping(),
            refuses_everyone=self.clients.refuses_everyone,
            config_fault=config_fault,
            unapplied_edits=self.unapplied_edits(),
            change=change,
            discovery_faults=[*self.membership.faults.values(), *self.inventory.faults()],
        )
        return {
            "ready": self.is_ready(),
            "verdict": verdict,
            "causes": causes,
            "policy": self.policy,
            "paused": self.scheduler.queue.is_paused,
            "paused_since": None if paused_since is None else int(time.time() - now + paused_since),
            "paused_models": sorted(self.scheduler.fleet.paused_models),
            "aliases": self.clients.aliases,
            "change": change and asdict(change),
            "window_seconds": WINDOW,
            "requests": outcomes.of_fleet().document(),
            "queued_requests": self.scheduler.waiting,
            "waiting": self._waiting(viewer, now),
            "history": self.health.history.document(),
            "buffered_bytes": self.scheduler.budget.in_use,
            "prompt_tokens": _prompt_tokens(recent),
            "caches": self._caches(recent),
            "hit_rate": _hit_rates(recent),
            "decisions": dict(self.decisions.totals().most_common()),
            "reasons": _MEANINGS,
            "engines": [self._row(engine, tallies[engine.name]) for engine in engines],
            "models": self._models(findings),
            "usage": [
                {"client": client, "model": model} | asdict(totals)
                for (client, model), totals in self.usage.used().items()
                if viewer.sees(client)
            ],
            "uncached": [
                {"client": client, "requests": count, "cause": cause, "remedy": _REMEDIES[cause]}
                for cause, counter in self.usage.uncached.items()
                for client, count in sorted(counter.totals().items())
                if viewer.sees(client)
            ],
            "cache_salt": scope.salt if scope else None,
        }

    def _waiting(self, viewer: Viewer, now: float) -> list[dict[str, Any]]:
        issued: defaultdict[tuple[Priority, str], list[float]] = defaultdict(list)
        for ticket in self.scheduler.queue.tickets:
            issued[ticket.priority, ticket.client].append(ticket.issued)
        return [
            {
                "client": client,
                "priority": priority,
                "requests": len(issued[priority, client]),
                "oldest_wait_seconds": round(now - min(issued[priority, client]), 1),
            }
            for priority, client in sorted(issued, key=lambda row: (RANKS[row[0]], row[1]))
            if viewer.sees(client)
        ]

    def _models(self, findings: dict[str, list[Finding]]) -> list[dict[str, Any]]:
        engines = self.scheduler.catalog.listed
        return [
            {
                "name": model,
                "verdict": judge_model(engines.get(model, ()), findings[model]),
                "causes": [cause for _, cause in findings[model]],
            }
            | asdict(load)
            for model, load in model_loads(self.scheduler, self.caches).items()
            if model != OTHER_MODEL
            or load.engines_up
            or any(load.waiting.values())
            or findings[model]
        ]

    def _caches(self, recent: Counter[str]) -> dict[str, Any]:
        """Those that some engine has counters for."""
        present = {cache for stats in self.caches.stats.values() for cache in stats.caches}
        return {
            cache: {"hit_rate": hit_rate(recent, cache), "meaning": meaning}
            for cache, meaning in _SAVINGS.items()
            if cache in present
        }

    def _row(self, engine: Engine, tally: Tally) -> dict[str, Any]:
        stats = self.caches.stats.get(engine)
        recent = stats.recent.totals() if stats else Counter()
        is_out = engine.state not in (State.UP, State.LEAVING)
        return describe(engine) | {
            "missed": is_missed(engine),
            "outage": describe_outage(engine) if is_out else None,
            "outage_seconds": int(seconds_out(engine)) if is_out else None,
            "requests": tally.document(),
            "capacity": None if engine.capacity == inf else engine.capacity,
            "limit": None
            if (limit := self.scheduler.queue.limit_of(engine)) == inf
            else int(limit),
            "kind": stats.latest.kind if stats else None,
            "prompt_tokens": _prompt_tokens(recent) if stats and stats.counts_tokens else None,
            "mm_cache": stats.latest.mm_cache if stats else None,
            "hit_rate": _hit_rates(recent),
        }


def describe(engine: Engine) -> dict[str, Any]:
    return {
        "name": engine.name,
        "state": engine.state,
        "trouble": engine.trouble or None,
        "drained": engine.is_withdrawn,
        "weight": engine.weight,
        "in_flight": engine.in_flight,
        "models": list(engine.listing.models) if engine.listing else [],
    }


def _prompt_tokens(counts: Counter[str]) -> dict[str, float | None]:
    return {
        "total": counts["prompt_tokens"],
        "cached": counts["cached_tokens"],
        "cached_share": cached_share(counts),
    }


def _hit_rates(counts: Counter[str]) -> dict[str, float | None]:
    return {cache: hit_rate(counts, cache) for cache in CACHES}
