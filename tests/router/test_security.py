"""Keys, TLS and CORS."""

import ssl

import aiohttp
import anthropic
import pytest
import trustme
from aiohttp import web

from limpet.router.config.errors import SettingsError
from limpet.router.config.settings import RouterSettings
from limpet.router.fleet import discovery as dns
from limpet.router.server import Router
from tests.bodies import chat, encode, image
from tests.router.faults import head, stream
from tests.router.rig import ADMIN_KEY, CHAT, in_both_modes
from tests.waiting import until


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_a_client_needs_one_of_the_keys(rig):
    await rig.start(1, api_key=["one", "two"])
    right = [bearer("one"), {"Authorization": "bearer two"}, {"x-api-key": "one"}]
    wrong = [{}, bearer("on"), bearer("onee"), bearer("é"), {"Authorization": "one"}]
    statuses = [(await rig.post(chat(), headers=each)).status for each in right + wrong]
    assert statuses == [200] * 3 + [401] * 5
    paths = ("/health", "/ready", "/metrics", "/v1/models", "/v1/responses/resp_1")
    assert [(await rig.client.get(path)).status for path in paths] == [200, 200, 200, 401, 401]
    assert len(rig.engines[0].received) == 3
    async with anthropic.AsyncAnthropic(base_url=rig.router.url, api_key="wrong") as sdk:
        with pytest.raises(anthropic.AuthenticationError):
            await sdk.messages.create(model="m", max_tokens=1, messages=[])


async def test_the_key_is_checked_before_the_body_is_read(rig):
    await rig.start(1, api_key=["one"])
    reader, writer = await rig.connect()
    writer.write(head(100_000_000, "Expect: 100-continue"))
    assert await reader.readline() == b"HTTP/1.1 401 Unauthorized\r\n"
    assert await rig.metric("limpet_buffered_bytes") == 0


@pytest.mark.parametrize(
    ("settings", "sent", "seen"),
    [
        ({}, "theirs", "Bearer theirs"),
        ({"api_key": ["ours"]}, "ours", None),
        ({"api_key": ["ours"], "engine_api_key": "its"}, "ours", "Bearer its"),
        ({"engine_api_key": "its"}, "theirs", "Bearer its"),
        ({"admin_key": ADMIN_KEY}, ADMIN_KEY, None),
    ],
)
async def test_which_key_reaches_an_engine(rig, settings, sent, seen):
    await rig.start(1, **settings)
    headers = bearer(sent) | {"x-api-key": sent}
    await rig.post(chat(), headers=headers)
    await rig.post(chat(previous_response_id="resp_1"), headers=headers)
    assert len(rig.engines[0].received) == 3
    for received in rig.engines[0].received:
        assert received.headers.get("Authorization") == seen
        assert sent == "theirs" or sent not in received.headers.values()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"api_key": ["ours"]}, "set --engine-api-key"), ({"engine_api_key": "old"}, "refuses")],
)
async def test_an_engine_that_would_refuse_everything_is_not_up(rig, caplog, settings, cause):
    caplog.set_level("INFO")
    [engine] = rig.engines = [await rig.new_engine("e0", key="new")]
    await rig.new_router(healthy=0, **settings)
    await until(lambda: cause in caplog.text)
    assert (await rig.client.get("/ready")).status == 503
    engine.key = None
    await rig.until_healthy(1)
    assert caplog.text.count(cause) == 1


async def test_no_secret_is_shown(rig, caplog):
    caplog.set_level("DEBUG", "limpet")
    engine = await rig.new_engine("e0")
    address = f"http://user:hunter,2@127.0.0.1:{engine.port}"
    keys = {"api_key": ["hunter3"], "engine_api_key": "hunter4", "admin_key": ADMIN_KEY}
    await rig.new_router(engine=[address], **keys)
    reply = await rig.post(chat(), headers=bearer("hunter3"))
    assert engine.received[0].headers["Authorization"] == aiohttp.encode_basic_auth(
        "user", "hunter,2"
    )
    engine.kill()
    await rig.until_healthy(0)
    shown = [reply.headers, await (await rig.client.get("/metrics")).text(), caplog.text]
    shown += [await rig.admin("GET", "engines"), await rig.admin("POST", "reset-caches")]
    assert "hunter" not in str([*shown, RouterSettings(engine=[address], **keys)])


