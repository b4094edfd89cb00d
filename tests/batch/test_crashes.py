"""Lines that crash their engines, through a router with default settings, on a virtual clock."""

import asyncio

import pytest
from aiohttp import web

from limpet.tools.batch.errors import BatchError
from tests.batch.jobs import Folder, line
from tests.batch.replies import ChatEngine, names_sent
from tests.bodies import chat
from tests.router.timed import on_virtual_clock


class FragileEngine(ChatEngine):
    """A line named `poison` ends all of its requests, and it is back after a while.

    With `says_why` it dies as vLLM's core does: the server gives 500s, and exits a moment later.
    """

    def __init__(self, name, says_why):
        super().__init__(name)
        self.work = self._work
        self.crashes = 0
        self._says_why = says_why
        self._died = asyncio.Event()
        self._crash = None

    async def _work(self, request, fields):
        is_poison = fields.get("name", "").startswith("poison")
        try:
            async with asyncio.timeout(0.5 if is_poison else 2):
                await self._died.wait()
        except TimeoutError:
            if not is_poison:
                return await self.ok(request)
            if not self._crash or self._crash.done():
                self.crashes += 1
                self._crash = asyncio.create_task(self._restart())
            await self._died.wait()
        return web.json_response({"error": {"message": "The server had an error"}}, status=500)

    async def _restart(self):
        if self._says_why:
            self._died.set()
            await asyncio.sleep(0.1)
        self.kill()
        await asyncio.sleep(5)
        self._died.clear()
        await self.start()


def lines(names, **fields):
    return [line(name, chat(text=name, name=name, **fields)) for name in names]


@pytest.mark.parametrize(
    ("engines", "says_why", "size", "places"),
    [(1, False, 21, [0]), (1, True, 60, [2, 3, 40]), (2, False, 90, [5, 9]), (2, True, 21, [7])],
)
@on_virtual_clock
async def test_only_the_lines_that_crash_engines_fail(
    rig, tmp_path, engines, says_why, size, places
):
    await rig.start([FragileEngine(f"e{number}", says_why) for number in range(engines)])
    names = [f"poison {n}" if n in places else f"n{n}" for n in range(size)]
    (folder := Folder(tmp_path, rig)).write(lines(names))
    await folder.run_in_process()
    failed = {name for name, result in folder.results.items() if result["error"]}
    assert (failed, len(folder.results)) == ({names[n] for n in places}, size)
    most_tries = 3 if says_why else 2
    assert sum(each.crashes for each in rig.engines) <= 2 * most_tries * len(places)


@on_virtual_clock
async def test_a_background_line_is_never_sent_twice(rig, tmp_path):
    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    await rig.start([engine := ChatEngine("e0")])
    engine.answer, engine.answer_probe = hang_up, engine.ok
    body = {"model": "m", "input": "Hi", "background": True, "name": "a"}
    (folder := Folder(tmp_path, rig)).write([line("a", body, "/v1/responses")])
    assert (await folder.run_in_process()).errors == {"engine_died": 1}
    assert names_sent(engine) == ["a"]


@on_virtual_clock
async def test_a_job_that_gets_only_500s_stops_early(rig, tmp_path):
    await rig.start([engine := ChatEngine("e0")])
    engine.fail_with(500)
    engine.answer_probe = engine.ok
    (folder := Folder(tmp_path, rig)).write(lines(f"n{n}" for n in range(500)))
    with pytest.raises(BatchError, match="all failed"):
        await folder.run_in_process()
    assert (folder.results, len(engine.received) < 100) == ({}, True)
