"""Clients that are unusual, slow or hostile."""

import asyncio
import gzip
import socket
import zlib

import brotli
import pytest
from aiohttp import web

from limpet.router.http.codings import zstd
from tests.bodies import chat, encode, image, image_part, user
from tests.router.faults import EVENTS, head, until_nothing_is_held
from tests.waiting import until

FILE = image(1, 600_000)
BODY = encode(chat(FILE))
CODINGS = ("gzip", "deflate", "br", "zstd", "unknown")


def chunked(body, size=50_000):
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])


@pytest.mark.parametrize(
    ("body", "lines", "version"),
    [
        (BODY, ["Transfer-Encoding: chunked"], "1.1"),
        (gzip.compress(BODY), ["Content-Encoding: gzip"], "1.1"),
        (gzip.compress(BODY), ["Content-Encoding: gzip", "Transfer-Encoding: chunked"], "1.1"),
        (zlib.compress(BODY), ["Content-Encoding: deflate"], "1.1"),
        (zlib.compress(BODY, wbits=-15), ["Content-Encoding: deflate"], "1.1"),
        (gzip.compress(BODY[:99]) + gzip.compress(BODY[99:]), ["Content-Encoding: GZIP"], "1.1"),
        (brotli.compress(BODY, quality=1), ["Content-Encoding: br"], "1.1"),
        (zstd.compress(BODY), ["Content-Encoding: zstd"], "1.1"),
        (zstd.compress(gzip.compress(BODY)), ["Content-Encoding: gzip, zstd"], "1.1"),
        (brotli.compress(BODY + b" " * 10**7, quality=1), ["Content-Encoding: br"], "1.1"),
        (BODY, [], "1.0"),
        (b"\xef\xbb\xbf" + BODY, [], "1.1"),
        (encode(chat(FILE, padding=["x" * 5000] * 3000)), [], "1.1"),
    ],
    ids=[
        "chunked",
        "gzip",
        "both",
        "deflate",
        *("raw deflate", "two members", "br", "zstd", "stacked", "high ratio"),
        "HTTP/1.0",
        "byte-order mark",
        "large",
    ],
)
async def test_however_a_body_is_sent_its_image_keeps_its_home(rig, body, lines, version):
    await rig.start(8)
    is_chunked = "Transfer-Encoding: chunked" in lines
    start = head(None if is_chunked else len(body), *lines, version=version)
    reply = await rig.send_raw(start + (chunked(body) if is_chunked else body))
    assert b" 200 OK" in reply
    assert b"x-limpet-reason: home" in reply
    assert [got.body for got in rig.ranking(FILE)[0].received] == [body]
    await until_nothing_is_held(rig)


async def test_expect_100_continue(rig):
    await rig.start(8, max_body_mb=1)
    reader, writer = await rig.connect()
    writer.write(head(len(BODY), "Expect: 100-continue"))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(BODY)
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    assert "Expect" not in rig.ranking(FILE)[0].received[0].headers

    reader, writer = await rig.connect()
    writer.write(head(2**21, "Expect: 100-continue"))
    assert (await reader.readline()).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("make_body", "headers"),
    [
        *((lambda: b"junk", {"Content-Encoding": name}) for name in CODINGS),
        (lambda: b"[" * 200_000 + b"]" * 200_000, {}),
        (lambda: b'{"a":' * 20_000, {}),
        (lambda: encode({"messages": [user(*[image_part(b"a")] * 10**6)]}), {}),
        (lambda: encode({"messages": [{}] * 10**6}), {}),
    ],
    ids=[
        *(f"broken {name}" for name in CODINGS),
        "deep",
        "deep objects",
        "a million images",
        "a million messages",
    ],
)
async def test_a_body_made_to_be_slow_is_passed_on_unread(rig, make_body, headers):
    await rig.start(1, max_body_mb=128)
    body = make_body()
    reply = await rig.post(body, headers=headers)
    assert (reply.status, reply.headers["x-limpet-reason"]) == (200, "least-loaded")
    assert rig.engines[0].received[0].body == body


