"""Named clients on one real engine: none can read, replace or detect what another has sent."""

import json
import secrets

import anthropic
import openai
import pytest

from tests.bodies import b64, data_url, image_part, user
from tests.cli.process import Server, eventually
from tests.vllm.fleets import MODEL, QUESTION, ask, client, metric, picture

CLIENTS = [
    {"name": "a", "api_key": "a"},
    {"name": "b", "api_key": "b", "priority": "low"},
    {"name": "c", "api_key": "c", "cache_group": "unscoped"},
]


@pytest.fixture(scope="module")
def engine(started):
    return started.engine_url("engine-0")


@pytest.fixture(scope="module")
def url(engine, tmp_path_factory):
    (config := tmp_path_factory.mktemp("clients") / "limpet.yaml").write_text(
        json.dumps({"engines": [engine], "clients": CLIENTS, "admin_key": "admin"})
    )
    with Server("route", "--config", config) as router:
        yield router.wait_until_ready().url


def in_chat(url, key, file):
    return ask(url, file, QUESTION, key=key).parse().usage.prompt_tokens_details.cached_tokens


def in_responses(url, key, file, as_tool_output=False):
    content = [{"type": "input_image", "image_url": data_url(file), "detail": "auto"}]
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": content}
    said = {"role": "assistant", "content": "Let me look."}
    items = [said, call, output] if as_tool_output else [{"role": "user", "content": content}]
    reply = client(url, key).responses.create(model=MODEL, input=items, max_output_tokens=16)
    return reply.usage.input_tokens_details.cached_tokens


def in_tool_output(url, key, file):
    return in_responses(url, key, file, as_tool_output=True)


def test_a_uuid_is_its_clients_own(url):
    def colour(key, part):
        reply = ask(url, part | {"uuid": "page-1"}, QUESTION, tokens=8, key=key)
        return reply.parse().choices[0].message.content.lower()

    alone = {"type": "image_url", "image_url": None}
    assert "red" in colour("a", image_part(picture(0, "red")))
    for stranger in "bc":
        with pytest.raises(openai.BadRequestError, match="Cache miss"):
            colour(stranger, alone)
    assert "blue" in colour("b", image_part(picture(0, "blue")))
    assert "red" in colour("a", alone)
    assert "blue" in colour("b", alone)


def test_a_prompt_is_cached_for_its_own_client_alone(url):
    text = " ".join(secrets.token_hex(1) for _ in range(60))

    def cached(key):
        return ask(url, text, key=key).parse().usage.prompt_tokens_details.cached_tokens

    assert [bool(cached(key)) for key in "abcab"] == [False, False, False, True, True]


@pytest.mark.parametrize("send", [in_chat, in_responses, in_tool_output])
def test_a_picture_is_cached_for_its_own_client_alone(url, engine, send):
    file = picture(secrets.token_hex())

    def hits(key):
        before = [metric(engine, f"vllm:mm_cache_{name}_total") for name in ("queries", "hits")]
        cached_tokens = send(url, key, file)
        eventually(lambda: metric(engine, "vllm:mm_cache_queries_total") > before[0])
        return metric(engine, "vllm:mm_cache_hits_total") - before[1], bool(cached_tokens)

    assert [hits(key)[0] for key in "abc"] == [0, 0, 0]
    assert hits("a") == (1, True)


def test_an_anthropic_image_is_only_for_the_unscoped_group(url):
    def send(key):
        source = {"type": "base64", "media_type": "image/png", "data": b64(picture(1))}
        messages = [user({"type": "image", "source": source}, QUESTION)]
        sdk = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
        return sdk.messages.create(model=MODEL, messages=messages, max_tokens=4)

    assert send("c").content[0].text
    with pytest.raises(anthropic.BadRequestError, match="cache_group: unscoped"):
        send("a")


def test_a_background_response_is_its_clients_own_and_is_counted(url):
    def output_tokens():
        return metric(url, "limpet_client_output_tokens_total", key="b")

    own, other, before = client(url, "b").responses, client(url, "a").responses, output_tokens()
    options = {"model": MODEL, "max_output_tokens": 16}
    made = own.create(input="Hello", background=True, extra_body={"priority": -9}, **options)
    eventually(lambda: own.retrieve(made.id).usage)
    eventually(lambda: output_tokens() == before + own.retrieve(made.id).usage.output_tokens)
    assert own.create(input="Go on", previous_response_id=made.id, **options).output_text
    for reach in (other.retrieve, other.cancel):
        with pytest.raises(openai.NotFoundError):
            reach(made.id)
