"""Replay finds an engine's speed from its times, and sizes a fleet with it."""

import random
from dataclasses import replace
from functools import partial

import pytest
from click.testing import CliRunner
from PIL import Image

from limpet.cli.main import limpet
from limpet.router.media.hints import RoutingHints
from limpet.tools.replay.fitting import TYPICAL
from limpet.tools.simulator.api_server import ApiServer
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.limpet_router import LimpetRouter
from limpet.tools.simulator.traffic import Arrival, Part, Request, Traffic
from limpet.tools.simulator.world import World
from tests.bodies import chat, data_url, image, png, user
from tests.replay.replaying import jsonl, logged, replay_in

LARGE = replace(TYPICAL, step=0.03, prefill=400e-6, generate=400e-6, encoder_tokens=4096)
FEW = 40  # requests; enough for a fit, where a test only compares two of them


@pytest.fixture
def replay(tmp_path):
    return partial(replay_in, tmp_path)


class Recording(ApiServer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.jobs = []

    def submit(self, job):
        self.jobs.append(job)
        super().submit(job)


def log_of(profile, requests=150, rate=1.0, pages=30, stream=True, upload=0):
    """What a router logs before one such engine. A page has 500 tokens, and 2,000 by its size."""
    rng, clock, arrivals, time = random.Random(0), SimulatedClock(), [], 0
    for number in range(requests):
        page, text = rng.randrange(1, pages + 1), rng.choice([20, 200])
        parts = [Part(page, 500, page, unscaled_tokens=2000), Part(1000 + number, text)]
        time += rng.expovariate(rate)
        arrivals.append(Arrival(time, Request(parts, rng.randint(2, 20), RoutingHints())))
    router, server = LimpetRouter(clock, "round-robin", ["only"]), Recording(clock, profile)
    timings = World(clock, [server], [router]).play(Traffic(arrivals))
    for job, timing in zip(server.jobs, timings, strict=True):
        page, text = job.request.parts
        noise = rng.uniform(0.95, 1.05)
        moments = job.prepared_at, timing.first_token, timing.ended
        headers, first_byte, end = (upload + (each - timing.sent) * noise for each in moments)
        yield logged(
            page.media,
            timing.sent - upload,
            end,
            headers_seconds=headers if stream else end,
            first_byte_seconds=first_byte if stream else end,
            stream=stream,
            blocks=[
                f"{page.media:016x}:1:2000:{page.media:016x}",
                f"{text.prefix:016x}:0:{text.tokens}",
            ],
            prompt_tokens=job.request.prompt_tokens,
            output_tokens=job.request.answer_tokens,
            attempts=[{"sent_seconds": upload, "kv_tokens": 300_000}],
        )


def error_of(tmp_path, lines, flags):
    (tmp_path / "in").write_bytes(jsonl(lines))
    ran = CliRunner().invoke(limpet, ["replay", str(tmp_path / "in"), *flags.split()])
    assert ran.exit_code
    return ran.stderr


@pytest.mark.parametrize("stream", [True, False])
def test_a_log_gives_its_engines_speed_and_caches(replay, stream):
    result = replay(log_of(LARGE, stream=stream))
    [found] = result.figures["calibrations"]
    assert (found["source"], found["timed_requests"]) == ("access log", 150)
    assert found["error"] < 0.05
    for name in ("step", "prefill"):
        assert found["profile"][name] == pytest.approx(getattr(LARGE, name), rel=0.15)
    assert (found["profile"]["kv_tokens"], found["profile"]["shares_core"]) == (300_000, False)
    assert "decode_video" in found["assumed"]
    assert "from an access log" in result.out
    assert "the time to decode a video" in result.out


def test_a_small_encoder_cache_shows_in_the_times(replay):
    slow_encoder = replace(LARGE, encode=600e-6)
    [found] = replay(log_of(slow_encoder)).figures["calibrations"]
    assert found["profile"]["encoder_tokens"] == 4096
    assert found["profile"]["encode"] == pytest.approx(600e-6, rel=0.15)


def test_a_few_requests_are_enough_to_show_the_encoder_caches_size(replay):
    engine = replace(LARGE, encode=600e-6, encoder_tokens=32_768)
    [found] = replay(log_of(engine, requests=400, rate=0.5, pages=36)).figures["calibrations"]
    assert found["profile"]["encoder_tokens"] == 32_768
    assert "encoder_tokens" in found["assumed"]  # A larger one would do as well.


@pytest.mark.parametrize("upload", [0, 3])
@pytest.mark.parametrize("decode", [0.5e-6, 100e-6])
def test_streams_show_what_decoding_takes_however_slow_their_upload(replay, decode, upload):
    log = log_of(replace(LARGE, decode_image=decode), upload=upload)
    saved = replay(log).figures["gain"]["saved_by"]["names"]["api_cpu_seconds"]
    assert saved == pytest.approx((150 - 30) * 2000 * decode, rel=0.1, abs=0.3)


def test_headers_that_a_proxy_held_back_are_not_taken_for_decoding(replay):
    lines = list(log_of(LARGE, requests=FEW))
    held, absent = (
        replay([line | {"headers_seconds": headers(line)} for line in lines]).figures
        for headers in (lambda line: line["first_byte_seconds"] - 0.002, lambda line: None)
    )
    assert held["calibrations"][0]["timed_requests"] == FEW
    assert held == absent


@pytest.mark.parametrize("counts", [{}, {"output_tokens": None}], ids=["counted", "uncounted"])
def test_a_stream_that_a_proxy_held_to_its_end_tells_what_a_whole_reply_does(replay, counts):
    whole = [line | counts for line in log_of(LARGE, requests=FEW, stream=False)]
    held = [line | {"stream": True} for line in whole]
    [found] = replay(held).figures["calibrations"]
    assert found["timed_requests"] == (0 if counts else FEW)
    assert [found] == replay(whole).figures["calibrations"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_saving_of_cpu_is_claimed_only_if_decoding_was_measured(replay, stream):
    result = replay(log_of(replace(LARGE, decode_image=20e-6), stream=stream))
    assert result.figures["gain"]["is_decoding_measured"] == stream
    assert ("Apart from GPU time, Limpet saves" in result.out) == stream
    assert ("If your files take the usual time to decode" in result.out) != stream


def test_a_larger_model_costs_more_and_no_calibration_is_said_plainly(replay, tmp_path):
    bodies = [chat(png(2000, str(number))) for number in range(40)]
    (log := tmp_path / "large.jsonl").write_bytes(jsonl(log_of(LARGE)))
    guessed, large = replay(bodies), replay(bodies, flags=f"--calibrate-on {log}")
    assert "only the ratios mean anything" in guessed.out
    assert "only the ratios" not in large.out
    seconds = large.figures["gain"]["sticky"]["gpu_seconds"]
    assert seconds == pytest.approx(40 * 500 * (LARGE.prefill + LARGE.encode), rel=0.15)


def test_the_work_does_not_depend_on_the_engines_and_too_few_are_overloaded(replay):
    log = [logged(n, n / 40, blocks=[f"{n:016x}:1:1000:{n:016x}"], seconds=0.1) for n in range(600)]
    one, four, sixteen = (replay(log, flags=f"--engines {count}") for count in (1, 4, 16))
    for result in (one, four, sixteen):
        assert result.figures["gain"]["sticky"]["gpu_seconds"] == pytest.approx(600 * 0.07)
        assert ("overloaded" in result.out) == (result is one)
        assert result.figures["gain"]["sticky"]["is_overloaded"] == (result is one)


def test_the_fewest_engines_for_a_wait_are_found_and_drawn(replay, tmp_path):
    seeds = random.Random(0).choices(range(40), k=400)
    bodies = [chat(png(4000, str(seed)), max_tokens=2) for seed in seeds]
    plot = tmp_path / "waits.svg"
    result = replay(bodies, flags=f"--rate 20 --p90-wait 0.6 --plot-file {plot}")
    [capacity] = result.figures["capacities"]
    ours, theirs = capacity["sticky"]["engines"], capacity["least_loaded"]["engines"]
    assert 0 < ours < theirs
    assert f"Limpet needs {ours} engine" in result.out
    assert f"Limpet needs {ours}" in plot.read_text()
    for engines, is_met in ((theirs, True), (theirs - 1, False)):
        gain = replay(bodies, flags=f"--rate 20 --engines {engines}").figures["gain"]
        assert (gain["least_loaded"]["p90_wait_seconds"] <= 0.6) == is_met


def test_a_wait_that_an_idle_engine_misses_is_out_of_reach(replay):
    result = replay([chat(png(4000, str(n))) for n in range(50)], flags="--rate 1 --p90-wait 0.1")
    assert result.figures["capacities"][0]["sticky"]["engines"] is None
    assert "misses it with every number that was tried" in result.out
    assert len(result.figures["capacities"][0]["sticky"]["trials"]) <= 5
    assert "the prompts take that long by themselves" in result.out
    assert "guessed engines, and not yours" in result.out


def new_pages(times, tokens=1000):
    """On an engine of the estimated speed, 1,000 tokens take 0.07 s."""
    return [
        logged(n, time, 0.02, blocks=[f"{n:016x}:1:{tokens}:{n:016x}"])
        for n, time in enumerate(times)
    ]


def test_a_burst_is_judged_by_its_wait(replay):
    result = replay(new_pages([0] * 200), flags="--p90-wait 20")
    assert "overloaded" not in result.out
    assert "Limpet needs 1 engine, and a least-loaded balancer needs 1 engine" in result.out
    assert "For a p90 wait of 20 s in one burst of 0.0 s, Limpet" in result.out


def test_a_long_lull_lets_the_engines_work_off_a_burst(replay):
    one, three = (
        replay(new_pages([600 * step for step in range(steps) for _ in range(100)], 8000))
        for steps in (1, 3)
    )
    wait = one.figures["gain"]["least_loaded"]["p90_wait_seconds"]
    assert wait > 40
    assert three.figures["gain"]["least_loaded"]["p90_wait_seconds"] == pytest.approx(wait, rel=0.1)
    assert "overloaded" not in three.out
    assert "they came at 0.25 a second on average" in three.out


def test_a_fleet_that_falls_slowly_behind_is_too_small_for_any_wait(replay):
    result = replay(new_pages(n / 17 for n in range(250)), flags="--p90-wait 60")
    assert "Limpet needs 2 engines, and a least-loaded balancer needs 2 engines" in result.out


def test_load_that_rises_late_overloads_only_a_fleet_that_is_too_small(replay):
    log = new_pages([*range(20), *(20 + n / 20 for n in range(200))], 8000)
    assert "overloaded" in replay(log, flags="--engines 4").out
    assert "overloaded" not in replay(log, flags="--engines 32").out
    [capacity] = replay(log, flags="--p90-wait 1").figures["capacities"]
    assert 11 <= capacity["sticky"]["engines"] <= 16


def test_the_search_goes_on_although_a_few_more_engines_bring_nothing(replay):
    # Least-loaded scatters the copies, so each of up to eight engines computes every page.
    pages = [page for page in range(1, 9) for _ in range(8)]
    log = [logged(page, 0, 0.02, blocks=[f"{page:016x}:1:8000:{page:016x}"]) for page in pages]
    [capacity] = replay(log, flags="--p90-wait 1").figures["capacities"]
    assert 32 < capacity["least_loaded"]["engines"] <= 64


def test_one_engine_still_saves_cpu_time(replay):
    result = replay([chat(png(2000, str(n % 5))) for n in range(50)], flags="--engines 1")
    assert "of the API servers' CPU time" in result.out
    assert "| API CPU-seconds |\n" in result.out


def test_what_is_missing_is_named(tmp_path):
    assert "Give --rate" in error_of(tmp_path, [chat()], "--p90-wait 1")
    (short := tmp_path / "short").write_bytes(jsonl(log_of(LARGE, requests=5)))
    assert "too few of its requests" in error_of(tmp_path, [chat()], f"--calibrate-on {short}")


def test_the_savings_of_each_means_add_up(replay):
    seeds = random.Random(0).choices(range(20), k=200)
    gain = replay([chat(png(2000, str(seed))) for seed in seeds]).figures["gain"]
    saved = gain["saved_by"]
    for figure in ("gpu_seconds", "api_cpu_seconds"):
        whole = gain["least_loaded"][figure] - gain["sticky"][figure]
        assert sum(each[figure] for each in saved.values()) == pytest.approx(whole)
    assert saved["placement"]["gpu_seconds"] > 0.8 * gain["gpu_seconds_saved"]
    assert saved["placement"]["api_cpu_seconds"] == pytest.approx(0)
    assert saved["names"]["api_cpu_seconds"] > 0.7 * gain["least_loaded"]["api_cpu_seconds"]


def about(url, **fields):
    part = {"type": "image_url", "image_url": {"url": url}, **fields}
    return {"model": "m", "messages": [user(part, "What?")]}


def test_a_file_at_a_url_is_never_sent_by_name(replay):
    bodies = [about(f"https://files.example/{n % 5}.png") for n in range(50)]
    assert replay(bodies).figures["gain"]["saved_by"]["names"]["api_cpu_seconds"] == 0


def test_a_file_costs_the_same_by_path_as_inline(replay, tmp_path):
    files = {f"{n}.png": png(500 * (n + 1), str(n)) for n in range(8)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    inline = replay([about(data_url(content)) for content in files.values()] * 3).figures
    for prefix in ("", f"{tmp_path}/", f"file://{tmp_path}/"):
        assert replay([about(prefix + name) for name in files] * 3).figures == inline

    result = replay([about("0.png"), about("missing.png")])
    assert result.figures["bad_lines"] == 1
    assert result.errors == [
        "line 2: cannot read its media 'missing.png': No such file or directory"
    ]


def test_a_pdf_costs_the_same_inline_as_by_path(replay, tmp_path):
    first, *others = (Image.new("L", (20, 20), shade) for shade in range(3))
    first.save(pdf := tmp_path / "three.pdf", save_all=True, append_images=others)
    by_path = replay([about("three.pdf")] * 3).figures
    assert by_path["distinct_images"] == 3
    assert replay([about(data_url(pdf.read_bytes()))] * 3).figures == by_path


@pytest.mark.parametrize(("drops_at_once", "is_named"), [(1, True), (12, False), (99, False)])
def test_a_sliding_window_of_screenshots_is_named(replay, drops_at_once, is_named):
    def turn(agent, number):
        first = max(0, number - 3) // drops_at_once * drops_at_once
        return chat(*(image(f"{agent} {each}") for each in range(first, number + 1)))

    out = replay([turn(agent, number) for number in range(20) for agent in range(3)]).out
    assert ("Drop old screenshots several at a time" in out) == is_named


def test_a_job_of_low_priority_calls_for_no_more_engines(replay):
    def page(key, time, **fields):
        return logged(key, time, blocks=[f"{key:016x}:1:1000:{key:016x}"], **fields)

    people = [page(n, n) for n in range(30)]
    job = [page(n, 10, priority="low") for n in range(100, 200)]
    result = replay(people + job, flags="--p90-wait 1")
    assert result.figures["capacities"][0]["sticky"]["engines"] == 1
    assert "100 requests of low priority" in result.out
    assert replay(job, flags="--p90-wait 1").figures["capacities"][0]["sticky"]["engines"] > 1
