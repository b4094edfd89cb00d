import asyncio
import gzip
import json
import random
import subprocess
import sys
import tracemalloc
from contextlib import AsyncExitStack
from functools import partial

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from rich.progress import Progress

from limpet.cli.main import limpet
from limpet.router.media.hints import read_hints
from limpet.tools.bench.stand_in import StandIn
from limpet.tools.replay import lines as line_reader
from limpet.tools.replay.arrays import ArraySplitter
from limpet.tools.replay.log_entries import read_entry
from limpet.tools.replay.reading import read_files
from limpet.tools.simulator.image_engine import Costs
from tests.bodies import chat, encode, image, image_part, png, user
from tests.replay.replaying import FORMAT_1, array, jsonl, logged, pages, replay_in
from tests.router.rig import Rig


@pytest.fixture
def replay(tmp_path):
    return partial(replay_in, tmp_path)


def by_url(url):
    return {"messages": [user({"type": "image_url", "image_url": {"url": url}})]}


def test_hits_are_counted_as_by_hand(replay):
    """Three images in turn, on two engines that hold two each."""
    bodies = [chat(image(number % 3)) for number in range(30)]
    result = replay(bodies, flags="--engines 2 --cache-images 2 --cache-images 3 --clients 1")
    small, large = result.figures["hit_rates"]
    assert (small["round-robin"], large["round-robin"]) == (0, 24 / 30)
    assert small["pooled"] == large["sticky"] == 27 / 30
    assert "Images: 30 (3 distinct), so 90.0% are repeats" in result.out
    assert "1 at once" in result.out


def test_sticky_nears_the_pooled_cache_and_the_sizes_reach_the_working_set(replay):
    result = replay(pages())
    assert [row["cache_images"] for row in result.figures["hit_rates"]] == [16, 32, 64, 128]
    assert result.rate("sticky") > 0.9 * result.rate("pooled") > 3 * result.rate("round-robin")
    result = replay(pages(), flags="--cache-images 16 --cache-images 128")
    assert result.figures["would_help"]
    assert "Limpet would help, most with caches of 16 images" in result.out


def as_batch(body):
    return {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}


@pytest.mark.parametrize(
    "save",
    [
        lambda bodies: jsonl(map(as_batch, bodies)),
        lambda bodies: jsonl([*map(as_batch, bodies[:30]), *bodies[30:]]),
        lambda bodies: gzip.compress(jsonl(bodies[:30])) + gzip.compress(jsonl(bodies[30:])),
        lambda bodies: b"".join(b"\xef\xbb\xbf" + jsonl([body]) for body in bodies),
        lambda bodies: jsonl(bodies).replace(b"\n", b"\r\n \r\n").rstrip(),
        lambda bodies: jsonl(bodies).decode().encode("utf-16"),
        lambda bodies: array(bodies),
        lambda bodies: array(map(as_batch, bodies), indent=2),
        lambda bodies: gzip.compress(array(bodies, indent="\t")),
        lambda bodies: b"\xef\xbb\xbf\r\n " + array(bodies, indent=2).replace(b"\n", b"\r\n"),
        lambda bodies: array(bodies, indent=2).decode().encode("utf-16"),
        lambda bodies: array(bodies[:20]) + array(bodies[20:40]) + b"\n" + jsonl(bodies[40:]),
    ],
)
def test_the_way_that_requests_are_saved_changes_nothing(replay, save):
    bodies = pages(60, 20, text="half an emoji: \ud83d")
    assert replay(save(bodies)) == replay(bodies)


@pytest.mark.parametrize("save", [jsonl, array])
def test_gzip_on_standard_input(save):
    command = [sys.executable, "-m", "limpet.cli", "replay", "-"]
    packed = gzip.compress(save(pages(40)))
    result = subprocess.run(command, input=packed, capture_output=True, timeout=60, check=True)
    assert result.stdout.startswith(b"Requests: 40 ")


