"""Gathers `/status.json`, which the status page and `limpet status` show."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from math import inf

from ..admin.changeover import Changeover
from ..admin.inventory import Inventory
from ..batches.store import BatchStore
from ..clients.client import Viewer
from ..clients.registry import ClientRegistry
from ..clients.scope import UNSCOPED
from ..clients.scoped_body import Uncached
from ..clients.usage import UsageLedger
from ..fleet.engine import Engine, State
from ..fleet.membership import Membership
from ..fleet.pool import OTHER_MODEL
from ..http.headers import RANKS, Priority
from ..placement.policy import Reason
from ..scheduler.scheduler import Scheduler
from ..sliding_counter import WINDOW, SlidingCounter
from . import status_schema as schema
from .cache_stats import FleetCacheStats, cached_share, hit_rate
from .history import unix_time
from .model_health import ModelHealth
from .model_load import model_loads
from .verdict import Finding, describe_outage, is_missed, judge, judge_model, seconds_out

_MOST_BATCHES = 100
_REASONS: dict[str, str] = {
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
    Reason.SPLIT: "was a part of a long list of prompts",
    Reason.STORED_RESPONSE: "needed a response that one engine stores",
    Reason.LEAST_LOADED: "went to the quietest engine",
    Reason.ROUND_ROBIN: "went to the next engine in turn",
}
_REMEDIES = {
    Uncached.URL: (
        "Media sent by URL is encoded anew each time, so that no other client can detect it. "
        "To cache it, send it inline, give its part a uuid, list its folder with --immutable-url, "
        f"or give the client cache_group: {UNSCOPED}."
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
class StatusReporter:
    """Reads each figure from the part of the router that owns it, and keeps none itself."""

    policy: str
    scheduler: Scheduler
    clients: ClientRegistry
    caches: FleetCacheStats
    decisions: SlidingCounter
    names: SlidingCounter
    usage: UsageLedger
    health: ModelHealth
    is_ready: Callable[[], bool]
    is_stopping: Callable[[], bool]
    config_fault: Callable[[], str | None]
    unapplied_edits: Callable[[], list[str]]
    changeover: Changeover
    membership: Membership
    inventory: Inventory
    batches: BatchStore | None
    started: float = field(default_factory=lambda: time.monotonic())

    def report(self, viewer: Viewer) -> schema.RouterStatus:
        """Returns the status now, without the figures of clients that `viewer` may not see."""
        fleet = self.scheduler.fleet
        paused_since = self.scheduler.queue.paused_since
        findings = self.health.findings()
        recent = self.caches.fleet_recent.totals()
        counts = self.health.outcomes.by_engine()
        config_fault = self.config_fault()
        change = self.changeover.progress
        if not viewer.sees_all:  # The cause of a fault in the config may name another client.
            if config_fault:
                config_fault = "the log has the cause"
            if change and change.cause:
                change = replace(change, cause="the log has the cause")
        verdict, causes = judge(
            fleet.engines,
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
        scope = viewer.client.scope if viewer.client else None
        return schema.RouterStatus(
            ready=self.is_ready(),
            verdict=verdict,
            causes=causes,
            policy=self.policy,
            paused=self.scheduler.queue.is_paused,
            paused_since=None if paused_since is None else unix_time(paused_since),
            paused_models=sorted(fleet.paused_models),
            aliases=self.clients.aliases,
            change=schema.RolloutStatus(**asdict(change)) if change else None,
            window_seconds=WINDOW,
            requests=self.health.outcomes.of_fleet(),
            queued_requests=self.scheduler.waiting,
            waiting=self._waiting(viewer),
            conversations=self._conversations(),
            batches=self._batches(viewer),
            history=self.health.history.chart(),
            buffered_bytes=self.scheduler.budget.in_use,
            prompt_tokens=_prompt_tokens(recent),
            caches=self._caches(recent),
            hit_rate=_hit_rates(recent),
            by_name=schema.SentByName(**self.names.totals()),
            decisions=dict(self.decisions.totals().most_common()),
            reasons=_REASONS,
            engines=[self._engine(e, counts[e.name]) for e in (*fleet.engines, *fleet.leaving)],
            models=self._models(findings),
            usage=[
                schema.ClientUsage(client, model, **asdict(totals))
                for (client, model), totals in self.usage.used().items()
                if viewer.sees(client)
            ],
            uncached=[
                schema.UncachedRequests(client, count, cause, _REMEDIES[cause])
                for cause, counter in self.usage.uncached.items()
                for client, count in sorted(counter.totals().items())
                if viewer.sees(client)
            ],
            cache_salt=scope.salt if scope else None,
        )

    def _waiting(self, viewer: Viewer) -> list[schema.WaitingRequests]:
        now = time.monotonic()
        waits: defaultdict[tuple[Priority, str], list[float]] = defaultdict(list)
        for ticket in self.scheduler.tickets:
            waits[ticket.priority, ticket.client].append(now - ticket.issued)
        rows = [
            schema.WaitingRequests(client, priority, len(seconds), round(max(seconds), 1))
            for (priority, client), seconds in waits.items()
            if viewer.sees(client)
        ]
        return sorted(rows, key=lambda row: (RANKS[Priority(row.priority)], row.client))

    def _conversations(self) -> schema.ConversationStatus:
        admission = self.scheduler.admission
        why = admission.explain(
            [engine for engine in self.scheduler.fleet.engines if engine.healthy]
        )
        if self.scheduler.keeps_order:
            why = "None is held, since the router has --in-order, or a policy that ignores caches."
        return schema.ConversationStatus(admission.open, len(list(admission.tickets)), why)

    def _batches(self, viewer: Viewer) -> list[schema.BatchProgress]:
        unfinished = self.batches.unfinished.values() if self.batches else ()
        seen = [batch for batch in unfinished if viewer.sees(batch.client)]
        seen.sort(key=lambda batch: not batch.in_progress_at)
        return [
            schema.BatchProgress(
                id=batch.id,
                client=batch.client,
                status=batch.status,
                total=batch.request_counts.total,
                completed=batch.request_counts.completed,
                failed=batch.request_counts.failed,
                obstacle=batch.obstacle or None,
            )
            for batch in seen[:_MOST_BATCHES]
        ]

    def _models(self, findings: dict[str, list[Finding]]) -> list[schema.ModelStatus]:
        """Has a row for each listed model, and one for all other names if they are in use."""
        engines = {name: pool.listed_by for name, pool in self.scheduler.catalog.listed.items()}
        return [
            schema.ModelStatus(
                name=model,
                verdict=judge_model(engines.get(model, ()), findings[model]),
                causes=[cause for _, cause in findings[model]],
                **asdict(load),
            )
            for model, load in model_loads(self.scheduler, self.caches).items()
            if model != OTHER_MODEL
            or load.engines_up
            or any(load.waiting.values())
            or findings[model]
        ]

    def _caches(self, recent: Counter[str]) -> dict[str, schema.CacheStatus]:
        """Leaves out each kind of cache for which no engine has counters."""
        present = {cache for stats in self.caches.stats.values() for cache in stats.caches}
        return {
            cache: schema.CacheStatus(hit_rate(recent, cache), meaning)
            for cache, meaning in _SAVINGS.items()
            if cache in present
        }

    def _engine(self, engine: Engine, requests: schema.RequestCounts) -> schema.EngineStatus:
        stats = self.caches.stats.get(engine)
        recent = stats.recent.totals() if stats else Counter()
        is_out = engine.state not in (State.UP, State.LEAVING)
        limit = self.scheduler.queue.limit_of(engine)
        return schema.EngineStatus(
            name=engine.name,
            state=engine.state,
            trouble=engine.trouble or None,
            drained=engine.is_withdrawn,
            weight=engine.weight,
            in_flight=engine.in_flight,
            models=list(engine.listing.models) if engine.listing else [],
            missed=is_missed(engine),
            outage=describe_outage(engine) if is_out else None,
            outage_seconds=int(seconds_out(engine)) if is_out else None,
            requests=requests,
            capacity=None if engine.capacity == inf else engine.capacity,
            limit=None if limit == inf else int(limit),
            kind=stats.latest.kind if stats else None,
            prompt_tokens=_prompt_tokens(recent) if stats and stats.counts_tokens else None,
            mm_cache=stats.latest.mm_cache if stats else None,
            hit_rate=_hit_rates(recent),
            by_name=schema.NameStatus(*self.scheduler.sent_files.describe(engine)),
        )


def _prompt_tokens(counts: Counter[str]) -> schema.PromptTokens:
    return schema.PromptTokens(
        counts["prompt_tokens"], counts["cached_tokens"], cached_share(counts)
    )


def _hit_rates(counts: Counter[str]) -> schema.HitRates:
    return schema.HitRates(mm=hit_rate(counts, "mm"), prefix=hit_rate(counts, "prefix"))
