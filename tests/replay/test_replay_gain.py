"""What replay says of GPU time, waits and balance, and what it leaves out."""

import asyncio
import json
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from limpet.tools.replay import workload
from limpet.tools.replay.findings import judge_gain
from limpet.tools.replay.fleets import Fleet
from limpet.tools.replay.gain import Gain, Outcome
from limpet.tools.replay.log_entries import read_entry
from limpet.tools.replay.traffic import Traffic
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.limpet_router import LimpetRouter
from limpet.tools.simulator.traffic import Part, Request
from tests.bodies import chat, image, image_part, user
from tests.replay.replaying import logged, pages, replay_in
from tests.router.rig import Rig
from tests.waiting import until

RELEASED_LOG = Path(__file__).parents[1] / "released" / "056a3e3-access-log.jsonl"
TEXT, IMAGE = 50e-6, 70e-6  # the model's seconds for a token


@pytest.fixture
def replay(tmp_path):
    return partial(replay_in, tmp_path)


@pytest.fixture
async def rig():
    async with Rig() as rig:
        yield rig


def sized(key, time, tokens=1000, **fields):
    return logged(key, time, blocks=[f"{key:016x}:1:{tokens}:{key:016x}"], **fields)


def asked(*parts, **fields):
    return {"model": "m", "messages": [user(*parts)], **fields}


def manual(number):
    return random.Random(number).randbytes(3000).hex()


def test_gpu_seconds_wait_and_balance_are_as_by_hand(replay):
    """Two images in turn, on three idle engines."""
    result = replay([sized(time % 2, time) for time in range(60)], flags="--engines 3")
    gain = result.figures["gain"]
    assert gain["sticky"]["gpu_seconds"] == pytest.approx(2000 * IMAGE + 58 * TEXT)
    assert gain["least_loaded"]["gpu_seconds"] == pytest.approx(6000 * IMAGE + 54 * TEXT)
    assert gain["gpu_seconds_saved"] == pytest.approx(4000 * IMAGE - 4 * TEXT)
    assert gain["sticky"]["p90_wait_seconds"] == pytest.approx(0.01 + TEXT)
    assert gain["least_loaded"]["imbalance"] == pytest.approx(1)
    assert result.figures["would_help"]
    assert "Simulated" in result.out
    assert "image hit rate" not in result.out


def test_long_shared_texts_count_with_no_image(replay):
    numbers = random.Random(0).choices(range(60), k=300)
    result = replay([asked(manual(n), f"Question {i}") for i, n in enumerate(numbers)])
    gain = result.figures["gain"]
    assert gain["sticky"]["gpu_seconds"] < 0.6 * gain["least_loaded"]["gpu_seconds"]
    assert "Limpet would help" in result.out


@pytest.mark.parametrize(
    ("fields", "counted_as"),
    [
        ({"route": "/tokenize"}, "no_model"),
        ({"route": "/v1/messages/count_tokens"}, "no_model"),
        ({"reason": "stored-response", "model": None, "media": []}, "no_model"),
        ({"status": 400}, "failed"),
        ({"status": 503}, "failed"),
    ],
)
def test_a_duplicate_that_no_engine_computed_is_no_repeat(replay, fields, counted_as):
    log = [line for n in range(40) for line in (logged(n, n, **fields), logged(n, n + 0.5))]
    for flags in ("--engines 8", "--engines 8 --cache-images 16"):
        result = replay(log, flags=flags)
        assert (result.figures["requests"], result.figures[counted_as]) == (40, 40)
        assert not result.figures["would_help"]
        assert "left out: 40" in result.out


def test_a_batch_line_for_a_route_that_runs_no_model_is_left_out(replay):
    lines = [{"custom_id": "1", "url": "/tokenize", "body": body} for body in pages(50, 5)]
    figures = replay(lines).figures
    assert (figures["requests"], figures["no_model"], figures["would_help"]) == (0, 50, False)


def test_a_question_before_the_image_is_named_with_what_the_other_order_saves(replay):
    seeds = random.Random(0).choices(range(600), k=1500)
    pairs = [(f"Question {i}, about it", image_part(image(n))) for i, n in enumerate(seeds)]
    before = replay([asked(*pair) for pair in pairs])
    after = replay([asked(*reversed(pair)) for pair in pairs])
    assert before.figures["gain"]["sticky"]["cached_share"] == 0
    assert before.figures["gain"]["image_first"]["gpu_seconds"] == pytest.approx(
        after.figures["gain"]["sticky"]["gpu_seconds"], rel=0.05
    )
    assert not before.figures["would_help"]
    assert "Put the image first" in before.out
    assert "Put the image first" not in after.out


def test_it_says_when_the_encoder_runs_again(replay):
    """One image stays in the encoder caches, and 500 do not."""
    for distinct, runs_again in ((1, False), (500, True)):
        bodies = [chat(image(n % distinct), text=f"Question {n}") for n in range(2000)]
        assert ("encoder running again" in replay(bodies).out) == runs_again


