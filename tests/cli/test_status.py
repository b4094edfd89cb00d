"""`limpet status`"""

import json
import re

import pytest
import trustme
from aiohttp import web

from limpet.router.config.settings import RouterSettings
from limpet.router.server import Router
from tests.bodies import chat, image
from tests.cli.inquiring import complaint, output, rows
from tests.cli.process import run
from tests.ports import free_port
from tests.router.conftest import rig as rig
from tests.router.rig import ADMIN_KEY
from tests.router.test_accounts import CLIENTS, OCR, PEOPLE, report_usage
from tests.router.test_hit_rates import built_in, until_first_read, vllm_tokens
from tests.router.test_verdict import clock as clock
from tests.waiting import until


async def test_it_shows_engines_rates_and_decisions(rig):
    rig.engines = [await rig.new_engine(name, metrics=vllm_tokens(0, 0)) for name in "ab"]
    rig.engines.append(await rig.new_engine("c", metrics=built_in(0, 1)))
    router = await rig.new_router(admin_key=ADMIN_KEY, max_in_flight=2)
    await until_first_read(rig, 3)
    for body in (chat(image(1)), chat(image(2)), chat(image(3)), chat()):
        await rig.post(body)
    rig.engines[0].metrics, rig.engines[1].health = vllm_tokens(300, 1200, mm=(3, 4)), 503
    await rig.admin("POST", "engines/c/drain")
    await rig.until_healthy(1)
    await rig.until_metric("limpet_cache_hits_total", 3)

    lines = rows(await output("status", router.url))
    assert lines[0] == f"{router.url} is degraded (sticky policy)"
    assert re.fullmatch(r"b is down, not up for \d+ s: .*503\.", lines[1])
    assert lines[2:6] == [
        "Requests in the last 5 minutes: 4 served, 0 failed",
        "Prompt tokens not computed in the last 5 minutes: 25.0% of 1,200 "
        "(counted by 2 of 3 engines)",
        "Engines cache much of that by themselves. For Limpet's gain, run `limpet replay`.",
        "1 of 3 engines up, 0 in flight, 0 queued, 0.0 MiB held",
    ]
    a, b, c = (f"{len(e.received)} {'0.0%' if e.received else '-'} 0" for e in rig.engines)
    assert lines[8:11] == [
        f"a up 1 {a} 0 2 25.0% processor 75.0% m",
        f"b down 1 {b} 0 0 - processor - m",
        f"c drained 1 {c} 0 0 - encoder - m",
    ]
    assert re.fullmatch(r"b: not up for \d+ s: .*503", lines[11])
    assert "processor 75.0% a hit skips preprocessing on the CPU, and nothing on the GPU" in lines
    assert "home 3 75.0% went to its image's home engine" in lines


async def test_it_shows_failures_as_the_document_has_them(rig):
    await rig.start(2, max_in_flight=2)  # a limit that adapts could move between the two documents
    for engine in rig.engines:
        engine.fail_with(500)
    for _ in range(3):
        await rig.post(chat())
    await rig.post(chat(), headers={"x-limpet-priority": "unheard-of"})

    url = rig.router.url
    assert rows(await output("status", url))[:3] == [
        f"{url} is failing (sticky policy)",
        "3 of the last 3 requests for m failed with 500.",
        "Requests in the last 5 minutes: 0 served, 3 failed (100.0%), 1 refused (4xx)",
    ]
    document = json.loads(await output("status", url, "--json"))
    assert document == await (await rig.client.get("/status.json")).json()


async def test_it_shows_who_used_what_and_who_waits(rig):
    await rig.start(1, admin_key=ADMIN_KEY, clients=CLIENTS)
    await rig.post(chat(), headers=OCR)
    report_usage(rig.engines[0])
    await rig.post(chat(), headers=OCR)
    await rig.admin("POST", "pause")
    held = rig.post_soon(chat(), headers=PEOPLE)
    await rig.until_metric("limpet_queued_requests", 1)

    lines = rows(await output("status", rig.router.url, "--api-key", ADMIN_KEY))
    assert lines[0] == f"{rig.router.url} is paused (sticky policy)"
    assert "m serving 1 0.0% 1 high" in lines
    assert re.match(r"Paused \d+ s ago", lines[1])
    assert any(re.fullmatch(r"people high 1 \d+ s", line) for line in lines)
    assert lines[-2] == "ocr m 2 0.00 s 90 64 7 1"
    assert "leave out replies with no usage" in lines[-1]
    await rig.admin("POST", "resume")
    await held


