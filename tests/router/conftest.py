import os
import subprocess
from types import SimpleNamespace

import pytest

from limpet.router.upstream import connection
from tests.router import forked_workers
from tests.router.clocks import HeldClock
from tests.router.rig import Rig


@pytest.fixture
async def rig(request, monkeypatch):
    """The number of workers is the test's own, or else `TEST_WORKERS`, or else its file's."""
    workers = int(os.environ.get("TEST_WORKERS", getattr(request.module, "WORKERS", 1)))
    workers = getattr(request, "param", workers)
    if workers > 1 and request.path.name != "test_workers.py":  # which tests the real start
        monkeypatch.setattr(subprocess, "Popen", forked_workers.popen)
    async with Rig() as rig:
        rig.workers = workers
        yield rig


@pytest.fixture
def silence_clock(monkeypatch):
    """Holds the clock by which the router times an engine's silence, or an idle connection."""
    clock = HeldClock()
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock
