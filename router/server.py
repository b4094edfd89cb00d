"""Puts the router together."""

import asyncio
from contextlib import AsyncExitStack, closing
from typing import Self

from .clients.budget import Budget
from .clients.intake import Intake
from .clients.listener import Listener
from .fleet.catalog import Catalog
from .fleet.membership import Membership
from .fleet.prober import Prober
from .fleet.reloading import Reloader
from .fleet.roster import Fleet
from .forwarding.dispatcher import Dispatcher
from .forwarding.pool import Pool
from .forwarding.proxy import Proxy
from .forwarding.response_owners import ResponseOwners
from .front_desk import FrontDesk
from .operations.admin import Admin
from .operations.metrics import Metrics
from .placement.policies import make_policy
from .settings import MIB, RouterSettings
from .tls import towards_engines


class Router:
    """Serves for as long as its `async with` block lasts. Entering may raise SettingsError.

    With `await_all`, it is not ready until every engine has been up once.
    """

    def __init__(self, settings: RouterSettings, *, await_all: bool = False) -> None:
        self.fleet = Fleet(settings.max_in_flight)
        self._settings = settings
        self._is_awaiting_all = await_all

    @property
    def url(self) -> str:
        return self._listener.url

    @property
    def ready(self) -> bool:
        if self._is_awaiting_all and not all(engine.has_started for engine in self.fleet.engines):
            return False
        self._is_awaiting_all = False  # one that is added later must not hold up the rest
        return self.fleet.can_serve and not self._listener.is_draining

    async def drain(self) -> None:
        """Fails `/ready`, and returns when the work in hand is done or the grace period is over."""
        await self._listener.drain()

    async def __aenter__(self) -> Self:
        settings, fleet = self._settings, self.fleet
        async with AsyncExitStack() as stack:
            pool = stack.enter_context(closing(Pool(towards_engines(settings))))
            prober = stack.enter_context(closing(Prober(fleet, pool, settings)))
            proxy = self._make_proxy(pool, prober)
            membership = stack.enter_context(closing(Membership(fleet, settings)))
            if settings.config:
                reloading = Reloader(settings.config, membership).watch(settings.health_interval)
                stack.callback(asyncio.create_task(reloading).cancel)
            desk = FrontDesk(settings, proxy, Admin(fleet, membership, pool), lambda: self.ready)
            self._listener: Listener = await stack.enter_async_context(
                Listener(desk.handle, settings)
            )
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def _make_proxy(self, pool: Pool, prober: Prober) -> Proxy:
        settings, fleet = self._settings, self.fleet
        budget, catalog = Budget(int(settings.max_buffered_mb * MIB)), Catalog(fleet)
        dispatcher = Dispatcher(fleet, catalog, settings.queue_timeout, budget.limit)
        return Proxy(
            budget=budget,
            intake=Intake(settings),
            policy=make_policy(settings.policy),
            owners=ResponseOwners(pool),
            fleet=fleet,
            catalog=catalog,
            prober=prober,
            dispatcher=dispatcher,
            pool=pool,
            request_timeout=settings.request_timeout,
            metrics=Metrics(fleet, dispatcher, budget),
        )
