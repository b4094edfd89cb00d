"""Remote media, from a server of the test's own. Other addresses are judged, and never dialled."""

import asyncio
import gzip
import socket

import pytest
from aiohttp import web

from limpet.engine.errors import RequestError, StartupError
from limpet.engine.media import fetching
from limpet.engine.media.addresses import is_public
from tests.bodies import at

from .clips import clip, video
from .pictures import file_of, noise, user
from .prompt_maker import making

ALLOWED = {"allow_media_host": ["127.0.0.1"]}


class Site:
    def __init__(self):
        self.file = file_of(noise(1))
        self.requests = []
        self.location = None

    async def handle(self, request):
        self.requests.append(request)
        match request.path.split("/")[1:]:
            case ["file", *_] | ["hops", "0"]:
                return web.Response(body=self.file)
            case ["hops", count]:
                return web.Response(status=302, headers={"Location": str(int(count) - 1)})
            case ["go"]:
                return web.Response(status=307, headers={"Location": request.query["to"]})
            case ["moved", *_]:
                return web.Response(status=302, headers={"Location": self.location})
            case ["zipped"]:
                body = gzip.compress(bytes(2**21))
                return web.Response(body=body, headers={"Content-Encoding": "gzip"})
            case ["cut" | "stalled" | "unsized" as fault, size]:
                return await self._stream(request, fault, int(size))
        return web.Response(status=404)

    async def _stream(self, request, fault, size):
        response = web.StreamResponse()
        response.content_length = None if fault == "unsized" else size
        await response.prepare(request)
        await response.write(bytes(size if fault == "unsized" else 1))
        if fault == "stalled":
            await asyncio.Event().wait()  # until the engine hangs up
        if fault == "cut":
            request.transport.close()
        return response


@pytest.fixture
async def site():
    site = Site()
    runner = web.ServerRunner(web.Server(site.handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    site.port = runner.addresses[0][1]
    site.url = f"http://127.0.0.1:{site.port}"
    yield site
    await runner.cleanup()


@pytest.fixture
def deaf_url():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unlistening.getsockname()[1]}"


async def refusal(maker, *urls):
    with pytest.raises(RequestError) as refused:
        await maker.make(user(*map(at, urls)))
    assert (refused.value.status, refused.value.code) == (400, "invalid_image")
    assert "secret" not in str(refused.value)
    return str(refused.value)


async def test_the_cache_key_is_of_the_bytes_and_not_of_the_url(start, site):
    engine = await start(**ALLOWED)
    remote = user(at(f"{site.url}/file"))
    first = await engine.say(remote)
    assert await engine.say(user(site.file)) == first
    assert await engine.say(user(at(f"{site.url}/hops/5"))) == first
    assert await engine.metric("mm_cache_hits_total") == 2
    site.file = file_of(noise(2))
    assert await engine.say(remote) == await engine.say(user(site.file)) != first
    site.file = clip()
    answer = await engine.say(user(at(f"{site.url}/file", "video")))
    assert answer == await engine.say(user(video(site.file)))


async def test_a_request_fetches_a_url_once_with_no_proxy(tiny_folder, site, deaf_url, monkeypatch):
    monkeypatch.setenv("http_proxy", deaf_url)
    monkeypatch.setenv("no_proxy", "")
    async with making(tiny_folder, **ALLOWED) as maker:
        prompt = await maker.make(user(*[at(f"{site.url}/file")] * 3))
    assert (len(prompt.media), len(site.requests)) == (3, 1)


async def test_a_url_is_requested_as_written(tiny_folder, site, subtests):
    signed = [
        "/file/a%281%29%2c%7E%41%2F%2e%2E.png?sig=a%2Fb%3d%3A%40+c%20d&name=%28x%29",
        "/file//(1),a;b=c+d@[e]?f=(g)/h:i&j[]={k}|&&l",
        "/file/%FF%25?%ff=%2528",
    ]
    cases = {target: target for target in signed} | {
        "/file/a b/é%28.png?q=ü 1%29#part": "/file/a%20b/%C3%A9%28.png?q=%C3%BC%201%29",
        "/file/100%.png?q=5%": "/file/100%25.png?q=5%25",
        "/other/../file/%28": "/file/%28",
    }
    async with making(tiny_folder, **ALLOWED) as maker:
        for written, sent in cases.items():
            with subtests.test(written):
                await maker.make(user(at(site.url + written)))
                assert site.requests[-1].raw_path == sent
                for location in [written, site.url + written]:
                    site.location = location
                    await maker.make(user(at(f"{site.url}/moved?old=%28")))
                    assert site.requests[-1].raw_path == sent

        site.location = "next%29?sig=%2F"
        await refusal(maker, f"{site.url}/moved/a%28%20%2Fb/first")
        assert site.requests[-1].raw_path == "/moved/a%28%20%2Fb/next%29?sig=%2F"


async def test_a_private_host_is_refused_in_any_spelling(tiny_folder, site):
    async with making(tiny_folder, allow_media_host=["media.example"]) as maker:
        for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "media.example@127.0.0.1"]:
            assert "--allow-media-host" in await refusal(maker, f"http://{host}:{site.port}/file")
        for host in ["2130706433", "127.1", "0177.0.0.1"]:
            assert "cannot fetch" in await refusal(maker, f"http://{host}:{site.port}/file")
    assert not site.requests


