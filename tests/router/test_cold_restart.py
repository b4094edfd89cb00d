"""The router must never depend on what it believes an engine has cached."""

import asyncio
import random

from limpet.tools.bench.stand_in import StandIn, fingerprint
from limpet.tools.simulator.image_engine import Costs
from tests.bodies import b64, chat, image
from tests.ports import free_port
from tests.waiting import until


async def test_an_engine_restarts_cold_under_repeated_images(rig):
    costs = Costs(prefill=0, per_miss=0.001)
    engines = [await StandIn(2, costs, free_port()).__aenter__() for _ in range(8)]
    addresses = [f"{engine.url},name=e{number}" for number, engine in enumerate(engines)]
    rig.engines = []
    await rig.new_router(engine=addresses)
    images = [image(seed) for seed in range(60)]

    async def ask(seed):
        for content in random.Random(seed).choices(images, k=30):
            reply = await rig.post(chat(content))
            assert reply.status == 200
            [choice] = (await reply.json())["choices"]
            assert choice["message"]["content"] == fingerprint(b64(content).encode())

    async def restart():
        await until(lambda: engines[0].cache.queries)
        await engines[0].__aexit__()
        engines[0] = await StandIn(2, costs, engines[0].port).__aenter__()
        await rig.until_healthy(8)

    try:
        await asyncio.gather(restart(), *map(ask, range(16)))
        await asyncio.gather(*map(ask, range(16, 32)))
    finally:
        await asyncio.gather(*(engine.__aexit__() for engine in engines))
    assert all(0 < engine.cache.hits < engine.cache.queries for engine in engines)
