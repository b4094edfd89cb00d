"""How `limpet up` guards the URLs that vLLM fetches. `tests/vllm/test_urls.py` has the real one."""

import asyncio
import os
import socket
import subprocess
import sys

import pytest

from limpet.tools.up.vllm.extensions.limpet_media import addresses, session
from limpet.tools.up.vllm.extensions.limpet_media.session import PrivateHostError, guarded_session
from tests.media_site import media_site

VLLM = "org/model --backend vllm"
PUBLIC = "127.0.0.2"


@pytest.fixture
def private(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with media_site(b"private") as site:
        yield site


@pytest.fixture
def public(monkeypatch, private):
    """A loopback site that counts as being on the internet."""
    for module in (addresses, session):
        monkeypatch.setattr(module, "is_public", PUBLIC.__eq__)
    with media_site(b"public", PUBLIC) as site:
        yield site


async def read(client, url):
    async with client.get(url) as reply:
        return await reply.read()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "ok@127.0.0.1"])
async def test_a_private_host_is_never_dialled(private, host):
    async with guarded_session({"ok"}) as client:
        with pytest.raises(PrivateHostError, match="--allow-media-host"):
            await read(client, f"http://{host}:{private.server_port}/file")
    assert not private.paths


async def test_a_public_host_may_redirect_but_not_to_a_private_one(public, private):
    async with guarded_session(()) as client:
        assert await read(client, f"{public.url}/go?to={public.url}/file") == b"public"
        with pytest.raises(PrivateHostError, match=r"127\.0\.0\.1 is not"):
            await read(client, f"{public.url}/go?to={private.url}/file")
    assert not private.paths


async def test_an_allowed_host_opens_no_other_name_and_leaves_no_cookie(private):
    allowed = f"http://localhost:{private.server_port}"
    async with guarded_session({"localhost"}) as client:
        assert await read(client, f"{allowed}/file") == b"private"
        for url in (f"{private.url}/refused", f"{allowed}/go?to={private.url}/refused"):
            with pytest.raises(PrivateHostError):
                await read(client, url)
    assert len(private.paths) == 2
    assert not private.cookies


async def test_a_private_proxy_is_used_but_is_not_asked_for_a_private_host(
    public, private, monkeypatch
):
    loop = asyncio.get_running_loop()
    resolve = loop.getaddrinfo

    async def with_no_dns(host, *arguments, **options):
        if host == "media.invalid":
            raise socket.gaierror
        return await resolve(host, *arguments, **options)

    monkeypatch.setattr(loop, "getaddrinfo", with_no_dns)
    monkeypatch.setenv("http_proxy", private.url)
    async with guarded_session(()) as client:
        await read(client, f"{public.url}/file")
        for url in (private.url, "http://localhost", "http://0x7f.1"):
            with pytest.raises(PrivateHostError):
                await read(client, url)
        await read(client, "http://media.invalid/file")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(PrivateHostError):
            await read(client, private.url)
    assert private.paths == [f"{public.url}/file", "http://media.invalid/file"]


def test_every_engine_loads_the_guard_beside_the_users_own_code(up, guarded_vllm):
    plan = up(f"{VLLM} --middleware a.B --allow-media-host MinIO. --allow-media-host [::1]")
    for engine in plan.engines:
        assert engine.command[3:-4] == [guarded_vllm, "--middleware", "a.B"]
        assert engine.environment["VLLM_MEDIA_CONNECTOR"] == "limpet"
        assert engine.environment["LIMPET_ALLOW_MEDIA_HOST"] == "minio ::1"
        assert engine.environment["PYTHONPATH"].startswith(os.environ["PYTHONPATH"])
    with_no_limpet = "import sys; sys.modules['limpet'] = None; import limpet_media.session"
    subprocess.run([sys.executable, "-c", with_no_limpet], env=engine.environment, check=True)
    assert "expected a bare name" in up(f"{VLLM} --allow-media-host minio:9000")


def test_another_connector_is_obeyed_with_a_warning(up, guarded_vllm, caplog):
    engine = up(VLLM, VLLM_MEDIA_CONNECTOR="http").engines[0]
    assert guarded_vllm not in engine.command
    assert engine.environment["VLLM_MEDIA_CONNECTOR"] == "http"
    assert "may reach private addresses" in caplog.text
    refusal = up(f"{VLLM} --allow-media-host minio", VLLM_MEDIA_CONNECTOR="http")
    assert "another connector" in refusal


@pytest.mark.parametrize("is_known", [True, False])
def test_a_vllm_that_cannot_load_the_guard_starts_only_with_consent(up, stand_in_vllm, is_known):
    if not is_known:
        stand_in_vllm.write_text("#!/bin/sh\necho 0.35.0\n")
    for flags in ("", "--allow-media-host minio"):
        refusal = up(f"{VLLM} {flags}", VLLM_MEDIA_CONNECTOR=None)
        assert "too old" in refusal
        assert "VLLM_MEDIA_CONNECTOR=http" in refusal
    assert up(VLLM, VLLM_MEDIA_CONNECTOR="http").engines
