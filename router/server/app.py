"""Puts the router together."""

import asyncio
import time
from contextlib import AsyncExitStack, aclosing, closing
from functools import partial
from typing import Self

from ..clients.body_reader import BodyReader
from ..clients.budget import Budget
from ..clients.inspection import Inspector
from ..clients.listener import Listener
from ..clients.registry import ClientRegistry
from ..clients.spool import Spool
from ..config.client_keys import NamedKeys
from ..config.settings import MIB, RouterSettings
from ..config.tls import towards_engines
from ..fleet.catalog import Catalog
from ..fleet.fleet import Fleet
from ..fleet.membership import Membership
from ..fleet.policy_feed import PolicyFeed
from ..fleet.prober import Prober
from ..fleet.reloading import Reloader
from ..fleet.scraper import Scraper
from ..fleet.supervisor import supervise
from ..forwarding.background import BackgroundResponses
from ..forwarding.observer import Observer, Observers
from ..forwarding.proxy import Proxy
from ..forwarding.quotas import Quotas
from ..forwarding.response_owners import ResponseOwners
from ..forwarding.trials import Trials
from ..forwarding.uuid_owners import UuidOwners
from ..health.judge import Judge
from ..operations.access_log import AccessLog
from ..operations.admin import Admin
from ..operations.cache_stats import FleetCacheStats
from ..operations.history import History
from ..operations.metrics import Metrics
from ..operations.services import LOOK_EVERY, Services
from ..operations.status import Status
from ..operations.tracing_setup import tracing_from_environment
from ..placement.policies import make_policy
from ..queue.dispatcher import Dispatcher
from ..upstream.pool import Pool
from .handler import RequestHandler


class Router:
    """Serves for as long as its `async with` block lasts. Entering may raise SettingsError.

    With `await_all`, it is not ready until every engine has been up once.
    """

    _listener: Listener

    def __init__(self, settings: RouterSettings, *, await_all: bool = False) -> None:
        self.fleet = Fleet(settings.max_in_flight, time_unit=min(1, settings.health_interval / 2))
        self._settings = settings
        self._clients = ClientRegistry(settings)
        self._is_awaiting_all = await_all

    @property
    def url(self) -> str:
        return self._listener.url

    @property
    def ready(self) -> bool:
        if self._is_awaiting_all and not all(engine.has_started for engine in self.fleet.engines):
            return False
        self._is_awaiting_all = False  # an engine that joins later must not make it unready
        # A trainer's engines all sleep between its steps, and it needs the router again at once.
        is_reachable = any(engine.is_reachable for engine in self.fleet.engines)
        return is_reachable and not self._listener.is_draining

    async def drain(self) -> None:
        """Fails `/ready`, and returns when the work in hand is done or the grace period is over."""
        await self._listener.drain()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            handler = await self._assemble(stack)
            self._listener = Listener(
                handler.handle,
                self._settings,
                requires_key=self._clients.requires_key,
                count_engines=lambda: len(self.fleet.engines),
            )
            await stack.enter_async_context(self._listener)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _assemble(self, stack: AsyncExitStack) -> RequestHandler:
        settings, fleet, clients = self._settings, self.fleet, self._clients
        pool = stack.enter_context(closing(Pool(towards_engines(settings))))
        scraper = stack.enter_context(closing(Scraper(fleet, pool, settings.health_interval)))
        judge = Judge(fleet, scraper.ask_for_reading)
        prober = Prober(
            fleet,
            pool,
            settings,
            keeps_clients_keys=lambda: clients.requires_key,
            last_work=lambda engine: judge.records[engine].worked,
        )
        stack.callback(prober.close)
        caches = FleetCacheStats(fleet)
        scraper.listeners.append(caches.record)
        PolicyFeed(policy := make_policy(settings.policy), fleet, scraper)
        budget, catalog = Budget(int(settings.max_buffered_mb * MIB)), Catalog(fleet)
        dispatcher = Dispatcher(
            fleet, catalog, settings.queue_timeout, budget.limit, scraper.ask_for_reading
        )
        scraper.on_fresh_reading = lambda engine, new: dispatcher.read_gauges(engine, new.gauges)
        scraper.listeners.append(lambda e, new: judge.on_gauges(e, new.gauges, time.monotonic()))
        stack.callback(supervise("health sweeps", partial(_sweep, judge, pool)).cancel)
        reloader = None

        def config_fault() -> str | None:
            return reloader.fault if reloader else None

        services = Services(fleet, catalog, dispatcher, judge, History(caches.fleet_total))
        scraper.listeners.append(services.on_reading)
        stack.callback(supervise("status", partial(_look, services, judge.unit)).cancel)
        metrics = Metrics(fleet, dispatcher, budget, caches, services, config_fault)

        def on_clients(named: NamedKeys | None) -> None:
            clients.configure(named)
            metrics.usage.set_clients(entry.name for entry in (named or {}).values())

        # Engines join only now, when all that observes the fleet is in place.
        membership = stack.enter_context(closing(Membership(fleet, settings)))
        if settings.config or settings.clients:
            reloader = Reloader(membership, settings, on_clients)
            watch = partial(reloader.watch, settings.health_interval)
            stack.callback(supervise("config reload", watch).cancel)

        quotas = Quotas()
        observers: list[Observer] = [quotas, metrics, services]
        if settings.access_log:
            observers.append(await stack.enter_async_context(AccessLog(settings.access_log)))
        if tracing := await stack.enter_async_context(tracing_from_environment()):
            observers.append(tracing)
        interval = settings.health_interval / 2
        background = BackgroundResponses(pool, interval, settings.request_timeout)
        proxy = Proxy(
            budget=budget,
            body_reader=BodyReader(settings),
            inspector=Inspector(settings),
            quotas=quotas,
            policy=policy,
            owners=ResponseOwners(pool),
            fleet=fleet,
            catalog=catalog,
            prober=prober,
            dispatcher=dispatcher,
            judge=judge,
            pool=pool,
            request_timeout=settings.request_timeout,
            observer=Observers(*observers),
            uuids=UuidOwners(),
            spool=Spool(budget),
            background=await stack.enter_async_context(aclosing(background)),
            trials=stack.enter_context(closing(Trials(fleet, catalog, dispatcher, judge, pool))),
        )
        status = Status(
            settings.policy,
            fleet,
            dispatcher,
            budget,
            caches,
            metrics.recent_decisions,
            metrics.usage,
            services,
            is_ready=lambda: self.ready,
            is_stopping=lambda: self._listener.is_draining,
            config_fault=config_fault,
        )
        admin = Admin(fleet, membership, pool, dispatcher, policy)
        return RequestHandler(
            settings,
            proxy,
            admin,
            status,
            metrics,
            lambda: self.ready,
            clients=clients,
            quotas=quotas,
            is_nearly_full=lambda: self._listener.is_nearly_full,
            is_out_of_grace=lambda: self._listener.is_out_of_grace,
        )


async def _look(services: Services, unit: float) -> None:
    while True:
        await asyncio.sleep(LOOK_EVERY * unit)
        services.look()


async def _sweep(judge: Judge, pool: Pool) -> None:
    while True:
        before = time.monotonic()
        await asyncio.sleep(judge.unit / 2)
        # A request that waits here for a socket, or a reply that waits for a router that was
        # itself stalled, looks just like one that an engine ignores.
        now = time.monotonic()
        judge.sweep(now, is_held_up=now - pool.last_shortage < 1 or now - before > 2 * judge.unit)
