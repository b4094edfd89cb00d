"""How well a job uses a fleet, through a router with default settings, on a virtual clock."""

import asyncio
from random import Random

import pytest

from limpet.tools.simulator.image_engine import ImageCache
from tests.batch.jobs import Folder
from tests.batch.replies import ChatEngine
from tests.bodies import chat, png
from tests.router.timed import on_virtual_clock


class EncodingEngine(ChatEngine):
    """Holds 12 images, and encodes one at a time."""

    def __init__(self, name, seats):
        super().__init__(name, seats)
        self.cache, self._encoder, self.work = ImageCache(12), asyncio.Lock(), self._encode
        self.ended = 0

    async def _encode(self, request, fields):
        async with self._encoder:
            await asyncio.sleep(0.3 * self.cache.count_misses([fields.get("page")]))
        return await self.generate(request, fields)


async def run(rig, path, bodies):
    (folder := Folder(path, rig)).write(bodies)
    began = rig.now
    assert (await folder.run_in_process()).succeeded == len(bodies)
    return rig.now - began


PAGES = {
    "even": [*range(100)] * 4,
    "skewed": [page for page in range(100) for _ in range(max(1, 40 // (page + 1)))]
    + [*range(100)],
}


@pytest.mark.parametrize("has_gauges", [True, False])
@pytest.mark.parametrize("groups", PAGES)
@on_virtual_clock
async def test_each_image_is_encoded_about_once_on_evenly_busy_engines(
    rig, tmp_path, groups, has_gauges
):
    engines = [EncodingEngine(f"e{number}", seats=8) for number in range(4)]
    for engine in () if has_gauges else engines:
        engine.report = lambda: ""
    await rig.start(engines)
    pages = Random(0).sample(PAGES[groups], len(PAGES[groups]))
    bodies = [
        chat(png(1000, str(p)), text=f"Question {n}", page=p, seconds=1)
        for n, p in enumerate(pages)
    ]
    await run(rig, tmp_path, bodies)
    assert sum(each.cache.queries - each.cache.hits for each in engines) <= 1.05 * 100
    assert max(each.cache.queries for each in engines) < 1.1 * len(pages) / 4


@pytest.mark.parametrize(("seats", "requests"), [(4, 200), (128, 1280)])
@on_virtual_clock
async def test_a_job_with_no_repeats_fills_a_fleet_of_any_size(rig, tmp_path, seats, requests):
    await rig.start([ChatEngine("e0", seats)])
    bodies = [chat(png(100, str(number)), seconds=10) for number in range(requests)]
    assert 10 * requests / seats / await run(rig, tmp_path, bodies) > 0.97