def test_format_1_still_opens():
    request = read_entry(json.loads(FORMAT_1), file=0)
    assert request.hints.media == (0x00C0FFEE00C0FFEE, 0xFEDCBA9876543210)
    assert request.hints.opening_media == {0x00C0FFEE00C0FFEE}
    assert (request.hints.is_follow_up, request.hints.opening_text) == (True, 0x0123456789ABCDEF)
    assert (request.stay.start, request.stay.end) == (1798192574.373, 1798192575.623)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"secret", "not JSON"),
        (b"\xff\x00secret", "not JSON"),
        (b'{"messages": ["secret"', "cut short"),
        (b'{"messages": ["secret', "cut short"),
        (b'["secret",', "a file of its own"),
        (b'"secret"', "not a JSON object"),
        pytest.param(b'{"a":' * 100_000, "nested too deeply", id="deep"),
        pytest.param(b"1" * 5000, "too long", id="long-number"),
        ({"secret": 1}, "not a request"),
        ({"custom_id": "secret", "response": {}}, "the batch's input file"),
        (chat(max_tokens="secret"), "max_tokens: Input should be a valid integer"),
        (chat(max_tokens=64.5), "max_tokens: Input should be a valid integer"),
        (chat(max_tokens=0), "max_tokens: Input should be greater than 0"),
        (chat(max_completion_tokens=-1), "max_completion_tokens: Input should be greater"),
        (chat(sampling_params={"max_tokens": "secret"}), "sampling_params: max_tokens: "),
        (chat(sampling_params="secret"), "sampling_params: Input should be an object"),
        (as_batch(chat(stream="secret")), "stream: Input should be a valid boolean"),
        ({"limpet_log": 2, "secret": 1}, "upgrade Limpet"),
        ({"limpet_log": "secret"}, "not a format's number"),
        (logged(1, 0, media=["secret"]), "media"),
        (logged(1, float("nan")), "time"),
        (logged(1, time=1798192574123), "time"),
    ],
)
def test_a_bad_line_is_named_unquoted_and_passed_over(replay, line, cause):
    result = replay([chat(), b"", line, FORMAT_1])
    (error,) = result.errors
    assert error.startswith("line 3: ")
    assert cause in error
    assert "secret" not in error + result.out
    assert (result.figures["requests"], result.figures["bad_lines"]) == (2, 1)


def test_a_line_past_the_limit_is_passed_over(replay, monkeypatch):
    monkeypatch.setattr(line_reader, "LONGEST_LINE", 2**20)
    result = replay([chat(image(1, 2**21)), b"?", chat()])
    assert result.errors[0] == "line 1: longer than 1 MiB"
    assert result.errors[1].startswith("line 2: ")
    assert result.figures["requests"] == 1


AWKWARD_TEXT = st.text('\\"[]{},\n a', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | AWKWARD_TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(AWKWARD_TEXT, inner),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=4), st.integers(1, 9))
def test_an_array_splits_into_its_items_wherever_a_read_ends(items, size):
    text, splitter = json.dumps(items)[1:], ArraySplitter(longest_item=2**20)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    entries = [entry for piece in pieces for entry in splitter.feed(piece, line=1)]
    assert [json.loads(entry.content) for entry in entries] == items
    assert splitter.rest == ""


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (b"secret", "not JSON"),
        (b'{"messages": secret}', "not JSON"),
        (b'{"messages": "secret\n}', "not JSON"),
        (b'"secret"', "not a JSON object"),
        (b'[{"messages": "secret"}]', "not a JSON object"),
        (b'{"secret": 1}', "not a request"),
        pytest.param(encode(chat(image(1, 2**21))), "longer than 1 MiB", id="long"),
    ],
)
def test_a_bad_item_is_named_unquoted_and_passed_over(replay, monkeypatch, item, cause):
    monkeypatch.setattr(line_reader, "LONGEST_LINE", 2**20)
    result = replay(b"[\n" + b",\n".join([encode(chat()), item, FORMAT_1]) + b"\n]")
    (error,) = result.errors
    assert error.startswith(f"item 2, line 3: {cause}")
    assert "secret" not in error + result.out
    assert (result.figures["requests"], result.figures["bad_lines"]) == (2, 1)


@pytest.mark.parametrize(
    ("lost", "requests", "error"),
    [(1, 3, "line 1: the array is cut short"), (20, 2, "item 3, line 1: cut short")],
)
def test_an_array_that_is_cut_short_gives_what_it_has(replay, lost, requests, error):
    result = replay(array(pages(3))[:-lost])
    assert result.figures["requests"] == requests
    assert [each[: len(error)] for each in result.errors] == [error]


