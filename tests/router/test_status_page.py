"""The status page, in a real browser."""

import asyncio
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from selenium.webdriver import Keys

from limpet.router.placement.policy import Reason
from tests.batch.jobs import line
from tests.batch.replies import completion
from tests.batch.script import Script
from tests.bodies import chat, image
from tests.browser import BROWSER, DRIVER, open_browser
from tests.router.contrast import FAINT_TEXTS
from tests.router.rig import ADMIN_KEY
from tests.router.test_accounts import report_usage
from tests.router.test_hit_rates import until_first_read, vllm_tokens
from tests.router.test_verdict import clock as clock
from tests.waiting import until

ENGINE = "<img src=x onerror=alert(1)>"
MODEL = "</small><script>alert(2)</script>&amp;"
OUTAGE = "not up for 10 min: Connection refused"


class Page:
    """Calls the browser from a thread, since the router needs this one's event loop."""

    def __init__(self, browser):
        self.browser = browser

    async def open(self, url):
        await asyncio.to_thread(self.browser.get, url)

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self.browser.execute_script, script, *arguments)

    async def type(self, selector, text):
        field = await asyncio.to_thread(self.browser.find_element, "css selector", selector)
        await asyncio.to_thread(field.send_keys, text)

    async def visible(self, selector):
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((each) => each.checkVisibility()).map((each) => each.innerText)"""
        return await self.run(script, selector)

    async def shows(self, selector, *texts):
        async def does():
            return await self.visible(selector) == list(texts)

        await until(does)


@pytest.fixture(scope="module")
def browser():
    if not (BROWSER and DRIVER):
        pytest.skip("needs chromium and chromedriver")
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    browser.get_log("browser")
    yield Page(browser)
    browser.get("about:blank")


async def test_the_shell_is_open_and_holds_no_data(rig):
    rig.engines = [await rig.new_engine("private-name")]
    await rig.new_router(api_key=["secret"])
    for path in ("/", "/status", "/status/"):
        reply = await rig.client.get(path)
        assert (reply.status, reply.url.path) == (200, "/status")
        assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
        assert "private-name" not in await reply.text()
    assert (await rig.client.post("/status")).status == 404
    assert (await rig.client.get("/status/..%2fstatus.py")).status == 404


async def test_every_reason_has_a_meaning(rig):
    await rig.start(1)
    assert (await (await rig.client.get("/status.json")).json())["reasons"].keys() == set(Reason)


async def test_names_stay_text_and_figures_stay_live(rig, page):
    busy = await rig.new_engine(ENGINE, models=[MODEL], metrics=vllm_tokens(0, 0))
    rig.engines = [busy, sick := await rig.new_engine("sick")]
    router = await rig.new_router(max_in_flight=1)
    await until_first_read(rig)
    await page.open(router.url)
    await page.shows(".name", ENGINE, "sick")
    assert await page.visible(".models") == [MODEL, "m"]
    assert await page.visible("#verdict, #prompt b") == ["Serving", "\N{EN DASH}"]
    assert await page.run("return document.querySelector('main img, main script')") is None

    await rig.post(chat(image(1), model=MODEL))
    release = busy.hold()
    requests = [rig.post_soon(chat(image(1), model=MODEL)) for _ in range(3)]
    await rig.until_metric("limpet_queued_requests", 2)
    busy.metrics, sick.health = vllm_tokens(300, 1200, mm=(3, 4)), 503
    await page.shows("#verdict, #prompt b, #health b, #load b", "Degraded", "25.0%", "1/2", "1")
    assert await page.visible(".name") == ["sick", ENGINE]
    assert "503" in (await page.visible(".trouble"))[0]
    assert await page.visible("#prompt p") == [
        "300 of 1,200 came from a cache · counted by 1 of 2 engines"
    ]
    assert "limpet replay" in (await page.visible("#prompt small"))[0]
    assert await page.visible(".prompt b") == ["\N{EN DASH}", "25.0%"]
    assert (await page.visible(".mm :is(b, small)"))[-2:] == ["75.0%", "processor"]
    assert await page.visible("[data-cache=processor] b") == ["75.0%"]
    assert "nothing on the GPU" in (await page.visible("[data-cache=processor] span"))[0]
    assert (await page.visible("#load p"))[0].startswith("2 queued")
    assert await page.visible("#decisions :is(code, b)") == ["home", "100.0%"]
    assert page.browser.get_log("browser") == []  # such as a breach of its security policy
    release.set()
    await asyncio.gather(*requests)


async def test_it_shows_how_far_each_batch_is(rig, page, tmp_path):
    await rig.start(1, batch_dir=tmp_path, max_in_flight=1)
    [engine] = rig.engines

    async def answer_once(request):
        engine.hold()
        return web.json_response(completion())

    engine.answer = answer_once
    async with Script(rig.router.url) as script:
        batch = await script.submit(map(line, "abcd"))
    await page.open(rig.router.url)
    cells = "#batches :is(.id, .badge, .gauge b, .completed)"
    await page.shows(cells, batch.id, "in progress", "25.0%", "1 of 4")


async def test_it_shows_who_used_what_and_who_waits(rig, page):
    rig.engines = [await rig.new_engine("a", models=[MODEL])]
    rig.router = await rig.new_router(admin_key=ADMIN_KEY, max_in_flight=2)
    await rig.post(chat(model=MODEL))
    report_usage(rig.engines[0])
    await rig.post(chat(model=MODEL))
    await rig.admin("POST", "pause")
    held = rig.post_soon(chat(model=MODEL), headers={"x-limpet-priority": "low"})
    await page.open(rig.router.url)
    await page.shows("#verdict, .model, .waiting, .limit", "Paused", MODEL, "1 low", "of 2")
    client, priority, requests, oldest = await page.visible("#queue td > *")
    assert (client, priority, requests, oldest[-2:]) == ("anonymous", "low", "1", " s")
    assert (await page.visible("#queue p"))[0].startswith("paused since ")
    assert await page.visible("#usage td > *") == [
        *("anonymous", MODEL, "1 reply reported no usage"),
        *("2", "0.00 s", "90", "64", "7"),
    ]
    await rig.admin("POST", "resume")
    await held


async def test_it_asks_for_the_key_once(rig, page):
    await rig.start(1, api_key=["secret"])
    await page.open(rig.router.url)
    await page.shows("#verdict, .name, #refused", "Locked")
    await page.type("#key", "wrong\n")
    await page.shows("#refused, .name", "The router refused that key.")
    await page.type("#key", "secret\n")
    await page.shows("#login, .name", "e0")
    urls = await page.run("return [location.href, ...performance.getEntries().map((e) => e.name)]")
    assert "secret" not in str(urls)
    assert await page.run("return localStorage.length + document.cookie.length") == 0
    await page.open(rig.router.url)
    await page.shows("#login, .name", "e0")


async def test_the_badge_follows_failed_requests(rig, page):
    await rig.start(2)
    for engine in rig.engines:
        engine.fail_with(500)
    for _ in range(4):
        await rig.post(chat())
    await page.open(rig.router.url)
    await page.shows(
        "#verdict, #causes", "Failing", "4 of the last 4 requests for m failed with 500."
    )
    assert await page.visible("#requests :is(b, p)") == ["100.0%", "4 of 4 requests"]
    assert "100.0%" in await page.visible(".failed")


async def test_it_charts_what_happened_before_it_opened_and_can_be_read(rig, page, clock):
    [engine] = (await rig.start(1)).engines
    await rig.post(chat())
    engine.fail_with(500)
    await rig.post(chat())
    clock.ahead += 600
    await page.open(rig.router.url)
    await page.shows("#past-failures span[title]", *[""] * 11)
    [summary] = await page.visible("#past-failures p")
    assert re.match(r"1 failed, 0 given up, most at \d+:\d\d", summary)
    bars = """return [...document.querySelectorAll("#past-requests u")]
        .filter((bar) => bar.offsetHeight).map((bar) => bar.parentElement.title)"""
    assert await page.run(bars) == ["10 minutes ago: 2 requests"]
    assert (await page.visible("#prompt p"))[0].split(" · ")[1] == "counted by 0 of 1 engine"

    rig.callback(page.browser.execute_cdp_cmd, "Emulation.setEmulatedMedia", {"features": []})
    for scheme in ("light", "dark"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert await page.run(FAINT_TEXTS) == []


async def test_a_past_minute_can_be_read_by_keyboard_and_by_touch(rig, page, clock):
    await rig.start(1)
    await rig.post(chat())
    clock.ahead += 180
    await page.open(rig.router.url)
    await page.shows("#past-requests span[title]", *[""] * 4)

    async def shows_picked(age, figure):
        async def does():
            when, requests = await page.visible("#past-requests small, #picker span")
            return (when.rpartition(": ")[2], requests.partition(" · ")[2]) == (figure, age)

        await until(does)

    await shows_picked("This minute", "0 requests")
    await page.type("#picked", Keys.LEFT * 3)
    await shows_picked("3 minutes ago", "1 request")
    clock.ahead += 60
    await shows_picked("4 minutes ago", "1 request")
    await page.type("#picked", Keys.END)
    await shows_picked("This minute", "0 requests")

    point = await page.run("""const bar = document.querySelector("#past-waits span[title]");
        bar.scrollIntoView({block: "center"});
        const {x, y, width} = bar.getBoundingClientRect();
        return {x: x + width / 2, y: y + 5}""")
    for kind, points in (("touchStart", [point]), ("touchEnd", [])):
        touch = {"type": kind, "touchPoints": points}
        page.browser.execute_cdp_cmd("Input.dispatchTouchEvent", touch)
    await shows_picked("4 minutes ago", "1 request")
    time = (await page.visible("#picker span"))[0].partition(" · ")[0]
    assert f"a minute, at {time}" in (await page.visible("#past-requests p"))[0]


async def test_it_shows_aliases_and_a_drain_is_no_fault(rig, page):
    await rig.start(2, admin_key=ADMIN_KEY, aliases={ENGINE: "m", "next": MODEL})
    await rig.admin("POST", "engines/e0/drain")
    rig.engines[0].kill()
    await rig.post(chat(next(rig.images_at_home_on(rig.engines[0]))))
    await page.open(rig.router.url)
    await page.shows(".badge[data-tone=idle]", "down, drained")
    assert await page.visible("#verdict, #health p, #decisions code") == [
        *("Serving", "1 drained", "drained")
    ]
    assert await page.visible("#aliases td > :not(:empty)") == [
        *(ENGINE, "m"),
        *("next", MODEL, "no engine lists this model"),
    ]


async def test_a_start_is_neutral_until_it_is_overdue(rig, page):
    rig.engines = [await rig.new_engine("loading", health=503)]
    router = await rig.new_router(healthy=0)
    await page.open(router.url)
    await page.shows(".badge[data-tone=idle]", "Starting", "starting")
    router.fleet.engines[0].since -= 600
    await page.shows(".badge:not([data-tone=idle])", "Not ready", "starting")


async def test_a_retried_request_counts_once(rig, page):
    await rig.start(2)
    busy, _ = rig.engines
    busy.fail_with(429)
    await rig.post(chat(next(rig.images_at_home_on(busy))))
    await page.open(rig.router.url)
    await page.shows("#requests p, #placed", "0 of 1 request", "2 attempts, 1 retried")
    assert await page.visible(".served, .retried:not(:empty)") == ["0", "1 retried", "1"]


async def test_it_shows_an_engine_that_never_came_and_then_a_stop(rig, page):
    rig.engines = [good := await rig.new_engine("good"), dead := await rig.new_engine("dead")]
    dead.kill()
    router = await rig.new_router(healthy=1)
    await until(lambda: router.fleet.engines[1].trouble)
    router.fleet.engines[1].since -= 600
    await page.open(router.url)
    await page.shows("#verdict, .trouble:not(:empty)", "Degraded", OUTAGE)
    assert await page.visible("#causes") == [f"dead is starting, {OUTAGE}."]

    release = good.hold()
    held = rig.post_soon(chat())
    await until(lambda: good.open_requests)
    draining = asyncio.create_task(router.drain())
    await page.shows("#verdict", "Stopping")
    release.set()
    await asyncio.gather(held, draining)


async def test_a_key_that_is_too_long_leads_back_to_the_form(rig, page):
    await rig.start(1, api_key=["secret"])
    await page.open(rig.router.url)
    await page.shows("#verdict", "Locked")
    for length in (8185, 9000):  # the router turns down the first, and the page the second
        await page.run("document.querySelector('#key').value = 'k'.repeat(arguments[0])", length)
        await page.type("#key", "\n")
        await page.shows("#verdict, #alarm, #login button", "Locked", "Show the status")
    assert await page.visible("#refused") == ["That key is too long."]
    await page.type("#key", "secret\n")
    await page.shows("#login, .name", "e0")


async def test_it_needs_no_site_storage(rig, page):
    await rig.start(1, api_key=["secret"])
    block = "Object.defineProperty(window, 'sessionStorage', {get() { throw new DOMException() }})"
    send = page.browser.execute_cdp_cmd
    script = send("Page.addScriptToEvaluateOnNewDocument", {"source": block})
    rig.callback(send, "Page.removeScriptToEvaluateOnNewDocument", script)
    await page.open(rig.router.url)
    await page.shows("#verdict", "Locked")
    await page.type("#key", "secret\n")
    await page.shows("#verdict, .name", "Serving", "e0")


async def test_a_tab_that_was_hidden_is_stale_until_the_router_answers(rig, page):
    await rig.start(1)
    await page.open(rig.router.url)
    await page.shows("#verdict", "Serving")
    # These calls block the event loop, and so freeze the router.
    browser = page.browser
    tab = browser.current_window_handle
    browser.switch_to.new_window("tab")
    browser.close()
    browser.switch_to.window(tab)
    assert browser.find_element("css selector", "#verdict").text == "Stale"
    assert "These figures are from" in browser.find_element("css selector", "#causes").text
    await page.shows("#verdict, #causes, main.stale", "Serving")


async def test_behind_a_prefix_it_says_when_the_router_is_gone(rig, page):
    await rig.start(1)
    is_reachable = True

    async def relay(request):
        if not is_reachable:
            return web.Response(status=502)
        reply = await rig.client.get(f"/{request.match_info['path']}", allow_redirects=False)
        return web.Response(status=reply.status, headers=reply.headers, body=await reply.read())

    app = web.Application()
    app.router.add_get("/a/prefix/{path:.*}", relay)
    async with TestServer(app) as proxy:
        await page.open(str(proxy.make_url("/a/prefix/")))
        await page.shows("#verdict, .name", "Serving", "e0")
        assert page.browser.get_log("browser") == []
        is_reachable = False
        await page.shows("#verdict", "No answer")
        assert "not answering (HTTP 502). These figures are" in (await page.visible("#alarm"))[0]
        is_reachable = True
        await page.shows("#verdict, #alarm", "Serving")
    await page.shows("#verdict", "No answer")


async def test_200_engines_fit_a_phone_and_can_be_filtered(rig, page):
    rig.engines = [await rig.new_engine("v", models=["long" * 40])]
    router = await rig.new_router(healthy=200, data_parallel_size=200, health_interval=2)
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    await page.open(router.url)
    await page.shows(".name", *(f"v@{rank}" for rank in range(200)))
    assert await page.run("return document.documentElement.scrollWidth") <= 360
    await page.type("#filter", "V@199")
    await page.shows(".name", "v@199")


async def test_the_page_is_served_only_where_its_relative_links_work(rig):
    await rig.start(1)
    assert (await rig.client.head("/status")).headers["Cache-Control"] == "no-cache"
    assert (await rig.client.post("/status")).status == 404
    for path in ("/status//", "/status//poll.js", "/status/poll.js/"):
        assert (await rig.client.get(path, allow_redirects=False)).status == 404
