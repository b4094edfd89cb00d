"""A list that is split between two real engines gets the reply that one of them gives alone."""

import json
from contextlib import ExitStack
from urllib.request import Request, urlopen

import pytest

from tests.bodies import user
from tests.cli.process import Server
from tests.vllm.fleets import QUESTION, metric
from tests.vllm.test_names import TOLERANCE, Engine, new_image

pytestmark = pytest.mark.timeout(1200)

TEXTS = [f"{number * 7 % 16} is the number of this prompt" for number in range(16)]
ROLLOUTS = [[40 + number // 4] * 80 for number in range(16)]
GREEDY = {"model": "thin", "temperature": 0, "max_tokens": 4}
CASES = {
    "texts": {"prompt": TEXTS, "echo": True, "logprobs": 1, "prompt_logprobs": 1},
    "token ids": {"prompt": ROLLOUTS, "return_token_ids": True, "logprobs": 0},
    "seeded": {"prompt": TEXTS[:6], "n": 3, "temperature": 1, "seed": 7, "return_token_ids": True},
    "chats": {"messages": [[user(new_image(), QUESTION)] for _ in range(8)], "logprobs": True},
}


@pytest.fixture(scope="module")
def fleet(thin_model):
    """Yields the URLs of a router and of one of its two engines."""
    with ExitStack() as stack:
        engines = [stack.enter_context(Engine(thin_model, "--dtype", "float32")) for _ in range(2)]
        router = Server("route", *(f"--engine={engine.url}" for engine in engines))
        stack.enter_context(router).wait_until_ready()
        router.wait_for(lambda: metric(router.url, "limpet_engine_healthy") == 2)
        yield router.url, engines[0].url


def post(url, body, **parsing):
    """Returns the reply's headers and its JSON, less what the time and the caches decide."""
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions/batch"
    headers = {"Content-Type": "application/json", "X-Request-Id": "mine"}
    with urlopen(Request(url + route, json.dumps(body).encode(), headers)) as reply:
        document = json.load(reply, **parsing)
    del document["created"]
    if details := document["usage"].get("prompt_tokens_details"):
        details["cached_tokens"] = details["created_cache_tokens"] = None
    return reply.headers, document


@pytest.mark.parametrize("case", CASES)
def test_the_merged_reply_is_one_engines(fleet, case):
    router, engine = fleet
    body = GREEDY | CASES[case]
    # A logprob's last digits depend on which other prompts were in the engine's batch.
    _, direct = post(engine, body, parse_float=lambda x: pytest.approx(float(x), abs=TOLERANCE))
    answered = metric(engine, "vllm:request_success_total")
    headers, merged = post(router, body)
    assert headers["x-limpet-reason"] == "split"
    assert merged == direct
    share = metric(engine, "vllm:request_success_total") - answered
    assert 0 < share < len(merged["choices"])
