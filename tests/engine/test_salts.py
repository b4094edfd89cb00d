"""What a router adds for a named client is accepted, and no work crosses between two salts."""

import asyncio

import pytest
from aiohttp import web

from limpet.engine.media import sessions
from tests.waiting import until

from .pictures import file_of, noise, user

ALICE, BOB = "a" * 64, "b" * 64
PAGE = noise(1)
STORY = "Once upon a time there was a limpet. " * 5


def ask(engine, salt, *parts):
    return engine.chat(user(*parts), max_tokens=2, extra_body={"cache_salt": salt})


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


async def test_a_routers_fields_do_not_change_the_answer(engine):
    named = user(PAGE)["content"][0] | {"uuid": "f" * 64}
    added = {
        "extra_body": {"cache_salt": ALICE, "priority": 2},
        "extra_headers": {"X-Vllm-Priority": "2"},
    }
    assert await engine.say(user(named), **added) == await engine.say(user(PAGE))


async def test_an_outline_serves_only_its_own_salt(start):
    engine = await start(mm_cache_gb=0)
    await ask(engine, ALICE, PAGE, "What?")
    with engine.encoder() as encoder:
        assert cached(await ask(engine, ALICE, PAGE, "What?"))
        assert encoder.calls == 0
        assert not cached(await ask(engine, BOB, PAGE, "What?"))
        assert encoder.calls == 1


async def test_an_encoding_in_progress_serves_only_its_own_salt(engine):
    with engine.encoder() as encoder:
        encoder.gate.clear()
        replies = asyncio.gather(*(ask(engine, salt, PAGE) for salt in (ALICE, BOB, ALICE)))
        await engine.until("mm_cache_queries_total", 3)
        encoder.gate.set()
        await replies
    assert encoder.calls == 2


async def test_a_prefill_in_progress_serves_only_its_own_salt(engine):
    replies = await engine.together(*(ask(engine, salt, STORY) for salt in (ALICE, BOB, ALICE)))
    assert [bool(cached(reply)) for reply in replies] == [False, False, True]


@pytest.fixture
async def download(start):
    """Has an engine fetch one URL under a salt, and gives the connection that it came on."""
    engine, connections = await start(allow_media_host=["127.0.0.1"]), []

    async def serve(request):
        connections.append(request.transport)
        return web.Response(body=file_of(PAGE))

    runner = web.ServerRunner(web.Server(serve))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()

    async def download(salt):
        await ask(engine, salt, {"image_url": f"http://127.0.0.1:{runner.addresses[0][1]}/"})
        return connections.pop()

    yield download
    await runner.cleanup()


async def test_a_connection_serves_only_its_own_salt(download):
    first, other, again = [await download(salt) for salt in (ALICE, BOB, ALICE)]
    assert first is again is not other


async def test_the_connections_of_old_salts_are_closed(download, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_IDLE", 1)
    first, other = await download(ALICE), await download(BOB)
    await until(first.is_closing)
    assert not other.is_closing()