@pytest.mark.parametrize("content", [b"", b"\n", b"[]", b"[1, 2]", b"[", b"text", b'{"a": 1}'])
def test_a_file_with_no_request_is_an_error(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good").write_bytes(FORMAT_1)
    (tmp_path / "bad").write_bytes(content)
    for files in ("bad", "good bad"):
        result = CliRunner().invoke(limpet, ["replay", *files.split()])
        assert (result.exit_code, result.stdout) == (1, "")
        assert "no request in bad:" in result.stderr


def test_a_broken_gzip_gives_what_it_has(replay):
    packed = gzip.compress(jsonl(pages(200, 10_000)))
    cut = replay(packed[: len(packed) // 2])
    assert 80 < cut.figures["requests"] < 120
    assert cut.errors == [f"line {cut.figures['requests'] + 1}: the gzip data is cut short"]
    damaged = replay(packed + b"junk", [chat()])
    assert damaged.figures["requests"] == 201
    assert damaged.errors[0].startswith("line 201: the gzip data is damaged")
    assert damaged.errors[0].endswith("input-0)")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing", "does not exist"),
        ("in --engines 0", "--engines"),
        ("in --plot-file plot.txt", ".png"),
        ("in --json-file nowhere/out", "no such folder"),
        ("in --json-file in", "it is an input"),
        ("in --only-model other", "no request names that model"),
    ],
)
def test_a_mistake_is_an_error(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_bytes(FORMAT_1)
    result = CliRunner().invoke(limpet, ["replay", *arguments.split()])
    assert result.exit_code != 0
    assert cause in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("bodies", "flags", "cause"),
    [
        ([logged(1, 0, engine=None)], "", "no requests"),
        ([chat()], "--cache-images 16", "no request has an image"),
        ([chat(image(n)) for n in range(50)], "", "almost no prompt starts as an earlier one"),
        ([chat(text="A manual. " * 400)] * 400, "", "least-loaded already finds"),
        ([logged(1, 0, media=[])], "", "cannot tell"),
        ([chat(image(n)) for n in range(50)], "--cache-images 16", "no image repeats"),
        ([chat(image(n % 99)) for n in range(100)], "--cache-images 16", "almost no image repeats"),
        (pages(), "--engines 1", "one engine"),
        (pages(distinct=1), "--cache-images 16", "round robin already hits"),
        ([chat(image(n % 99)) for n in range(300)], "--cache-images 2", "too far apart"),
        (
            [by_url(f"https://a.test/{n % 5}?X-Amz-Signature={n}") for n in range(50)],
            "",
            "Re-signed URLs hide repeats: 90.0%",
        ),
    ],
)
def test_it_says_when_limpet_would_not_help(replay, bodies, flags, cause):
    result = replay(bodies, flags=flags)
    assert not result.figures["would_help"]
    assert cause in result.out


def test_a_page_that_every_engine_holds_is_still_decoded_less_often(replay):
    assert "saves little GPU time" in replay([chat(png(1000, "page"))] * 600, flags="").out


def test_urls_that_differ_in_more_than_a_signature_are_not_re_signed(replay):
    result = replay([by_url(f"https://a.test/page?id={n}&sig={n}") for n in range(50)])
    assert result.figures["re_signed_images"] == 0


def test_a_log_is_played_in_order_of_arrival(replay):
    by_completion = [logged(1, time=0), logged(2, time=2), logged(1, time=1, seconds=9)]
    assert replay(by_completion, flags="--cache-images 1").rate("pooled") == 1 / 3


def test_a_logs_times_set_the_load(replay):
    def misses(seconds):
        log = [logged(1, time, seconds) for time in range(100)]
        return round(100 * (1 - replay(log, flags="--engines 4").rate("sticky")))

    assert (misses(seconds=0.5), misses(seconds=100)) == (1, 4)


def test_logs_that_overlap_are_routers_and_logs_that_follow_on_are_one(replay):
    log = [logged(time % 7, time) for time in range(40)]
    assert replay(log[20:], log[:20], flags="--engines 4") == replay(log, flags="--engines 4")
    assert "Routers: 2." in replay(log[::2], log[1::2]).out


def test_models_share_hits_only_if_a_log_shows_that_they_share_engines(replay):
    bodies = [chat(image(1), model=model) for model in ("a", "a", "b\x1b")]
    assert replay(bodies).rate("pooled") == 1 / 3
    assert "\x1b" not in replay(bodies).figures["assumptions"][1]
    assert replay(bodies, flags="--only-model a").rate("pooled") == 1 / 2
    assert replay([logged(1, 0), logged(1, 1, model="adapter")]).rate("pooled") == 1 / 2
    assert replay([logged(1, 0), logged(1, 1, model="b", engine="other")]).rate("pooled") == 0


@pytest.mark.parametrize("save", [jsonl, array])
def test_memory_holds_one_request_and_not_the_images(replay, save):
    def peak(size):
        content = save(chat(image(seed, size)) for seed in range(100))
        tracemalloc.start()
        try:
            assert replay(content).figures["distinct_images"] == 100
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(300_000) - peak(300) < 10 * 300_000


def test_the_plot_names_each_policy(replay, tmp_path):
    replay(pages(50), flags=f"--plot-file {tmp_path / 'plot.svg'}")
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(name in drawn for name in ("Simulated", "sticky", "round robin", "pooled"))


def conversations():
    rng = random.Random(0)
    for _ in range(40):
        messages = []
        for seed in rng.sample(range(30), 3):
            messages = [*messages, user(image_part(image(seed)), f"And {rng.random()}?")]
            yield {"model": "stand-in", "messages": messages}
            messages = [*messages, {"role": "assistant", "content": "A page."}]


@pytest.mark.parametrize("policy", ["sticky", "round-robin"])
async def test_a_real_routers_log_replays_to_the_hits_that_its_engines_got(
    replay, tmp_path, policy
):
    log, bodies = tmp_path / "log", list(conversations())
    async with AsyncExitStack() as stack:
        costs = Costs(prefill=0.003, per_miss=0)  # longer than the log's rounding
        engines = [await stack.enter_async_context(StandIn(6, costs)) for _ in range(3)]
        rig = await stack.enter_async_context(Rig())
        addresses = [f"{engine.url},name=e{number}" for number, engine in enumerate(engines)]
        await rig.start(0, engine=addresses, access_log=log, policy=policy, api_key=["key"])
        assert (await rig.post(bodies[0])).status == 401
        for body in bodies:
            assert (await rig.post(body, headers={"x-api-key": "key"})).status == 200
    caches = [engine.cache for engine in engines]
    real = sum(cache.hits for cache in caches) / sum(cache.queries for cache in caches)

    result = await asyncio.to_thread(replay, log.read_bytes(), flags="--cache-images 6")
    assert (result.figures["requests"], result.figures["unserved"]) == (len(bodies), 1)
    assert result.rate(policy) == real > 0
    last = read_entry(json.loads(log.read_text().splitlines()[-1]), file=0)
    assert last.hints == read_hints(encode(bodies[-1]))


def read_body(tmp_path, **fields):
    (file := tmp_path / "body.jsonl").write_bytes(jsonl([chat() | fields]))
    [request] = read_files([str(file)], Progress(disable=True)).requests
    return request


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        *(({"max_tokens": written}, 64) for written in (64, 64.0, "64", " 64.0 ")),
        ({"max_tokens": None}, None),
        ({"max_completion_tokens": "8", "max_tokens": 64}, 8),
        ({"max_completion_tokens": None, "max_tokens": 64}, 64),
        ({"max_output_tokens": 8.0}, 8),
        ({"sampling_params": {"max_tokens": "8"}}, 8),
        ({"sampling_params": {"max_new_tokens": 8.0}}, 8),
        ({"sampling_params": [{"max_new_tokens": 8}, {"max_new_tokens": 9}]}, 9),
        ({"sampling_params": {"max_new_tokens": 0}}, 1),
        ({"max_tokens": 0, "echo": "true"}, 1),
    ],
)
def test_an_answers_limit_is_read_as_an_engine_reads_it(tmp_path, fields, limit):
    assert read_body(tmp_path, **fields).max_tokens == limit


def test_so_is_the_flag_for_a_stream(tmp_path):
    for written in (True, 1, "true", "yes"):
        assert read_body(tmp_path, stream=written).hints.is_streamed
    for written in (False, None, 0.0, "false", "False", "0", "off"):
        assert not read_body(tmp_path, stream=written).hints.is_streamed
