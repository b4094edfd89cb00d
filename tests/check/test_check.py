"""`limpet check` against scripted engines. No test depends on how long a request took."""

import asyncio
import io
import json
import subprocess
import sys
from base64 import b64decode
from collections import Counter, OrderedDict

import pytest
from aiohttp import web
from click.testing import CliRunner
from PIL import Image

from limpet.cli.main import limpet
from limpet.tools.check import client, trials
from limpet.tools.check.pictures import new_picture
from tests.ports import free_port
from tests.router.conftest import rig as rig
from tests.router.rig import FakeEngine


class Clock:
    """The check's clock. It moves only when an engine says that it has worked."""

    now = 0.0

    def perf_counter(self):
        return self.now

    monotonic = perf_counter


class ScriptedVllm(FakeEngine):
    """Has vLLM's caches, ranks, metrics and refusals, and charges its work to a `Clock`."""

    ranks = 1
    image_tokens = 1000
    encoder_cache_images = 100
    prefix_caching = processor_cache = has_metrics = reports_cached_tokens = True
    version = "0.32.0"
    slowness = 1
    decoding = 0  # seconds for each image that comes whole
    keeps_names = True
    on_unknown_name = 400, "Cache miss for image at index 0 but data is not provided."

    def __init__(self, name, clock):
        super().__init__(name)
        self.clock = clock
        self.answer = self.complete
        self.answer_name_probe = self.refuse_name
        self.named = {}
        self.counts = Counter()
        self.texts = {}  # for each rank and image, the texts that have followed it
        self.encoded = OrderedDict()

    async def _handle(self, request):
        if request.path == "/version":
            return web.json_response({"version": self.version})
        if request.path == "/metrics":
            return web.Response(text=self.exposition(), status=200 if self.has_metrics else 404)
        reply = await super()._handle(request)
        if request.path == "/v1/models" and reply.status == 200:
            return web.json_response({"data": [{"id": m, "owned_by": "vllm"} for m in self.models]})
        return reply

    def exposition(self):
        names = ("prompt_tokens", "prompt_tokens_cached", "prefix_cache_hits", "mm_cache_hits")
        config = f'block_size="16",enable_prefix_caching="{self.prefix_caching}"'
        lines = []
        for rank in range(self.ranks):
            lines += [f'vllm:{n}_total{{engine="{rank}"}} {self.counts[n, rank]}' for n in names]
            lines.append(f'vllm:cache_config_info{{{config},engine="{rank}"}} 1.0')
        return "\n".join(lines)

    async def refuse_name(self, request):
        status, message = self.on_unknown_name
        reply = {"error": {"message": message}} if message else {"usage": {"prompt_tokens": 5}}
        return web.json_response(reply, status=status)

    def find(self, part):
        if not part["image_url"]:
            return self.named.get(part["uuid"])
        self.clock.now += self.decoding
        if self.processor_cache and self.keeps_names:
            self.named[part.get("uuid")] = part["image_url"]["url"]
        return part["image_url"]["url"]

    async def complete(self, request):
        rank = int(request.headers.get("X-data-parallel-rank", len(self.received) % self.ranks))
        if rank >= self.ranks:
            message = f"data_parallel_rank {rank} is out of range [0, {self.ranks})."
            return web.json_response({"error": {"message": message}}, status=400)
        *images, text = json.loads(self.received[-1].body)["messages"][0]["content"]
        words = text["text"].split()
        if None in (images := list(map(self.find, images))):
            return await self.refuse_name(request)
        cached = self.read(rank, images[0], words) if images else 0
        usage = {"prompt_tokens": len(images) * self.image_tokens + len(words)}
        self.counts["prompt_tokens", rank] += usage["prompt_tokens"]
        self.counts["prefix_cache_hits", rank] += cached
        if self.reports_cached_tokens:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return web.json_response({"usage": usage})

    def read(self, rank, image, words):
        key = rank, image
        is_cold, earlier = not self.texts, self.texts.setdefault(key, [])
        self.counts["mm_cache_hits", rank] += bool(earlier) and self.processor_cache
        hits = bool(earlier) and self.prefix_caching
        encodes = False
        if not (hits and words[:16] in earlier):  # the block in which the image ends
            encodes = self.encoded.pop(key, None) is None
            self.encoded[key] = True
            if len(self.encoded) > self.encoder_cache_images:
                self.encoded.popitem(last=False)
        earlier.append(words[:16])
        self.clock.now += self.slowness * (0.02 + 0.12 * encodes + 0.2 * (not hits)) + 20 * is_cold
        return (self.image_tokens - 8) * hits