@pytest.mark.parametrize(
    ("settings", "warns"),
    [({"host": "0.0.0.0"}, True), ({"host": "0.0.0.0", "api_key": ["k"]}, False), ({}, False)],
)
async def test_a_public_address_without_a_key_gets_a_warning(caplog, settings, warns):
    async with Router(RouterSettings(port=0, **settings)):
        assert ("no --api-key" in caplog.text) == warns


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return authority


@pytest.mark.parametrize(
    ("url", "is_trusted", "cause"),
    [
        ("https://localhost", True, None),
        ("dns+https://localhost", True, None),
        ("https://localhost", False, "TLS failed"),
        ("dns+https://other", True, "mismatch"),
    ],
)
async def test_an_https_engine(rig, authority, tmp_path, monkeypatch, url, is_trusted, cause):
    look_up, tls = dns.look_up, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    monkeypatch.setattr(dns, "look_up", lambda _: look_up("localhost"))
    authority.issue_cert("localhost").configure_cert(tls)
    engine = await rig.new_engine("e0", tls)
    trust = {"engine_ca_file": tmp_path / "ca.pem"} if is_trusted else {}
    router = await rig.new_router(
        healthy=0 if cause else 1, engine=[f"{url}:{engine.port}"], **trust
    )
    if cause:
        await until(lambda: any(cause in engine.trouble for engine in router.fleet.engines))
    else:
        body = encode(chat(image(1, 6_000_000)))
        assert (await rig.post(body)).status == 200
        assert engine.received[0].body == body


@in_both_modes
async def test_tls_on_the_listener(rig, authority, tmp_path):
    file, trusting = tmp_path / "router.pem", ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    authority.configure_trust(trusting)
    engine = await rig.new_engine("e0")
    stream(engine, b"data: " + b"x" * 3_000_000 + b"\n\n", b"data: [DONE]\n\n")
    settings = RouterSettings(engine=[f"127.0.0.1:{engine.port}"], port=0, ssl_certfile=file)
    async with Router(settings) as router, aiohttp.ClientSession(router.url) as client:
        assert router.url.startswith("https://")
        for size in (10, 300_000, 9_000_000):
            document = chat(image(1, size))
            reply = await client.post(CHAT, json=document, ssl=trusting)
            assert (await reply.read()).endswith(b"[DONE]\n\n")
            assert engine.received[-1].body == encode(document)


@pytest.mark.parametrize("name", ["ssl_certfile", "engine_ca_file"])
async def test_a_file_that_is_no_certificate_is_named(name):
    with pytest.raises(SettingsError, match=name.replace("_", "-")):
        await Router(RouterSettings(port=0, **{name: __file__})).__aenter__()


@pytest.mark.parametrize(
    ("allowed", "granted"),
    [([], None), (["https://b.test"], None), (["https://A.test/"], "https://a.test"), (["*"], "*")],
)
async def test_cors_is_opt_in_whatever_the_engine_allows(rig, allowed, granted):
    await rig.start(1, allowed_origins=allowed, api_key=["k"])

    async def allow_all(_):
        return web.Response(headers={"Access-Control-Allow-Origin": "*"})

    rig.engines[0].answer, origin = allow_all, {"Origin": "https://a.test"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a, b"}
    preflight = await rig.client.options(CHAT, headers=origin | asking)
    assert preflight.headers.get("Access-Control-Allow-Headers") == (granted and "a, b")
    replies = [await rig.post(chat(), headers=origin | bearer(key)) for key in ("k", "wrong")]
    for reply, status in zip([preflight, *replies], (204, 200, 401), strict=True):
        assert reply.status == status
        assert reply.headers.getall("Access-Control-Allow-Origin", [None]) == [granted]