async def test_it_charts_the_last_hour(rig, clock):
    await rig.start(1)
    await rig.post(chat())
    clock.ahead += 120

    async def has_chart():
        lines = "\n".join(rows(await output("status", rig.router.url)))
        return re.search(r"Requests 1 \d\d:\d\d \(2 min ago\) █▁▁", lines)

    await until(has_chart)


async def test_it_shows_aliases(rig):
    await rig.start(1, aliases={"[red]default": "m", "next": "n"})
    lines = rows(await output("status", rig.router.url))
    assert {"[red]default m", "next n no engine lists this model"} <= set(lines)


async def test_names_are_shown_as_text(rig):
    model = "\x1b[2J\x9b\n\u202e:smile:[/]é"
    rig.engines = [await rig.new_engine("[red]a[/red]", models=[model])]
    router = await rig.new_router(max_in_flight=1)
    expected = r"[red]a[/red] up 1 0 - 0 0 1 - - \x1b[2J\x9b\n\u202e:smile:[/]é"
    assert expected in rows(await output("status", router.url))
    assert all(map(str.isprintable, rows(await output("status", router.url, "--json"))))
    assert "[red]a[/red] now" in await output("where", router.url, "data:,AAAA")


async def test_keys(rig):
    url = (await rig.start(1, api_key=["one", "two"])).router.url
    assert "wants a key" in await complaint("status", url)
    assert await complaint("status", url, "--api-key", "three") == f"{url} refused the key."
    assert "is serving" in await output("status", url, "--api-key", "two")
    assert "is serving" in await output("status", url, LIMPET_API_KEY="one two")


async def test_spellings_of_the_routers_url(rig):
    url = (await rig.start(1)).router.url
    with_password = url.replace("//", "//user:secret@")
    for spelling in (url[7:], f"{url}/v1/", f"{url}/status", f"{url}/status.json", with_password):
        assert (await output("status", spelling)).startswith(f"{url} is serving")
    for spelling in ("ftp://127.0.0.1", "http://", "127.0.0.1:port", f"{url}?a"):
        assert (await complaint("status", spelling)).startswith("--router: give a URL")
    assert "does not speak TLS" in await complaint("status", url.replace("http", "https"))


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ({"status": 404}, "gave HTTP 404"),
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, "gave HTTP 302"),
        ({"text": "<html>"}, "not a Limpet router"),
        ({"text": '{"engines": 3}'}, "not a Limpet router"),
        ({"text": "[" * 100_000}, "not a Limpet router"),
    ],
)
async def test_a_server_that_is_not_limpet(rig, reply, problem):
    async def answer(request):
        return web.Response(**reply)

    other = await rig.new_engine("other", answer=answer)
    assert problem in await complaint("status", f"127.0.0.1:{other.port}")
    assert len(other.received) == 1


async def test_a_router_of_another_version(rig):
    await rig.start(1)
    document = await (await rig.client.get("/status.json")).json()

    async def answer(request):
        return web.json_response(document)

    url = f"127.0.0.1:{(await rig.new_engine('other', answer=answer)).port}"
    document["a_later_field"] = 1
    document["engines"][0]["state"] = "a-later-state"
    assert "a-later-state" in await output("status", url)
    assert json.loads(await output("status", url, "--json")) == document
    del document["history"]
    assert "not a Limpet router of this version" in await complaint("status", url)


async def test_certificates(tmp_path):
    authority, own, trusted = trustme.CA(), tmp_path / "own.pem", tmp_path / "authority.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    authority.cert_pem.write_to_path(trusted)
    async with Router(RouterSettings(port=0, ssl_certfile=own)) as router:
        assert "untrusted certificate" in await complaint("status", router.url)
        assert "wants https://" in await complaint("status", router.url.replace("https", "http"))
        assert "is starting" in await output("status", router.url, SSL_CERT_FILE=str(trusted))


def test_an_absent_router_gets_one_line():
    url = f"http://127.0.0.1:{free_port()}"
    result = run("status", "--router", url)
    [line] = result.stderr.splitlines()
    assert line.startswith(f"limpet: {url} cannot be reached")
    assert (result.returncode, result.stdout) == (1, "")
