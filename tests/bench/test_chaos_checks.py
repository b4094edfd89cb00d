"""Each check of `limpet bench chaos` fails when it should, and only then."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from limpet.router.http.errors import Refusal
from limpet.tools.bench.chaos import verdicts
from limpet.tools.bench.chaos.answers import (
    CACHE_MISS,
    DISGUISED_MISS,
    Script,
    answer_to,
    error_for,
)
from limpet.tools.bench.chaos.arrivals import Arrivals
from limpet.tools.bench.chaos.client import VIOLATION, Client, Target
from limpet.tools.bench.chaos.mix import Mix
from limpet.tools.bench.chaos.processor_cache import ProcessorCache
from limpet.tools.bench.chaos.questions import Questions
from limpet.tools.bench.chaos.settings import ChaosSettings
from limpet.tools.bench.chaos.tally import Tally

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

QUESTION = Questions(0).scripted(is_streamed=True, tokens=3)
SCRIPT, BODY = QUESTION.script, QUESTION.body
RIGHT = answer_to(SCRIPT, BODY)
ROLE, FIRST, SECOND, THIRD, DONE = re.findall(rb".*?\n\n", RIGHT)
CUT = json.dumps(Refusal(502, "stream_cut", "Cut.").document()).encode()
BUG = json.dumps(Refusal(500, "internal_error", "A bug.").document()).encode()
ERROR = b"event: error\ndata: %b\n\n" % CUT


def whole(body, status=200, header=b""):
    return b"HTTP/1.1 %d \r\n%bContent-Length: %d\r\n\r\n%b" % (status, header, len(body), body)


def cut(body):
    return b"HTTP/1.1 200 \r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(body), body)


@asynccontextmanager
async def client_of(folder, *replies, reaches_engine=False):
    """Its server sends the replies in turn. It closes after the last, or at a None."""
    arrivals, tally, left = Arrivals(folder / "arrivals"), Tally(), list(replies)

    async def serve(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while left:
                await reader.readuntil(b"\r\n\r\n")
                script = Script.of(await reader.readexactly(len(BODY)))
                if reaches_engine:
                    arrivals.add(script.number)
                if (reply := left.pop(0)) is None:
                    return
                writer.write(reply)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        target = Target("wrong", server.sockets[0].getsockname()[1])
        with closing(Client(lambda: target, arrivals, tally)) as client:
            yield client, tally


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (whole(RIGHT), verdicts.ANSWERED),
        (cut(ROLE + FIRST + ERROR), "error event, stream_cut"),
        (whole(CUT, 502), "error 502, stream_cut"),
        (whole(error_for(SCRIPT, 404), 404), "error 404, the engine's own"),
    ],
    ids=range(4),
)
async def test_an_answer_or_a_clear_error_passes(tmp_path, reply, outcome):
    async with client_of(tmp_path, reply) as (client, tally):
        assert await client.ask(QUESTION) == outcome
    assert tally.violations == []


WRONG = {
    "another's answer": (whole(answer_to(SCRIPT._replace(number=7), BODY)), "not its own"),
    "an edited body's answer": (whole(answer_to(SCRIPT, BODY + b" ")), "not its own"),
    "out of order": (whole(ROLE + SECOND + FIRST + THIRD + DONE), "not its own"),
    "a lost token": (whole(ROLE + FIRST + THIRD + DONE), "not its own"),
    "begun again": (whole(ROLE + FIRST + RIGHT), "not its own"),
    "more after the end": (whole(RIGHT + FIRST), "not its own"),
    "short, and framed as whole": (whole(ROLE + FIRST), "with no error"),
    "cut in silence": (cut(ROLE + FIRST), "with no error"),
    "never ended": (cut(RIGHT), "with no error"),
    "half an error event": (cut(ROLE + ERROR[:-5]), "with no error"),
    "an error inside an event": (cut(ROLE + FIRST[:20] + ERROR), "inside another event"),
    "an error in plain text": (whole(b"Bad gateway", 502), "not an error document"),
    "another's error": (whole(error_for(SCRIPT._replace(number=7), 500), 500), "for request 7"),
    "another's id": (whole(CUT, 502, b"X-Request-Id: 7\r\n"), "reply to request"),
    "a miss": (whole(error_for(SCRIPT, 400, CACHE_MISS), 400), "had left out"),
    "a disguised miss": (whole(error_for(SCRIPT, 500, DISGUISED_MISS), 500), "had left out"),
    "a bug": (whole(BUG, 500), "the router failed"),
    "two replies": (whole(RIGHT) * 2, "no request was waiting"),
    "bytes after the reply": (whole(RIGHT) + FIRST, "no request was waiting"),
    "no reply": (None, "closed with no reply"),
    "no HTTP": (RIGHT, "not HTTP"),
}


@pytest.mark.parametrize(("reply", "complaint"), WRONG.values(), ids=WRONG)
async def test_a_wrong_reply_is_a_violation(tmp_path, reply, complaint):
    async with client_of(tmp_path, reply) as (client, tally):
        await client.ask(QUESTION)
    assert complaint in tally.violations[0]


@pytest.mark.parametrize(("timeout", "outcome"), [(0.02, verdicts.GAVE_UP), (0.05, VIOLATION)])
async def test_silence_is_a_violation_once_a_patient_client_has_waited(
    tmp_path, monkeypatch, timeout, outcome
):
    monkeypatch.setattr(verdicts, "PATIENT", 0.05)
    async with client_of(tmp_path, b"", b"") as (client, _):
        assert await client.ask(replace(QUESTION, timeout=timeout)) == outcome


@pytest.mark.parametrize(
    ("was_taken_up", "outcome"), [(False, verdicts.ANSWERED), (True, VIOLATION)]
)
async def test_a_kept_connection_may_close_only_on_a_request_that_no_engine_got(
    tmp_path, was_taken_up, outcome
):
    replies = whole(RIGHT), None, whole(RIGHT)
    async with client_of(tmp_path, *replies, reaches_engine=was_taken_up) as (client, _):
        await client.ask(QUESTION)
        assert await client.ask(QUESTION) == outcome


def test_an_engine_answers_about_the_file_that_first_had_the_name():
    cache = ProcessorCache()
    first = b'"image_url":{"url":"first"}'
    with pytest.raises(KeyError):
        cache.restore(b'"image_url":null,"uuid":"a"')
    for source in (first, b'"image_url":null', b'"image_url":{"url":"second"}'):
        assert cache.restore(source + b',"uuid":"a"') == first


async def test_a_router_that_leaks_and_miscounts_is_found_out():
    route = [sys.executable, str(Path(__file__).with_name("faulty_router.py")), "route"]
    route.append("--send-whole")
    mix = Mix(ChaosSettings(workers=1), route)
    async with mix.cluster as cluster:
        await mix.serve_calmly()
        await mix.probe(router := cluster.routers[0])
        await router.call("POST", "/admin/engines", {"url": cluster.engines[0].url, "name": "left"})
        await mix.come_to_rest(timeout=0)
    found = "\n".join(mix.tally.violations)
    for complaint in (
        "with no fault, request 201 reached engines 0 times",
        "failed its /health",
        "limpet_in_flight_requests is 1",
        "limpet_buffered_bytes is 1",
        r"it counted \d+ requests",
        "its engines are .*left",
        r"it has 1\d\d open files",
        r"it holds \d+ MiB",
        "logged a traceback",
        "no file had gone by its name",
        "no name had missed",
    ):
        assert re.search(complaint, found), found
