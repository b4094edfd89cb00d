import os
from types import SimpleNamespace

import pytest

from limpet.router.upstream import connection
from tests.router.clocks import HeldClock
from tests.router.rig import Rig


@pytest.fixture
async def rig(request):
    async with Rig() as rig:
        rig.workers = getattr(request, "param", int(os.environ.get("TEST_WORKERS", 1)))
        yield rig


@pytest.fixture
def silence_clock(monkeypatch):
    """Holds the clock by which the router times an engine's silence, or an idle connection."""
    clock = HeldClock()
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock
