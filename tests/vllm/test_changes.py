"""Adapters, sleep and edits of the config file, on real vLLM and under load."""

import json
import os
import shlex
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from tests.cli.process import Server, get, run
from tests.vllm.fleets import ENGINES, FLAGS, MODEL, VARIABLES, client, engine_of

pytestmark = pytest.mark.timeout(2400)

# vLLM runs adapters only in half precision. The context is set in the file.
LORA = [*FLAGS, "--dtype", "bfloat16", "--enable-lora", "--max-lora-rank", "8"]
del LORA[(at := LORA.index("--max-model-len")) : at + 2]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return tmp_path_factory.mktemp("up") / "limpet.yaml"


def write(config, length):
    settings = {"backend": "vllm", "model": MODEL, "engines": 2, "admin_key": "admin"}
    settings |= {"max_model_len": length, "vllm_args": shlex.join(LORA)}
    config.write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def fleet(config):
    write(config, 1024)
    with Server("up", "--config", config, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", **VARIABLES) as up:
        yield up.wait_until_ready()


def save_adapter(folder, seed):
    torch.manual_seed(seed)
    layers = r".*text_model.*\.(q|v|o)_proj"
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=layers, init_lora_weights=False)
    get_peft_model(AutoModelForImageTextToText.from_pretrained(MODEL), lora).save_pretrained(folder)


def complete(fleet, model, session):
    """Its engine, its first token's log probability, and how much of its prompt was cached."""
    raw = client(fleet.url).completions.with_raw_response.create(
        model=model,
        prompt="The limpet holds on to its rock. " * 12,
        max_tokens=1,
        temperature=0,
        logprobs=1,
        extra_headers={"x-session-id": str(session)},
    )
    reply = raw.parse()
    cached = reply.usage.prompt_tokens_details
    return engine_of(raw), reply.choices[0].logprobs.token_logprobs[0], cached.cached_tokens


def on_each_engine(fleet, model):
    first = {}
    for session in range(40):
        engine, *answer = complete(fleet, model, session)
        first.setdefault(engine, answer)
        if len(first) == len(ENGINES):
            return [first[name] for name in ENGINES]
    raise AssertionError(f"only {list(first)} answered")


@contextmanager
def under_load(fleet, model):
    answers, is_over = [], False

    def keep_asking():
        while not is_over:
            answers.append(complete(fleet, model, len(answers)))

    with ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(keep_asking) for _ in range(2)]
        try:
            yield answers
        finally:
            is_over = True
        for each in clients:
            each.result()
    assert answers
    print(f"{len(answers)} requests, and none failed")


def call(fleet, method, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(fleet.url + path, data, {"x-api-key": "admin"}, method=method)
    with urllib.request.urlopen(request, timeout=300) as reply:
        return json.load(reply)


def status(fleet):
    return json.loads(get(f"{fleet.url}/status.json")[1])


def contexts(fleet):
    lists = (json.loads(get(f"{fleet.engine_url(name)}/v1/models")[1]) for name in ENGINES)
    return [each["data"][0]["max_model_len"] for each in lists]


def test_an_adapter_that_is_replaced_in_its_folder_misses_the_old_cache(fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    body = {"lora_name": "tuned", "lora_path": str(folder)}
    save_adapter(folder, seed=0)
    loaded = call(fleet, "POST", "/v1/load_lora_adapter", body)
    assert [each["status"] for each in loaded["engines"]] == [200, 200]
    first = on_each_engine(fleet, "tuned")
    assert first[0] == first[1] != on_each_engine(fleet, MODEL)[0]
    assert all(cached for _, cached in on_each_engine(fleet, "tuned"))

    save_adapter(folder, seed=1)
    flags = "--router", fleet.url, "--admin-key", "admin"
    assert run("admin", "adapters", "load", "tuned", folder, *flags).returncode == 0
    second = on_each_engine(fleet, "tuned")
    assert second[0] == second[1] != first[0]
    assert second[0][1] == 0


def test_an_edit_rolls_and_a_bad_one_is_undone_while_the_adapter_is_served(fleet, config):
    with under_load(fleet, "tuned") as answers:
        write(config, 2048)
        fleet.wait_for(lambda: "Every engine runs as the config file says" in fleet.output, 1200)
        assert contexts(fleet) == [2048, 2048]

        untouched = fleet.engine_pids("engine-1")
        write(config, 99_999_999)
        fleet.wait_for(lambda: (status(fleet)["change"] or {}).get("state") == "undone", 1200)
    assert "max_model_len" in status(fleet)["change"]["cause"]
    assert (fleet.engine_pids("engine-1"), contexts(fleet)) == (untouched, [2048, 2048])
    assert {engine for engine, *_ in answers} == set(ENGINES)
    assert len({tuple(each[:1]) for each in on_each_engine(fleet, "tuned")}) == 1


def test_sleep_and_waking_lose_no_request(fleet):
    with under_load(fleet, MODEL) as answers:
        fleet.wait_for(lambda: answers)
        call(fleet, "POST", "/sleep?level=0")
        assert call(fleet, "GET", "/is_sleeping")["is_sleeping"]
        fleet.wait_for(lambda: status(fleet)["queued_requests"] == 2)
        call(fleet, "POST", "/wake_up")
    assert call(fleet, "GET", "/get_world_size")["world_size"] == 2


def test_a_pause_that_keeps_requests_loses_none(fleet):
    with under_load(fleet, MODEL) as answers:
        fleet.wait_for(lambda: answers)
        call(fleet, "POST", "/pause?mode=keep")
        assert call(fleet, "GET", "/is_paused")["is_paused"]
        assert status(fleet)["verdict"] == "paused"
        call(fleet, "POST", "/resume")
    assert not call(fleet, "GET", "/is_paused")["is_paused"]


def test_an_engine_that_restarts_after_a_weight_update_waits_for_the_next(fleet):
    def update():
        call(fleet, "POST", "/collective_rpc", {"method": "reload_weights"})

    update()
    assert call(fleet, "GET", "/weight_info")["weight_version"].startswith("limpet-")
    os.kill(fleet.engine_pids("engine-0")[-1], signal.SIGKILL)
    fleet.wait_for(lambda: status(fleet)["engines"][0]["state"] == "stale")
    assert {complete(fleet, MODEL, session)[0] for session in range(8)} == {"engine-1"}
    call(fleet, "POST", "/admin/engines/engine-0/resume")
    assert status(fleet)["engines"][0]["state"] == "stale"
    update()
    assert len(on_each_engine(fleet, MODEL)) == 2
