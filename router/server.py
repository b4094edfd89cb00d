"""Builds the scheduler and all that watches it, and puts a data path in front."""

import asyncio
import logging
import socket
import time
from contextlib import AsyncExitStack, aclosing, closing
from functools import partial
from ipaddress import ip_address
from typing import Self

from yarl import URL

from .admin.api import Admin
from .admin.broadcast import Caller
from .admin.calls import ModelCalls
from .admin.changeover import Changeover
from .admin.inventory import Inventory
from .admin.reloading import Follower, Reloader
from .batches.runner import Runner
from .batches.service import serving_batches
from .batches.store import BatchStore
from .clients.registry import ClientRegistry, Keyring
from .clients.usage import UsageLedger
from .clock import Clock
from .config.address import from_this_machine
from .config.settings import RouterSettings, engine_tls_context, listener_tls_context
from .datapath.acceptor import listen
from .datapath.handler import DataPath
from .fleet.fleet import Fleet
from .fleet.health_checks import HealthChecker, ModelLister
from .fleet.membership import Membership
from .fleet.pool import OTHER_MODEL
from .fleet.scraper import Scraper, ScrapeSchedule
from .fleet.supervisor import supervise
from .own_routes import OwnRoutes
from .scheduler.request import LocalScheduling
from .scheduler.scheduler import Scheduler
from .telemetry.access_log import AccessLog
from .telemetry.cache_stats import FleetCacheStats
from .telemetry.history import History
from .telemetry.metrics import Metrics
from .telemetry.model_health import LOOK_EVERY, ModelHealth
from .telemetry.status import StatusReporter
from .telemetry.tracing_setup import tracing_from_environment
from .upstream.pool import ConnectionPool
from .workers.pool import Workers

log = logging.getLogger(__name__)


