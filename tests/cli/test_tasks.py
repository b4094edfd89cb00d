"""A failure to listen, to drain or to run an engine is always seen."""

import asyncio
import io
import sys

import pytest

from limpet.router.config.settings import RouterSettings
from limpet.tools.errors import CommandError
from limpet.tools.serving import running_router
from limpet.tools.up.child import Child
from limpet.tools.up.devices import Share
from tests.waiting import until


def child(*command):
    return Child("engine-0", 0, command, {}, Share())


async def test_a_command_that_cannot_run_ends_a_start_but_not_a_restart(tmp_path, caplog):
    absent = child(str(tmp_path / "absent"))
    with pytest.raises(CommandError, match=r"No such file.*cannot run"):
        await absent.keep_running(has_started=lambda: False)
    keeper = asyncio.create_task(absent.keep_running(has_started=lambda: True))
    await until(lambda: "restarting it" in caplog.text)
    assert keeper.cancel()


@pytest.mark.parametrize("error", [BrokenPipeError, RuntimeError])
async def test_output_is_still_read_after_a_line_could_not_be_shown(monkeypatch, caplog, error):
    class Stderr(io.StringIO):
        def write(self, text):
            if "first" in text:
                raise error

    monkeypatch.setattr("sys.stderr", Stderr())
    with pytest.raises(CommandError, match="while starting: last"):
        await child(sys.executable, "-c", "print('first\\nlast')").keep_running(lambda: False)
    assert ("output of engine-0 failed" in caplog.text) == (error is RuntimeError)


async def test_a_malformed_host_gets_one_line(monkeypatch):
    monkeypatch.setattr("limpet.tools.serving.tune_process", lambda: None)
    with pytest.raises(CommandError, match=r"cannot listen on a\.\.b:0: it is not"):
        await running_router(RouterSettings(host="a..b", port=0)).__aenter__()


async def test_a_drain_that_fails_is_not_taken_for_a_clean_stop(monkeypatch):
    async def drain():
        raise RuntimeError("no drain")

    monkeypatch.setattr("limpet.tools.serving.tune_process", lambda: None)
    monkeypatch.setattr("limpet.tools.serving.stop_signal", asyncio.Event)
    with pytest.raises(RuntimeError, match="no drain"):
        async with running_router(RouterSettings(port=0)) as router:
            router.drain = drain
