"""Engines take a model or a handler from more than a path and `model`. None gets past a key."""

import pytest

from tests.bodies import chat
from tests.router.rig import CHAT, in_both_modes
from tests.router.test_named_clients import ask, bearer, code, named
from tests.router.test_scoping import BY_URL, FILE, INLINE, asking

ADAPTER = "X-Amzn-SageMaker-Adapter-Identifier"
NOT_ALLOWED = (403, "model_not_allowed")
DECISION = {"model": "m", "state": "a page", "questions": {"a": {"type": "choice"}}}


async def start(rig, owner="vllm"):
    adapters = dict.fromkeys(("own", "secret", "default"), "m")
    rig.engines = [await rig.new_engine("e", owner=owner, adapters=adapters)]
    clients = [named("a", models=["default", "own"]), named("b")]
    clients.append(named("old", cache_group="unscoped"))
    await rig.new_router(clients=clients, aliases={"default": "m"})
    return rig.engines[0]


@in_both_modes
async def test_a_header_cannot_choose_another_adapter(rig):
    engine = await start(rig)
    for path in ("/invocations", CHAT):
        for headers in (
            [(ADAPTER, "secret")],
            [(ADAPTER.lower(), "own"), (ADAPTER.lower(), "secret")],
            [(ADAPTER, "own:latest")],
            [(ADAPTER, "default")],  # the router's alias, but an adapter's own name to the engine
        ):
            reply = await rig.post(chat(), path, headers=[*bearer("a-key").items(), *headers])
            assert await code(reply) == NOT_ALLOWED, headers
    assert not engine.received
    for name, adapter in (("a", "own"), ("b", "secret")):
        assert (await ask(rig, name, chat(), "/invocations", **{ADAPTER: adapter})).status == 200
        assert engine.received[-1].headers[ADAPTER] == adapter


async def test_a_field_cannot_choose_another_adapter(rig):
    engine = await start(rig)
    typed = BY_URL | {"type": "secret_url", "uuid": "1"}
    for path, body in (
        (CHAT, asking(typed)),
        ("/invocations", asking(typed | {"type": "input_secret"})),
        (f"{CHAT}/batch", {"model": "m", "messages": [asking(typed)["messages"]]}),
        ("/generate", {"model": "m", "text": "a", "lora_id": "0123"}),
        (CHAT, chat(Model="secret")),
    ):
        assert await code(await ask(rig, "a", body, path)) == NOT_ALLOWED, body
        assert not engine.received
        assert (await ask(rig, "b", body, path)).status == 200
        engine.received.clear()
    assert (await ask(rig, "a", asking(BY_URL, {"type": "input_text", "text": "a"}))).status == 200
    assert (await ask(rig, "a", asking({"type": "document"}), "/v1/messages")).status == 200


@pytest.mark.parametrize("body", [chat(model="m:latest"), chat(lora_path="own:latest")])
async def test_ollamas_tag_does_not_name_an_adapter_called_latest(rig, body):
    engine = await start(rig, "sglang")
    assert await code(await ask(rig, "a", body)) == NOT_ALLOWED
    assert not engine.received
    assert (await ask(rig, "b", body)).status == 200


@pytest.mark.parametrize(
    ("owner", "refused", "served"),
    [
        ("vllm", DECISION | {"images": [INLINE]}, DECISION),
        ("vllm", chat() | DECISION | {"videos": [INLINE]}, chat(FILE)),
        ("vllm", {"requestType": "NEW_SESSION"}, {"query": "a", "documents": ["b"]}),
        ("sglang", {"input": "a"}, {"prompt": "a"}),
        ("sglang", chat(FILE), chat()),
        ("another", {"inputs": "a"}, {"input": "a"}),
    ],
)
async def test_invocations_is_scoped_as_the_route_that_its_body_selects(
    rig, owner, refused, served
):
    engine = await start(rig, owner)
    assert await code(await ask(rig, "b", refused, "/invocations")) == (400, "cannot_be_scoped")
    assert not engine.received
    assert (await ask(rig, "b", served, "/invocations")).status == 200
    assert (await ask(rig, "old", refused, "/invocations")).status == 200
