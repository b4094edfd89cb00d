"""Files go to real vLLM by name. No answer may differ from a direct one, and no engine may die.

These tests use the thin random model, which takes video and starts in a minute. A direct request
has no name, so it shares no cache entry with a routed one, and the engine can be its own reference.
"""

import io
import json
import secrets
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import combinations, count
from random import Random

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText

from limpet.tools.bench.fleet.media import clip_mp4
from tests.bodies import b64, image_part, user
from tests.cli.process import Server, eventually, get, run
from tests.ports import free_port
from tests.vllm.fleets import QUESTION, client, embed, metric, vllm_serve

pytestmark = pytest.mark.timeout(1200)

# This processor cache has room for about eight of these images.
FLAGS = shlex.split(
    "--served-model-name thin --max-model-len 4096 --enforce-eager --block-size 32 "
    '--mm-processor-cache-gb 0.01 --limit-mm-per-prompt \'{"image": 4, "video": 1}\' '
    '--media-io-kwargs \'{"video": {"num_frames": 4}}\' --enable-prompt-tokens-details'
)
TOLERANCE = 0.001
COPIES = 6
_seeds = count()


def new_image():
    """It is not compressed, so that it is large enough for its copies to wait for each other."""
    colours = Image.frombytes("RGB", (2, 2), Random(next(_seeds)).randbytes(12))
    colours.resize((448, 448)).save(file := io.BytesIO(), "PNG", compress_level=0)
    return image_part(file.getvalue())


def new_video():
    url = f"data:video/mp4;base64,{b64(clip_mp4(next(_seeds), seconds=2))}"
    return {"type": "video_url", "video_url": {"url": url}}


both_kinds = pytest.mark.parametrize("new_file", [new_image, new_video])


def chat(url, *parts, key="none", model="thin", stream=False, max_tokens=1, **options):
    """Returns the log probabilities of the likeliest first tokens."""
    reply = client(url, key).chat.completions.create(
        model=model,
        messages=[user(*parts, QUESTION)],
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        top_logprobs=5,
        stream=stream,
        extra_body={"ignore_eos": True, **options},
    )
    choices = [each.choices[0] for each in (reply if stream else [reply])]
    assert choices[-1].finish_reason == "length"
    first = next(choice.logprobs.content[0] for choice in choices if choice.logprobs)
    return [each.logprob for each in first.top_logprobs]


def respond(url, image, store):
    content = [
        {"type": "input_image", "image_url": image["image_url"]["url"], "detail": "auto"},
        {"type": "input_text", "text": QUESTION},
    ]
    reply = client(url).responses.create(
        model="thin",
        input=[{"role": "user", "content": content}],
        max_output_tokens=16,
        temperature=0,
        include=["message.output_text.logprobs"],
        top_logprobs=5,
        store=store,
    )
    return [each.logprob for each in reply.output[0].content[0].logprobs[0].top_logprobs]


def same_as(answer):
    return pytest.approx(answer, abs=TOLERANCE)


def told_apart(answers):
    """Returns answers that differ. If two were alike, a mix-up of their files would not show."""
    assert all(one != same_as(other) for one, other in combinations(answers, 2))
    return answers


class Engine:
    """One `vllm serve`, which keeps its address when it is restarted."""

    def __init__(self, model, *flags):
        self._arguments = (str(model), *FLAGS, *flags)
        self._port = free_port()
        self._process = ExitStack()

    def __enter__(self):
        self.url = self._process.enter_context(vllm_serve(*self._arguments, port=self._port))
        return self

    def __exit__(self, *_):
        self._process.close()

    def restart(self):
        self.__exit__()
        self.__enter__()


class Router(Server):
    def counts(self):
        """The files that went by name, and the requests that had to go again whole."""
        names = ("limpet_files_not_sent_total", "limpet_name_misses_total")
        return tuple(metric(self.url, name, key="admin") for name in names)

    def expect(self, *, by_name, misses):
        try:
            eventually(lambda: self.counts() == (by_name, misses), timeout=5)
        finally:
            assert self.counts() == (by_name, misses)

    def engine_status(self):
        return json.loads(get(f"{self.url}/status.json", "admin")[1])["engines"][0]


@contextmanager
def router_for(engine, *flags):
    """Yields a router that has sent no file yet. Afterwards the engine must still be up."""
    with Router("route", "--engine", engine.url, *flags) as router:
        yield router.wait_until_ready()
        assert get(f"{engine.url}/health")[0] == 200
        assert router.engine_status()["state"] == "up"
        assert metric(router.url, "limpet_retries_total", key="admin") == 0


@pytest.fixture(scope="module")
def engine(thin_model):
    with Engine(thin_model, "--dtype", "float32") as engine:
        # A first request is slow, and the router waits only briefly to learn if names are safe.
        chat(engine.url, new_image())
        yield engine


@pytest.fixture
def router(engine):
    with router_for(engine) as router:
        yield router


@both_kinds
@pytest.mark.parametrize("stream", [False, True])
def test_a_repeat_goes_by_name(engine, router, new_file, stream):
    files = [new_file(), new_file()]
    direct = told_apart([chat(engine.url, file) for file in files])
    for number in (0, 1, 0, 1):
        assert chat(router.url, files[number], stream=stream) == same_as(direct[number])
    router.expect(by_name=2, misses=0)


def test_a_new_image_goes_whole_beside_the_names_of_the_old_ones(engine, router):
    images = [new_image() for _ in range(4)]
    turns = [images[:length] for length in (1, 2, 3, 4)]
    direct = told_apart([chat(engine.url, *turn) for turn in turns])
    assert [chat(router.url, *turn) for turn in turns] == list(map(same_as, direct))
    router.expect(by_name=1 + 2 + 3, misses=0)


def test_a_cache_that_evicts_all_the_time_changes_no_answer(engine, router):
    parts = [new_file() for new_file in (new_image, new_image, new_video) * 5]
    files = len(parts)
    direct = told_apart([chat(engine.url, part) for part in parts])

    def ask(number, stream):
        assert chat(router.url, parts[number], stream=stream) == same_as(direct[number])

    # Each file has been evicted when its turn comes round again, and is then asked for twice.
    for number in range(files):
        ask(number, stream=False)
    for number in range(files):
        ask(number, stream=number % 2 == 0)
        ask(number, stream=number % 2 == 1)
    router.expect(by_name=files, misses=files)

    # Now other requests also evict a file while its name is on the way to the engine's core.
    numbers = Random(0).choices(range(files), k=8 * files)
    with ThreadPoolExecutor(6) as clients:
        list(clients.map(ask, numbers, [True, False] * (4 * files)))
    assert min(router.counts()) > files


@both_kinds
@pytest.mark.parametrize("stream", [False, True])
def test_copies_that_arrive_together_send_the_file_once(engine, router, new_file, stream):
    file = new_file()
    direct = chat(engine.url, file)

    def ask(_):
        return chat(router.url, file, stream=stream, max_tokens=32)

    with ThreadPoolExecutor(COPIES) as clients:
        assert list(clients.map(ask, range(COPIES))) == [same_as(direct)] * COPIES
    router.expect(by_name=COPIES - 1, misses=0)


@both_kinds
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "options"),
    [("", {"allowed_token_ids": [10**6]}), ("", {"top_p": 7}), ("long " * 800, {})],
    ids=["unknown token", "wrong parameter", "too long"],
)
def test_a_refused_request_spoils_no_later_one(engine, router, new_file, stream, text, options):
    """vLLM may refuse a request when its API process has cached the file and its core has not."""
    file = new_file()
    direct = chat(engine.url, file)
    for _ in range(2):  # The refused request carries the file at first, and then only its name.
        with pytest.raises(openai.APIError) as refusal:
            chat(router.url, file, text, stream=stream, **options)
        assert refusal.value.body["code"] == 400
        for _ in range(2):
            assert chat(router.url, file, stream=stream) == same_as(direct)
    eventually(lambda: router.counts()[0] >= 2)