def test_sizes_follow_the_engines_counts(replay):
    log = [sized(n, n, prompt_tokens=250) for n in range(200)]
    seconds = replay(log).figures["gain"]["sticky"]["gpu_seconds"]
    assert seconds == pytest.approx(200 * 250 * IMAGE, rel=0.02)


def test_a_long_log_is_cut_to_its_busiest_stretch(replay, monkeypatch):
    monkeypatch.setattr(workload, "MOST_REQUESTS", 10)
    quiet = [sized(n, 1e8 * n) for n in range(15)]
    result = replay([*quiet, *(sized(99, 5.5e8 + n, tokens=10) for n in range(10))])
    assert result.figures["gain"]["sticky"]["gpu_seconds"] == pytest.approx(10 * IMAGE + 9 * TEXT)
    assert "Only 10 requests" in result.out


def test_a_released_routers_log_opens_whole(replay):
    result = replay(RELEASED_LOG.read_bytes())
    counts = [result.figures[n] for n in ("requests", "no_model", "failed", "images", "bad_lines")]
    assert counts == [11, 1, 1, 11, 0]
    assert result.figures["gain"]["sticky"]["cached_share"] > 0.5
    assert "11 log lines have no order or sizes" in result.out


def varied_bodies():
    rng = random.Random(0)
    for number in range(20):
        question, stream = f"Question {number}", rng.random() < 0.5
        page = image_part(image(rng.randrange(4), rng.choice([300, 200_000])))
        yield asked(page, question, stream=stream)
        yield asked(manual(rng.randrange(3)), question, page, stream=stream)
        follow_up = asked(manual(rng.randrange(3)), question)
        follow_up["messages"] += [{"role": "assistant", "content": "Yes."}, user("Why?")]
        yield follow_up


async def test_a_logged_request_is_placed_as_the_live_router_placed_it(rig, tmp_path):
    """No request ends before the last is placed, so the load is the same in both."""
    await rig.start(4, max_in_flight=100, access_log=(log := tmp_path / "log"))
    holds, posts = [engine.hold() for engine in rig.engines], []
    for number, body in enumerate(varied_bodies()):
        posts.append(asyncio.create_task(rig.post(body, headers={"x-request-id": str(number)})))
        await until(lambda: sum(len(engine.received) for engine in rig.engines) == len(posts))
    for hold in holds:
        hold.set()
    await asyncio.gather(*posts)
    await rig.aclose()

    lines = sorted(map(json.loads, log.read_text().splitlines()), key=lambda line: int(line["id"]))
    clock = SimulatedClock()
    router = LimpetRouter(clock, "sticky", names := [engine.name for engine in rig.engines])
    requests = [Request([Part(0, 1)], 1, read_entry(line, file=0).hints) for line in lines]
    placements = []
    for request in requests:
        router.submit(request, placements.append)
    clock.run()
    assert [names[each.engine] for each in placements] == [line["engine"] for line in lines]
    assert len(lines) == 60
    assert {"conversation", "spilled"} <= {line["reason"] for line in lines}


async def test_the_engines_count_of_a_prompt_reaches_replay(rig, tmp_path):
    async def answer(request):
        return web.json_response({"usage": {"prompt_tokens": 77}})

    await rig.start(1, access_log=(log := tmp_path / "log"))
    rig.engines[0].answer = answer
    await rig.post(chat(image(1)))
    await rig.aclose()
    assert read_entry(json.loads(log.read_text()), file=0).prompt_tokens == 77


@pytest.mark.parametrize(
    ("gpu_seconds", "wait", "is_overloaded", "said"),
    [
        (120, 1, False, "would do worse: it takes 20% more GPU time"),
        (120, 0.5, False, "would help, though it takes 20% more GPU time"),
        (50, 2, False, "50% of the work on prompts, but with a p90 wait of 2.00 s"),
        (50, 9, True, "would do worse: it takes 50% less GPU time"),
    ],
)
def test_a_loss_is_said_plainly(gpu_seconds, wait, is_overloaded, said):
    requests = [read_entry(sized(n, n), file=0) for n in range(500)]
    fleets = [Fleet(["a", "b"], requests, clients=1)]
    theirs = Outcome(100, 1, 0, 1, is_overloaded=False, imbalance=1, re_encoding_seconds=0)
    ours = replace(
        theirs, gpu_seconds=gpu_seconds, p90_wait_seconds=wait, is_overloaded=is_overloaded
    )
    gain = Gain(
        500, 0.5, 0, theirs, ours, None, None, False, is_decoding_measured=True, saved_by={}
    )
    verdict = judge_gain(Traffic.of(fleets), fleets, gain)
    assert said in verdict.text
    assert verdict.would_help == ("worse" not in said)