@pytest.fixture
def start(rig, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(client, "time", clock)
    monkeypatch.setattr(trials, "time", clock)

    async def start(**facts):
        engine = ScriptedVllm(f"e{len(rig.engines)}", clock)
        vars(engine).update(facts)
        rig.engines = [*rig.engines, await engine.start()]
        rig.callback(engine.kill)
        return engine

    return start


async def invoke(*arguments, **variables):
    variables = {"LIMPET_API_KEY": None, "LIMPET_ENGINE": None} | variables
    arguments = ["check", *map(str, arguments)]
    return await asyncio.to_thread(CliRunner().invoke, limpet, arguments, env=variables)


async def check(*arguments, **variables):
    result = await invoke("--json", *arguments, **variables)
    document = json.loads(result.stdout)
    assert document["exit_status"] == result.exit_code
    return document


def direct(*engines):
    return [f"--engine=127.0.0.1:{engine.port},name={engine.name}" for engine in engines]


def verdicts(document):
    return [f"{each['level']} {each['code']}" for each in document["findings"]]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, []),
        ({"reports_cached_tokens": False}, []),
        ({"has_metrics": False}, []),
        ({"has_metrics": False, "reports_cached_tokens": False}, ["unclear prefix-cache"]),
        ({"prefix_caching": False}, ["fault prefix-cache"]),
        ({"prefix_caching": False, "has_metrics": False}, ["fault prefix-cache"]),
        ({"processor_cache": False}, ["fault image-cache"]),
        ({"encoder_cache_images": 16}, ["fault encoder"]),
        ({"ranks": 2}, ["fault data-parallel-size"]),
        ({"ranks": 2, "has_metrics": False}, ["fault data-parallel-size"]),
    ],
)
async def test_one_engine(start, facts, expected):
    document = await check(*direct(await start(**facts)))
    assert verdicts(document) == expected
    assert document["exit_status"] == any("fault" in each for each in expected)


async def test_it_says_what_is_saved_and_what_to_do(start):
    result = await invoke(*direct(await start(encoder_cache_images=16)))
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "A new image 340 ms 0%" in lines
    assert "A new question, after 20 other images 140 ms 59% 99%" in lines
    assert "Fault on e0 (encoder)" in lines
    assert "Raise --max-num-batched-tokens" in result.stdout
    assert "16 words of fixed text between the image and the question: here it then took 20 ms" in (
        result.stdout
    )


@pytest.mark.parametrize("through_router", [False, True])
async def test_a_repeat_is_timed_whole_and_by_name(start, rig, through_router):
    way = direct(await start(decoding=0.03))
    if through_router:
        way = "--router", (await rig.new_router(admin_key="admin")).url, "--admin-key", "admin"
    result = await invoke(*way, "--other-tokens", 0)
    text = " ".join(result.stdout.split())
    assert "The same request again 50 ms 86% 99% with the image's name alone 20 ms 95% 99%" in text
    assert "A repeat takes 50 ms with its image, and 20 ms by name." in text
    assert "by-name" not in text


@pytest.mark.parametrize(("encoder_cache_images", "expected"), [(100, []), (16, ["fault encoder"])])
async def test_repeats_that_a_router_sends_by_name_are_judged_alike(
    start, rig, encoder_cache_images, expected
):
    await start(decoding=0.03, encoder_cache_images=encoder_cache_images)
    document = await check("--router", (await rig.new_router()).url)
    assert verdicts(document) == expected
    assert document["engines"][0]["at_once"]["new_question"][0]["seconds"] == pytest.approx(0.02)
    assert "The router sent repeats by name." in document["summary"]