async def test_a_redirect_is_judged_afresh(tiny_folder, site):
    async with making(tiny_folder, **ALLOWED) as maker:
        problem = await refusal(maker, f"{site.url}/go?to=http://localhost:{site.port}/file")
    assert "localhost is not a public address" in problem
    assert [request.path for request in site.requests] == ["/go"]


async def test_local_files_are_out_of_reach(tiny_folder, site, tmp_path):
    (path := tmp_path / "private.png").write_bytes(site.file)
    async with making(tiny_folder, **ALLOWED) as maker:
        assert "reads no local files" in await refusal(maker, path.as_uri())
        assert "expected an http(s) URL" in await refusal(maker, str(path))
        assert "not http(s)" in await refusal(maker, f"{site.url}/go?to={path.as_uri()}")


async def test_each_failure_is_named(tiny_folder, site, deaf_url, monkeypatch, subtests):
    monkeypatch.setattr(fetching, "MAX_BYTES", 2**20)
    most = 2**20 * 3 // 4
    cases = [
        ([f"{site.url}/missing?key=secret"], "status 404"),
        ([deaf_url.replace("//", "//user:secret@")], "cannot connect to 127.0.0.1"),
        ([site.url.replace("http", "https")], "TLS"),
        (["http://"], "malformed"),
        (["http://[secret"], "malformed"),
        ([f"{site.url}/hops/6"], "more than 5 times"),
        ([f"{site.url}/cut/100"], "cut short"),
        ([f"{site.url}/stalled/{2**20 + 1}"], "over 1 MiB"),
        ([f"{site.url}/unsized/{2**20 + 1}"], "over 1 MiB"),
        ([f"{site.url}/unsized/{most}", f"{site.url}/unsized/{most + 1}"], "over 1 MiB"),
        ([f"{site.url}/zipped"], "over 1 MiB"),
    ]
    async with making(tiny_folder, **ALLOWED) as maker:
        for urls, cause in cases:
            with subtests.test(cause):
                assert cause in await refusal(maker, *urls)
        monkeypatch.setattr(fetching, "MAX_SECONDS", 0.05)
        assert "more than 0.05 seconds" in await refusal(maker, f"{site.url}/stalled/100")


@pytest.mark.parametrize("host", ["", "http://media.example", "media.example:80", "10.0.0.0/8"])
def test_an_allowed_host_that_could_never_match_stops_the_start(host):
    with pytest.raises(StartupError, match="--allow-media-host"):
        fetching.Fetcher(["Media.Example.", "::1", "[::1]", host])


def test_only_addresses_on_the_internet_are_public():
    def spellings(ipv4):
        packed = socket.inet_aton(ipv4).hex(":", 2)
        return [ipv4, f"::ffff:{ipv4}", f"64:ff9b::{ipv4}", f"2002:{packed}::1"]

    private = ["0.0.0.0", "127.8.8.8", "10.1.1.1", "172.16.0.1", "192.168.0.1", "169.254.169.254"]
    private += ["100.64.0.1", "100.100.100.200", "192.0.0.192", "168.63.129.16", "198.18.0.1"]
    private += ["224.0.0.1", "240.0.0.1", "255.255.255.255"]
    refused = [spelling for address in private for spelling in spellings(address)]
    refused += ["::", "::1", "::127.0.0.1", "fe80::1%eth0", "fec0::1", "fd00:ec2::254", "ff0e::1"]
    refused += ["64:ff9b:1::a00:1", "2001::1", "::ffff:0:10.0.0.1", "127.1", "localhost", ""]
    assert [address for address in refused if is_public(address)] == []
    assert all(map(is_public, [*spellings("8.8.8.8"), "2606:4700::1111"]))
