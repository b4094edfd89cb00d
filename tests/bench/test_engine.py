import json
import subprocess
import sys
from contextlib import asynccontextmanager
from io import BytesIO

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner
from PIL import Image

from limpet.cli.main import limpet
from limpet.tools.bench.chat_client import chat_client
from limpet.tools.bench.contenders import BenchError
from limpet.tools.bench.engine.measures import Trial
from limpet.tools.bench.engine.servers import link_model
from limpet.tools.bench.pages import page_png
from tests.cli.process import run


def write_model(folder):
    arguments = ["bench", "random-model", str(folder), "--thin"]
    return CliRunner().invoke(limpet, arguments, catch_exceptions=False)


@pytest.fixture
def model(tmp_path):
    assert write_model(tmp_path / "model").exit_code == 0
    return tmp_path / "model"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_every_figure_is_measured(model, tmp_path):
    file = tmp_path / "results.json"
    quickly = ("--model", model, "--rounds", 1, "--peer", "none", "--json-file", file)
    result = run("bench", "engine", *quickly, "--context", 300)
    assert result.returncode == 0, result.stderr
    figures = json.loads(file.read_text())["medians"]["limpet engine"]
    assert len(figures) == 8
    assert all(figure > 0 for figure in figures.values())
    assert result.stdout.count("ratio:") == 3


def test_the_random_model_overwrites_nothing(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    assert "is not empty" in write_model(tmp_path).output
    assert (tmp_path / "config.json").read_text() == "mine"


def test_the_other_benchmarks_need_no_extra():
    script = "import sys, limpet.cli.bench; print(*{'PIL', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_a_page_follows_from_its_seed():
    assert page_png(1) == page_png(1) != page_png(2)
    assert Image.open(BytesIO(page_png(1))).size == (1000, 1288)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("preprocessor_config.json", '{"do_image_splitting": true}'),
        ("processor_config.json", '{"image_processor": {"do_image_splitting": true}}'),
    ],
)
def test_tiling_changes_in_the_copy_alone(tmp_path_factory, name, text):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("target")
    (source / name).write_text(text)
    assert link_model(source, target, tiling=False) == {"do_image_splitting": False}
    assert (target / name).read_text() == text.replace("true", "false")
    assert (source / name).read_text() == text


@asynccontextmanager
async def client_of_server_sending(*events):
    async def answer(_):
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with TestServer(app) as server, chat_client(str(server.make_url(""))) as client:
        yield client


def usage(prompt, completion):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TEXT = {"choices": [{"delta": {"content": "Hello"}}]}


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([ROLE, TEXT, usage(81, 4)], "was 80 tokens to the first and 81 to the second"),
        ([ROLE, TEXT, usage(80, 3)], "had 3 tokens, not 4"),
        ([ROLE, usage(80, 4)], "without an answer"),
        ([ROLE, TEXT], "without its token counts"),
        ([ROLE, {"error": "out of memory"}], "out of memory"),
    ],
)
async def test_a_run_that_would_mislead_fails(events, cause):
    async with client_of_server_sending(*events) as client:
        with pytest.raises(BenchError, match=cause):
            await Trial(client, prompt_tokens={0: 80}).warm_up()