@pytest.mark.parametrize("length", [len(BODY), 50_000_000, None])
async def test_a_stalled_upload_is_ended(rig, length):
    await rig.start(1, client_timeout=0.2)
    reader, writer = await rig.connect()
    writer.write(head(length) if length else head(None, "Transfer-Encoding: chunked") + b"ffff\r\n")
    answered = asyncio.create_task(reader.readline())
    while not answered.done():
        writer.write(b"a")
        await asyncio.wait([answered], timeout=0.05)
    assert answered.result().startswith(b"HTTP/1.1 408")
    await until_nothing_is_held(rig)


@pytest.mark.parametrize("after_a_request", [False, True])
async def test_headers_that_trickle_in_are_ended(rig, after_a_request):
    await rig.start(1, client_timeout=0.2)
    reader, writer = await rig.connect()
    if after_a_request:
        writer.write(b"GET /health HTTP/1.1\r\nHost: limpet\r\n\r\n")
        await reader.readuntil(b"}")
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nx-slow: ")
    answered = asyncio.create_task(reader.readline())
    while not answered.done():
        writer.write(b"a")
        await asyncio.wait([answered], timeout=0.05)
    assert answered.result().startswith(b"HTTP/1.1 408")


async def test_a_silent_socket_is_closed_but_not_one_that_waits_or_is_kept_alive(rig):
    await rig.start(1, client_timeout=0.5)
    release = rig.engines[0].hold()
    waiting = rig.post_soon(chat())
    await until(lambda: rig.engines[0].open_requests)
    reader, writer = await rig.connect()
    writer.write(probe := b"GET /health HTTP/1.1\r\nHost: limpet\r\n\r\n")
    await reader.readuntil(b"}")

    assert await rig.send_raw(b"") == b""  # by now, the timeout has passed for the others too
    writer.write(probe)
    assert (await reader.readline()).startswith(b"HTTP/1.1 200")
    release.set()
    assert (await waiting).status == 200


async def test_a_client_that_does_not_read_holds_back_its_engine_and_is_dropped(rig):
    await rig.start(1, client_timeout=0.5)
    [engine], sent = rig.engines, 0

    async def answer(request):
        nonlocal sent
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        while sent < 200 * 2**20:
            await response.write(b"data: %b\n\n" % (b"a" * 2**16))
            sent += 2**16
        return response

    engine.answer = answer
    with socket.create_connection(rig.address) as client:
        client.sendall(head(2) + b"{}")
        await until(lambda: sent and not engine.open_requests)
    assert sent < 50 * 2**20  # nearly all of it in the kernel's buffers
    await until_nothing_is_held(rig)


async def test_a_malformed_request_is_not_logged(rig, caplog):
    await rig.start(1)
    assert b" 400 " in await rig.send_raw(head(2, "Authorization: Bearer hunter2\0") + b"{}")
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/admin/pause", "/nowhere"])
@pytest.mark.parametrize(
    ("framing", "rest"),
    [
        ("Content-Length: 500", b"{"),
        ("Transfer-Encoding: chunked", b"ff\r\n{"),
        ("Transfer-Encoding: chunked", b"my prompt\r\n"),
    ],
)
async def test_a_stalled_or_broken_upload_logs_no_error(rig, caplog, path, framing, rest):
    await rig.start(1, client_timeout=0.2, admin_key="admin")
    reader, writer = await rig.connect()
    lines = [f"POST {path} HTTP/1.1", "Host: limpet", "Authorization: Bearer admin", framing]
    writer.write("\r\n".join([*lines, "", ""]).encode())
    await rig.post(b"{}")  # so that the head has been read before the rest comes
    writer.write(rest)
    assert (await reader.read()).startswith(b"HTTP/1.1 4")
    assert [each.exc_text for each in caplog.records if each.levelname == "ERROR"] == []