def test_a_response_goes_by_name_unless_it_is_stored(engine, router):
    images = [new_image(), new_image()]
    direct = told_apart([respond(engine.url, image, store=False) for image in images])
    for store in (False, False, True):
        assert [respond(router.url, image, store) for image in images] == list(map(same_as, direct))
    router.expect(by_name=2, misses=0)


@both_kinds
def test_each_named_client_sends_a_file_once_and_keeps_its_own_uuids(engine, tmp_path, new_file):
    clients = [{"name": name, "api_key": name} for name in "ab"]
    config = tmp_path / "limpet.yaml"
    config.write_text(json.dumps({"clients": clients, "admin_key": "admin"}))
    shared, *own = files = [new_file() for _ in range(3)]
    of_shared, *of_own = told_apart([chat(engine.url, file) for file in files])
    uuid = {"uuid": secrets.token_hex()}
    with router_for(engine, "--config", config) as router:
        for key in "abab":
            assert chat(router.url, shared, key=key) == same_as(of_shared)
        router.expect(by_name=2, misses=0)
        for key, file, direct in [*zip("ab", own, of_own, strict=True)] * 2:
            assert chat(router.url, file | uuid, key=key) == same_as(direct)
        router.expect(by_name=4, misses=0)


def test_check_times_a_repeat_both_ways(engine):
    result = run("check", "--engine", engine.url, "--other-tokens", 0, "--json")
    [record] = json.loads(result.stdout)["engines"]
    assert record["why_no_names"] is None
    samples = record["both_ways"]["whole"] + record["both_ways"]["by_name"]
    assert all(sample["cached_tokens"] > sample["prompt_tokens"] / 2 for sample in samples)


def test_an_engine_that_has_restarted_is_sent_the_files_again(engine, router):
    files = [new_image(), new_video()]
    direct = told_apart([chat(engine.url, file) for file in files])

    def ask_twice():
        assert [chat(router.url, file) for file in files * 2] == list(map(same_as, direct * 2))

    ask_twice()
    router.expect(by_name=2, misses=0)
    engine.restart()
    chat(engine.url, new_image())
    router.wait_until_ready()
    ask_twice()
    router.expect(by_name=4, misses=0)


def test_adapters_share_a_file_but_not_an_answer(thin_model, tmp_path):
    adapters = ["first", "second"]
    for seed, name in enumerate(adapters):
        torch.manual_seed(seed)
        layers = r".*language_model.*\.(q|v|o)_proj"
        lora = LoraConfig(r=8, lora_alpha=16, target_modules=layers, init_lora_weights=False)
        weights = AutoModelForImageTextToText.from_pretrained(thin_model)
        get_peft_model(weights, lora).save_pretrained(tmp_path / name)
    # vLLM runs adapters only in half precision, where a hit in the prefix cache changes an answer.
    flags = ["--dtype", "bfloat16", "--no-enable-prefix-caching", "--enable-lora", "--lora-modules"]
    flags += [f"{name}={tmp_path / name}" for name in adapters]
    cases = [(file, name) for file in (new_image(), new_video()) for name in ("thin", *adapters)]
    with Engine(thin_model, *flags) as engine, router_for(engine) as router:
        direct = told_apart([chat(engine.url, file, model=name) for file, name in cases])
        routed = [chat(router.url, file, model=name) for file, name in cases * 2]
        assert routed == list(map(same_as, direct * 2))
        router.expect(by_name=len(routed) - 2, misses=0)


def test_an_image_to_embed_goes_by_name(thin_model):
    images = [new_image(), new_image()]
    flags = "--dtype", "float32", "--runner", "pooling", "--convert", "embed"
    with Engine(thin_model, *flags) as engine, router_for(engine) as router:
        direct = told_apart([embed(engine.url, image) for image in images])
        assert [embed(router.url, image) for image in images * 2] == list(map(same_as, direct * 2))
        router.expect(by_name=2, misses=0)