class Router:
    """Serves for as long as its `async with` block lasts. Entering may raise SettingsError.

    With `await_all`, it is not ready until every engine has been up once. `follower` hears of each
    edit of the config file, and may act on it through `changeover`.
    """

    url: str
    changeover: Changeover

    def __init__(
        self, settings: RouterSettings, *, await_all: bool = False, follower: Follower | None = None
    ) -> None:
        self._follower = follower
        self.fleet = Fleet(settings.max_in_flight, time_unit=1 / settings.timer_speed)
        self._settings = settings
        self._clients = ClientRegistry(settings)
        self._is_awaiting_all = await_all
        self._is_draining = False
        self._reloader: Reloader | None = None
        self._front: DataPath | Workers | None = None
        folder = settings.batch_dir
        self._batches = BatchStore(folder, settings.batch_quota_mb) if folder else None
        self._jobs: Runner | None = None

    @property
    def ready(self) -> bool:
        if self._is_awaiting_all and not all(engine.has_started for engine in self.fleet.engines):
            return False
        self._is_awaiting_all = False  # an engine that joins later must not make it unready
        # A trainer's engines all sleep between its steps, and it needs the router again at once.
        is_reachable = any(engine.is_reachable or engine.holds for engine in self.fleet.engines)
        return is_reachable and not self._is_draining

    async def drain(self) -> None:
        """Fails `/ready`, and returns when the work in hand is done or the grace period is over.

        It goes on serving while that work lasts, since a load balancer takes time to notice.
        """
        assert self._front, "it has not started"
        self._is_draining = True
        if self._jobs:  # They resume later, and would keep the router busy until they were done.
            self._jobs.stop()
        try:
            async with asyncio.timeout(self._settings.shutdown_grace):
                await self._front.finish_requests()
                await self._front.wind_down()
        except TimeoutError:
            log.warning("The grace period ended with %d requests open", await self._front.give_up())

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            pool = stack.enter_context(closing(ConnectionPool(engine_tls_context(self._settings))))
            routes = await self._assemble(stack, pool)
            sockets = [stack.enter_context(each) for each in await self._listen()]
            settings = await self._serve_batches(stack, sockets[0])
            self._front = self._make_front(settings, sockets, routes, pool)
            await stack.enter_async_context(self._front)
            sweep = partial(_sweep, routes.scheduler, self._front, pool)
            stack.callback(supervise("health sweeps", sweep).cancel)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _assemble(self, stack: AsyncExitStack, pool: ConnectionPool) -> OwnRoutes:
        settings = self._settings
        fleet = self.fleet
        clients = self._clients
        caller = Caller(pool, settings.request_timeout)
        # An operator who has set no admin key does not expect a router to change engines.
        inventory = Inventory(fleet, caller, may_change_engines=lambda: clients.has_admin_key)
        stack.callback(inventory.close)
        lister = ModelLister(fleet, pool, lambda: clients.requires_key, inventory.prepare)
        stack.callback(lister.close)
        scrapes = ScrapeSchedule()
        scheduler = Scheduler(
            settings, fleet, Clock(), pool, scrapes.ask_for_reading, lister.relist
        )
        records = scheduler.outliers.records
        checker = HealthChecker(
            fleet, pool, settings, lister, lambda engine: records[engine].last_sign_of_life
        )
        stack.callback(checker.close)
        queue = scheduler.queue
        caches = FleetCacheStats(fleet)
        health = ModelHealth(scheduler, History(caches.fleet_total))
        stack.callback(supervise("status", partial(_look, health, scheduler.outliers.unit)).cancel)
        scraper = Scraper(
            fleet,
            pool,
            scrapes,
            listeners=[
                caches.record,
                scheduler.sent_files.on_scrape,
                inventory.on_reading,
                lambda engine, new: scheduler.on_gauges(engine, new.gauges),
            ],
            on_fresh_reading=lambda engine, new: queue.read_gauges(engine, new.gauges),
        )
        stack.callback(scraper.close)
        usage = UsageLedger(OTHER_MODEL)
        metrics = Metrics(scheduler, caches, health, usage, self._config_fault, self._worker_pids)

        calls = ModelCalls(caller, inventory, scheduler.policy, scheduler.sent_files, lister.relist)
        stack.callback(calls.close)

        def publish() -> None:
            if self._front:
                self._front.set_clients(clients)

        def on_clients(keyring: Keyring, aliases: dict[str, str]) -> None:
            usage.set_clients(keyring.names)
            clients.set_keys(keyring)
            if self._jobs:  # which stops the batches of a client that was removed
                self._jobs.wake()
            self.changeover.configure(aliases)  # which also tells the data path of the keys

        # Engines join only now, when all that observes the fleet is in place.
        membership = stack.enter_context(closing(Membership(fleet, settings)))
        self.changeover = Changeover(
            scheduler, membership, clients, inventory, publish, settings.client_timeout
        )
        if settings.config or settings.clients:
            self._reloader = Reloader(membership, settings, on_clients, self._follower)
            watch = partial(self._reloader.watch, 2 * fleet.time_unit)
            stack.callback(supervise("config reload", watch).cancel)

        scheduler.observers += [metrics, health]
        if settings.access_log:
            access_log = await stack.enter_async_context(AccessLog(settings.access_log))
            scheduler.observers.append(access_log)
        if tracing := await stack.enter_async_context(tracing_from_environment()):
            scheduler.observers.append(tracing)
        await stack.enter_async_context(aclosing(scheduler))  # which may end a last request
        status = StatusReporter(
            settings.policy,
            scheduler,
            clients,
            caches,
            metrics.recent_decisions,
            metrics.recent_names,
            usage,
            health,
            is_ready=lambda: self.ready,
            is_stopping=lambda: self._is_draining,
            config_fault=self._config_fault,
            unapplied_edits=lambda: self._reloader.unapplied if self._reloader else [],
            changeover=self.changeover,
            membership=membership,
            inventory=inventory,
            batches=self._batches,
        )
        admin = Admin(scheduler, membership, pool, clients, calls, self.changeover)
        return OwnRoutes(scheduler, clients, pool, admin, status, metrics, lambda: self.ready)

    async def _listen(self) -> list[socket.socket]:
        settings = self._settings
        scheme = "https" if listener_tls_context(settings) else "http"
        sockets = await listen(settings.host, settings.port)
        bound = [each.getsockname()[:2] for each in sockets]
        self.url = str(URL.build(scheme=scheme, host=settings.host, port=bound[0][1]))
        if not (self._clients.requires_key or all(ip_address(ip).is_loopback for ip, _ in bound)):
            log.warning("%s has no --api-key, so anyone who can reach it can use it", self.url)
        return sockets

    async def _serve_batches(self, stack: AsyncExitStack, bound: socket.socket) -> RouterSettings:
        """Returns the settings for the data path, which then passes these routes on to here."""
        if not self._batches:
            return self._settings
        url = from_this_machine(URL(self.url).with_host(bound.getsockname()[0]))
        service = await stack.enter_async_context(
            serving_batches(self._batches, self._clients, self.fleet, str(url), lambda: self.ready)
        )
        self._jobs = service.runner
        return self._settings.model_copy(update={"batch_router": service.url})

    def _make_front(
        self,
        settings: RouterSettings,
        sockets: list[socket.socket],
        routes: OwnRoutes,
        pool: ConnectionPool,
    ) -> DataPath | Workers:
        scheduler = routes.scheduler
        clients = self._clients
        listening = settings, sockets, lambda: len(self.fleet.engines)
        if (settings.workers or 1) == 1:
            return DataPath(
                *listening,
                scheduler=LocalScheduling(scheduler),
                answer_own=routes.answer,
                clients=clients,
                connections=pool,
            )
        return Workers(*listening, scheduler=scheduler, answer_own=routes.answer, clients=clients)

    def _worker_pids(self) -> dict[str, int] | None:
        return self._front.processes() if isinstance(self._front, Workers) else None

    def _config_fault(self) -> str | None:
        return self._reloader.fault if self._reloader else None


async def _look(health: ModelHealth, unit: float) -> None:
    while True:
        await asyncio.sleep(LOOK_EVERY * unit)
        health.look()


async def _sweep(scheduler: Scheduler, front: DataPath | Workers, pool: ConnectionPool) -> None:
    while True:
        before = time.monotonic()
        await asyncio.sleep(scheduler.outliers.unit / 2)
        # A request that waits here for a socket, or a reply that waits for a router that was
        # itself stalled, looks just like one that an engine ignores.
        now = time.monotonic()
        was_stalled = now - before > 2 * scheduler.outliers.unit
        scheduler.sweep(is_held_up=was_stalled or pool.is_short or front.is_held_up)
