"""A router with no key serves every program, and only the web pages that its operator trusts."""

import asyncio
import json

import pytest
from selenium import webdriver

from tests.bodies import chat, encode
from tests.browser import BROWSER, DRIVER, open_browser
from tests.router.rig import ADMIN_KEY, CHAT

CHROME = {"User-Agent": "Mozilla/5.0 (X11) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/156.0"}
# All that is left of Firefox when a page has replaced every header that it may.
DISGUISED_FIREFOX = {"User-Agent": "node", "Accept-Language": "", "Priority": ""}
NODE = {"User-Agent": "node", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"}
POWERSHELL = {"User-Agent": "Mozilla/5.0 (Windows NT 10.0; en-US) PowerShell/7.5.0"}
QT = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en-US,*"}
PREFLIGHT = {"Access-Control-Request-Method": "POST"}
ALLOWED = ["https://App.test/", "https://llm.test:8443", "app://named.test"]

# A word of the refusal, or None for a request that is served.
BY_NAME, FOREIGN = "localhost", "another origin"


def page(origin=None, site=None, dest="empty"):
    headers = CHROME | ({"Origin": origin} if origin else {})
    return headers | ({"Sec-Fetch-Site": site, "Sec-Fetch-Dest": dest} if site else {})


LOCAL_HOSTS = ["localhost", "LOCALHOST.:80", "a.localhost:1", "10.0.0.7:8000", "[::1]:8000"]
NAMED_HOSTS = ["evil.test", "localhost.evil.test", "evillocalhost", "127.0.0.1.evil.test:80"]
MALFORMED_HOSTS = ["[::1", "localhost:x", "evil.test@localhost", "evil.test/.localhost", ":"]

# The built-in engine is held to these too.
BY_DEFAULT = [
    *(("GET", host, page(), None) for host in LOCAL_HOSTS),
    *(("POST", host, page(f"http://{host}".lower()), None) for host in LOCAL_HOSTS),
    *(("GET", host, page(), BY_NAME) for host in NAMED_HOSTS + MALFORMED_HOSTS),
    ("GET", "evil.test", DISGUISED_FIREFOX, BY_NAME),
    ("POST", "evil.test", {"Origin": "http://evil.test"}, BY_NAME),
    ("POST", "10.0.0.7", page("http://evil.test"), FOREIGN),
    ("POST", "10.0.0.7:8000", page("http://10.0.0.7:3000"), FOREIGN),
    ("POST", "10.0.0.7", page("null"), FOREIGN),
    ("POST", "localhost:8000", page("http://localhost:3000", "same-site"), FOREIGN),
    ("POST", "localhost", page("https://evil.test", "cross-site", "document"), FOREIGN),
    ("POST", "localhost", page("chrome-extension://abc", "none"), FOREIGN),
    ("OPTIONS", "localhost", page("https://evil.test") | PREFLIGHT, FOREIGN),
    ("GET", "localhost", page(None, "cross-site", "image"), FOREIGN),
    ("GET", "localhost", page(None, "cross-site", "document"), None),  # a link
    ("GET", "localhost", page(None, "none"), None),
    ("POST", "10.0.0.7", page("https://10.0.0.7", "same-origin"), None),  # behind a TLS proxy
    *(
        (method, host, program, None)
        for method in ("GET", "POST")
        for host in ("gpu-box:8000", "[::1")
        for program in ({}, NODE, POWERSHELL, QT)
    ),
    ("POST", "gpu-box", CHROME, None),  # a back end that passes on its user's User-Agent
]
WHEN_ALLOWED = [
    ("POST", "gpu-box:8000", page("https://app.test"), None),
    ("POST", "localhost", page("app://named.test", "cross-site"), None),
    ("GET", "llm.test", page(None, "same-origin"), None),  # behind a proxy that drops the port
    ("GET", "gpu-box:8000", page(), BY_NAME),
    ("GET", "named.test", page(), BY_NAME),
    ("POST", "localhost", page("http://app.test", "cross-site"), FOREIGN),
    ("POST", "llm.test", page("https://evil.test", "cross-site"), FOREIGN),
]
WHEN_ALL_ARE_ALLOWED = [("GET", "any.test", page(), None), ("POST", "any.test", page("null"), None)]
RULES = [([], BY_DEFAULT), (ALLOWED, WHEN_ALLOWED), (["*"], WHEN_ALL_ARE_ALLOWED)]


async def check_rules(client, cases, body):
    for case in cases:
        method, host, headers, cause = case
        path, data = ("/v1/models", None) if method == "GET" else (CHAT, body)
        async with client.request(
            method, path, data=data, headers=headers | {"Host": host}
        ) as reply:
            assert reply.status == (403 if cause else 200), case
            if cause:
                error = (await reply.json())["error"]
                assert error["code"] == "origin_not_allowed"
                assert cause in error["message"], case
                assert "--allowed-origins" in error["message"]


@pytest.mark.parametrize(("allowed", "cases"), RULES, ids=["default", "some", "all"])
async def test_who_is_served(rig, allowed, cases):
    await rig.start(1, allowed_origins=allowed)
    await check_rules(rig.client, cases, encode(chat()))
    served = [case for case in cases if case[0] == "POST" and not case[3]]
    assert len(rig.engines[0].received) == len(served)


async def test_an_api_key_lifts_the_rules(rig):
    await rig.start(1, api_key=["k"])
    headers = page("http://gpu-box") | {"Host": "gpu-box", "Authorization": "Bearer k"}
    assert (await rig.post(chat(), headers=headers)).status == 200


async def test_an_admin_key_does_not_lift_them(rig):
    await rig.start(1, admin_key=ADMIN_KEY)
    program = {"Host": "gpu-box", "Authorization": f"Bearer {ADMIN_KEY}"}
    assert (await rig.client.get("/status.json", headers=program)).status == 200
    assert (await rig.client.get("/status.json", headers=program | CHROME)).status == 403


@pytest.fixture
def browser(monkeypatch):
    """A browser to which every name under .test is this machine, as it is after rebinding."""
    if not (BROWSER and DRIVER):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.add_argument("--host-resolver-rules=MAP *.test 127.0.0.1")
    monkeypatch.setattr(webdriver, "ChromeOptions", lambda: options)
    with open_browser() as browser:
        yield browser


async def test_real_pages(rig, browser):
    site = await rig.new_engine("site")  # Any reply of another server will do for a page.
    await rig.start(1, allowed_origins=[f"http://app.test:{site.port}"])
    port, received = rig.address[1], rig.engines[0].received
    post = {"method": "POST", "body": json.dumps(chat())}

    async def fetch(url, **options):
        script = "return fetch(...arguments).then((reply) => reply.status)"
        return await asyncio.to_thread(browser.execute_script, script, url, options)

    await asyncio.to_thread(browser.get, f"http://evil.test:{site.port}/")
    await fetch(rig.router.url + CHAT, mode="no-cors", **post)
    await fetch(rig.router.url + "/version", mode="no-cors")
    await asyncio.to_thread(browser.get, f"http://evil.test:{port}/status")
    assert await fetch("/status.json", referrerPolicy="no-referrer") == 403
    assert await fetch(CHAT, **post) == 403
    assert not received

    await asyncio.to_thread(browser.get, f"http://localhost:{port}/health")
    assert await fetch("/status.json") == await fetch(CHAT, **post) == 200
    await asyncio.to_thread(browser.get, f"http://app.test:{site.port}/")
    as_json = {"Content-Type": "application/json"}  # which takes a preflight
    assert await fetch(f"http://gpu-box.test:{port}{CHAT}", headers=as_json, **post) == 200
    assert len(received) == 2
