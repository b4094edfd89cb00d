"""The whole product: real processes, the default model and the OpenAI SDK."""

import io
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
from PIL import Image, ImageDraw

from tests.bodies import image_part, user
from tests.cli.process import Server, eventually, get, is_running, run
from tests.cli.test_up_ports import can_take, is_refused, on_linux
from tests.scraping import total

KEY = "hunter2,hunter3"


def circle(colour):
    picture, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((32, 32, 224, 224), fill=colour)
    picture.save(file, "PNG")
    return file.getvalue()


def ask(fleet, colour, question="What color is the circle? Answer in one word."):
    """Returns the engine's name and its answer."""
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=KEY, max_retries=0) as client:
        reply = client.chat.completions.with_raw_response.create(
            model=client.models.list().data[0].id,
            messages=[user(image_part(circle(colour)), question)],
            max_tokens=8,
            temperature=0,
        )
    return reply.headers["x-limpet-engine"], reply.parse().choices[0].message.content.lower()


def engine_metric(fleet, engine, name):
    return total(get(f"{fleet.engine_url(engine)}/metrics")[1], f"limpet_engine_{name}")


def healthy_engines(fleet):
    return total(get(f"{fleet.url}/metrics")[1], "limpet_engine_healthy")


@pytest.fixture(scope="module")
def fleet():
    room_for_one_image = 0.0002
    options = ["--engines", 2, "--device", "cpu", "--mm-cache-gb", room_for_one_image]
    options += ["--served-model-name", "small eyes", "alias", "--api-key", "other", KEY]
    with Server("up", *options) as up:
        up.wait_until_ready()
        up.wait_for(lambda: "Limpet is ready" in up.output)
        assert healthy_engines(up) == 2
        yield up
        assert up.stop(signal.SIGINT) == 0
        assert not any(map(is_running, up.engine_pids()))


def test_it_prints_its_url_and_a_request_to_try(fleet):
    assert f"curl {fleet.url}/v1/chat/completions" in fleet.output
    assert "tiling" in fleet.output.lower()
    assert '"model": "small eyes"' in fleet.output


def test_the_key_is_required_and_shown_nowhere(fleet):
    assert get(f"{fleet.url}/v1/models")[0] == 401
    pid = str(fleet.engine_pids()[-1])
    arguments = subprocess.check_output(["ps", "-ww", "-o", "args=", "-p", pid], text=True)
    assert "engine" in arguments
    assert "hunter" not in arguments + fleet.output
    assert "Bearer YOUR_KEY" in fleet.output


def test_an_engine_takes_neither_the_clients_key_nor_none(fleet):
    url = f"{fleet.engine_url('engine-0')}/v1/models"
    assert get(url)[0] == get(url, key=KEY)[0] == 401


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_a_circle_is_seen_and_a_repeat_hits_the_same_engine(fleet, colour):
    engine, answer = ask(fleet, colour)
    assert colour in answer
    hits = engine_metric(fleet, engine, "mm_cache_hits_total")
    assert ask(fleet, colour, "What shape is this?")[0] == engine
    assert engine_metric(fleet, engine, "mm_cache_hits_total") == hits + 1


def test_answers_stay_right_while_an_engine_with_a_small_cache_restarts_cold(fleet):
    colours = ["red", "blue", "green"] * 2
    victim, _ = ask(fleet, "red")
    with ThreadPoolExecutor(len(colours)) as clients:
        during = clients.map(lambda colour: ask(fleet, colour), colours)
        os.kill(fleet.engine_pids(victim)[0], signal.SIGKILL)
        during = list(during)
        fleet.wait_for(lambda: len(fleet.engine_pids(victim)) == 2 and healthy_engines(fleet) == 2)
        assert ask(fleet, "red")[0] == victim  # alone, since load may move an image
        after = list(clients.map(lambda colour: ask(fleet, colour), colours))
    for colour, (_, answer) in zip(colours * 2, during + after, strict=True):
        assert colour in answer
    assert any(engine_metric(fleet, f"engine-{n}", "mm_cache_evictions_total") for n in (0, 1))


def test_a_model_that_cannot_load_fails_with_the_cause(tmp_path):
    result = run("up", "--engines", 1, "--model", tmp_path, "--port", 0)
    assert result.returncode == 1
    assert str(tmp_path) in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_engine_outlives_a_fleet_that_is_stopped_while_starting(how):
    with Server("up", "--engines", 2, "--device", "cpu") as up:
        up.wait_for(lambda: len(up.engine_pids()) == 2)
        assert get(f"{up.url}/v1/models")[0] == 503
        up.stop(how)
        eventually(lambda: not any(map(is_running, up.engine_pids())))


@on_linux
def test_no_server_can_take_the_port_of_an_engine_that_is_loading():
    with Server("up", "--engines", 1, "--device", "cpu") as up:
        [pid] = up.wait_for(up.engine_pids)
        os.kill(pid, signal.SIGSTOP)  # so that it cannot finish loading
        try:
            port = urlsplit(up.engine_url("engine-0")).port
            assert (can_take(port), is_refused(port)) == (False, True)
        finally:
            os.kill(pid, signal.SIGCONT)