@pytest.mark.parametrize(
    ("facts", "settings", "cause"),
    [
        ({"on_unknown_name": (200, None)}, None, "because it took a name that it cannot know."),
        ({"on_unknown_name": (200, None)}, {}, "because it took a name that it cannot know."),
        ({"on_unknown_name": (400, "No URL")}, None, "HTTP 400: No URL."),
        ({"keeps_names": False}, None, "several API processes."),
        ({}, {"send_whole": True}, "because the router has --send-whole."),
        ({}, {"send_whole": True, "admin_key": "admin"}, "because the router has --send-whole."),
    ],
)
async def test_it_says_why_names_are_off(start, rig, facts, settings, cause):
    way = direct(await start(**facts))
    if settings is not None:
        way = "--router", (await rig.new_router(**settings)).url
    admin_key = (settings or {}).get("admin_key")
    document = await check(*way, "--other-tokens", 0, LIMPET_ADMIN_KEY=admin_key)
    assert (verdicts(document), document["exit_status"]) == (["warning by-name"], 0)
    assert document["findings"][0]["message"].endswith(cause)


async def test_it_says_how_much_it_had_time_for(start):
    document = await check(*direct(await start(encoder_cache_images=16)), "--other-seconds", 1)
    assert verdicts(document) == ["unclear encoder"]
    assert "after 3 other images (about 3,000 tokens)" in document["findings"][0]["message"]


@pytest.mark.parametrize("has_metrics", [True, False])
@pytest.mark.parametrize(
    ("size", "words"), [(1, "get no work"), (2, None), (4, "ranks that it lacks")]
)
async def test_a_size_is_compared_with_the_servers(start, size, words, has_metrics):
    engine = await start(ranks=2, has_metrics=has_metrics)
    document = await check(*direct(engine), "--data-parallel-size", size, "--other-tokens", 0)
    assert verdicts(document) == (["fault data-parallel-size"] if words else [])
    assert all(words in each["message"] for each in document["findings"])


@pytest.mark.parametrize(("size", "level"), [(None, "fault"), (1, "unclear"), (3, "fault")])
async def test_a_routers_size(start, rig, size, level):
    await start(ranks=2)
    router = await rig.new_router(data_parallel_size=size, healthy=size or 1)
    document = await check("--router", router.url, "--other-tokens", 0)
    assert verdicts(document) == [f"{level} data-parallel-size"]


async def test_engines_that_differ(start):
    odd = await start(image_tokens=500, version="0.35.0", slowness=3)
    document = await check(*direct(await start(), odd), "--other-tokens", 0)
    assert verdicts(document) == ["fault prompt-tokens", "warning versions", "warning speed"]
    assert document["findings"][2]["engines"] == [odd.name]


async def test_a_model_picks_its_engines(start):
    engines = direct(await start(), other := await start(models=["n"]))
    document = await check(*engines, "--model", "m")
    assert (verdicts(document), other.received) == (["warning models"], [])
    document = await check(*engines, "--model", "x")
    assert document["exit_status"] == 3
    assert document["findings"][0]["message"] == "No engine lists that model. Try m, n."


async def test_a_router_leads_to_every_engine_and_one_gets_the_other_images(start, rig):
    engines = [await start() for _ in range(5)]
    router = await rig.new_router(api_key=["secret"])
    document = await check("--router", router.url, LIMPET_API_KEY="secret", LIMPET_ENGINE="x:1")
    assert verdicts(document) == []
    reached = [each["at_once"]["new_question"][0]["engine"] for each in document["engines"]]
    assert reached == [engine.name for engine in engines]
    assert [bool(each["later"]) for each in document["engines"]] == [True] + [False] * 4
    assert max(len(engine.texts) for engine in engines[1:]) <= 4 + len(
        document["routing"]["visits"]
    )


@pytest.mark.parametrize(
    ("facts", "settings", "expected"),
    [
        ({"processor_cache": False}, {}, ["fault image-cache"]),
        ({"ranks": 2}, {"data_parallel_size": 1}, ["fault data-parallel-size"]),
        (
            {"ranks": 2, "has_metrics": False},
            {"data_parallel_size": 1},
            ["fault data-parallel-size"],
        ),
        ({"reports_cached_tokens": False}, {"session_header": "none"}, []),
        ({"key": "theirs"}, {"engine_api_key": "theirs", "api_key": ["k"]}, []),
    ],
)
async def test_with_the_admin_key_a_router_hides_nothing(start, rig, facts, settings, expected):
    await start(**facts)
    router = await rig.new_router(admin_key="admin", **settings)
    document = await check("--router", router.url, "--other-tokens", 0, LIMPET_ADMIN_KEY="admin")
    assert verdicts(document) == expected
    assert not any("hides" in each["reason"] for each in document["skipped"])


