"""Sends an engine on trial a copy of a client's request, when the scheduler wants one."""

import asyncio
from dataclasses import replace
from typing import Any

from ..http.headers import REQUEST_ID
from ..messages import Offer, Scheduling
from ..upstream.call import Outgoing
from ..upstream.pool import Pool
from ..upstream.trial import try_out

_MOST_HELD = 32 * 2**20  # bytes of bodies, which are outside the budget; one may always be held


class Copies:
    """Each copy has a task of its own, so that no client waits for it."""

    def __init__(self, scheduler: Scheduling[Any], pool: Pool) -> None:
        self._scheduler, self._pool = scheduler, pool
        self._sizes: dict[asyncio.Task[None], int] = {}

    async def aclose(self) -> None:
        for task in self._sizes:
            task.cancel()
        await asyncio.gather(*self._sizes, return_exceptions=True)

    def offer(self, offer: Offer, outgoing: Outgoing) -> None:
        if self._sizes and sum(self._sizes.values()) + outgoing.size > _MOST_HELD:
            return
        copy = replace(outgoing, headers=outgoing.headers.copy())
        if REQUEST_ID in copy.headers:  # the ranks of one server may not share an id
            copy.headers[REQUEST_ID] += "-trial"
        self._sizes[task := asyncio.create_task(self._send(offer, copy))] = copy.size
        task.add_done_callback(self._sizes.pop)

    async def _send(self, offer: Offer, copy: Outgoing) -> None:
        if trial := await self._scheduler.begin_trial(offer):
            copy.opening, status, symptom = trial.order.opening, None, None
            try:
                status, symptom = await try_out(self._pool, trial.order, copy, trial.patience)
            finally:
                self._scheduler.end_trial(trial.order.engine, status, symptom)
