"""An engine with no key keeps web pages away as a router does, and serves those it allows."""

import json

import pytest
from pydantic import ValidationError

from limpet.engine.settings import EngineSettings
from limpet.router.http.browsers import BROWSER_MARKS
from tests.router.rig import CHAT
from tests.router.test_browsers import BY_DEFAULT, PREFLIGHT, RULES, check_rules, page

BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.mark.parametrize(("allowed", "cases"), RULES, ids=["default", "some", "all"])
async def test_who_is_served(start, allowed, cases):
    engine = await start(allowed_origins=allowed)
    await check_rules(engine.http, cases, json.dumps(BODY))


async def test_it_serves_a_browser_whose_marks_a_router_has_taken_off(engine):
    def unmarked(headers):
        return {name: value for name, value in headers.items() if name.lower() not in BROWSER_MARKS}

    cases = [
        (method, "engine:8000", unmarked(headers), None)
        for method, _, headers, cause in BY_DEFAULT
        if cause and method != "OPTIONS"
    ]
    await check_rules(engine.http, cases, json.dumps(BODY))


@pytest.mark.parametrize(
    ("allowed", "granted"),
    [([], None), (["https://b.test"], None), (["https://A.test/"], "https://a.test"), (["*"], "*")],
)
async def test_only_an_allowed_page_may_read_and_a_key_lifts_the_rules(start, allowed, granted):
    engine = await start(allowed_origins=allowed, api_key=["k"])
    headers = page("https://a.test", "cross-site") | {"Host": "gpu-box"}
    asking = PREFLIGHT | {"Access-Control-Request-Headers": "authorization"}
    replies = [await engine.http.options(CHAT, headers=headers | asking)]
    assert replies[0].headers.get("Access-Control-Allow-Headers") == (granted and "authorization")
    for key, body in [("k", BODY | {"stream": True}), ("k", {}), ("wrong", BODY)]:
        keyed = headers | {"Authorization": f"Bearer {key}"}
        replies.append(await engine.http.post(CHAT, json=body, headers=keyed))
        await replies[-1].read()
    assert [reply.status for reply in replies] == [204, 200, 400, 401]
    assert {reply.headers.get("Access-Control-Allow-Origin") for reply in replies} == {granted}


@pytest.mark.parametrize("origin", ["app.test", "null", "https://app.test/page", "https://*.test"])
def test_what_is_no_origin_stops_the_start(origin):
    with pytest.raises(ValidationError, match="expected an origin"):
        EngineSettings(allowed_origins=[origin])