async def test_with_the_admin_key_engines_that_want_the_clients_key_get_it(start, rig):
    engines = [await start(key="theirs") for _ in range(2)]
    url = (await rig.new_router(admin_key="admin")).url
    document = await check("--router", url, "--admin-key", "admin", "--api-key", "theirs")
    assert (verdicts(document), len(document["routing"]["visits"])) == ([], 4)
    assert not any("admin" in str(each.headers) for each in engines[0].received)


async def test_a_router_that_scatters_repeats(start, rig):
    await start(), await start()
    document = await check("--router", (await rig.new_router(policy="round-robin")).url)
    assert verdicts(document) == ["fault routing", "unchecked request-failed"]
    assert "4 of 4 pictures reached another engine" in document["findings"][0]["message"]


async def test_another_engines_answers_are_not_taken_for_a_failing_ones(start, rig):
    await start()
    (await start()).fail_with(500)
    document = await check("--router", (await rig.new_router()).url, "--other-tokens", 0)
    assert [each["at_once"] is None for each in document["engines"]] == [False, True]
    assert document["exit_status"] == 3


async def test_no_picture_is_used_on_two_engines_or_in_two_runs(start):
    engines = [await start(), await start()]
    for _ in range(2):
        await check(*direct(*engines), "--other-tokens", 0)
    assert len({key for engine in engines for key in engine.texts}) == 2 * 2 * 5


async def test_keys_reach_engines_and_stay_out_of_the_output(start):
    engine = await start(key="secret")
    refused = await check(*direct(engine))
    assert refused["exit_status"] == 3
    assert "--engine-api-key" in refused["findings"][0]["message"]
    document = await check(*direct(engine), "--engine-api-key", "secret")
    assert document["exit_status"] == 0
    assert "secret" not in json.dumps(document)


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (400, '{"error": {"message": "[red]no \\u001b[2J images"}}', r"[red]no \x1b[2J images"),
        (502, "<html>Bad gateway", "HTTP 502: <html>Bad gateway"),
        (200, '{"usage": null}', "not a chat completion"),
    ],
)
async def test_a_failure_is_not_a_fault(start, status, body, words):
    async def answer(request):
        return web.Response(status=status, text=body)

    result = await invoke(*direct(await start(answer=answer)))
    assert result.exit_code == 3
    assert words in result.stdout


@pytest.mark.parametrize("flag", ["--router", "--engine"])
async def test_nothing_listens(flag):
    result = await invoke(flag, f"127.0.0.1:{free_port()}")
    assert result.exit_code == 3
    assert "cannot be reached" in result.output


@pytest.mark.parametrize("flag", ["--engine=127.0.0.1:1", "--data-parallel-size=2"])
async def test_an_engines_flags_do_not_go_with_a_router(flag):
    result = await invoke("--router", f"127.0.0.1:{free_port()}", flag)
    assert result.exit_code == 2
    assert "--engine" in result.stderr


def test_a_picture_is_a_png():
    picture = Image.open(io.BytesIO(b64decode(new_picture(924).partition(",")[2])))
    assert (picture.format, picture.size) == ("PNG", (924, 924))
    assert len(picture.getcolors()) > 40


def test_it_needs_no_extra():
    code = "import sys, limpet.cli.check; print({'PIL', 'numpy', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_times_need_a_way_to_the_engine_and_a_real_sample(rig, tmp_path):
    await rig.start(1)
    flags = "--times-file", (times := tmp_path / "times.jsonl")
    assert (
        "Give --admin-key or --engine" in (await invoke("--router", rig.router.url, *flags)).stderr
    )
    (notes := tmp_path / "notes.png").write_text("These are only notes, and no picture.")
    result = await invoke(*direct(*rig.engines), *flags, "--sample", notes)
    assert (result.exit_code, "is text" in result.stderr, times.exists()) == (3, True, False)
