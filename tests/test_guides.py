"""Runs the guides as they are written, with real processes and a stand-in for `vllm serve`.

A block whose first line is `# NAME.EXT` is a file to save. One that starts `limpet up` runs until
the test ends. One that needs another machine, or a program that is not here, is only parsed.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import click
import pytest
from PIL import Image

from limpet.cli.main import limpet
from tests.batch.pdfs import pdf
from tests.cli.conftest import install_vllm as install_vllm
from tests.cli.conftest import stand_in_vllm as stand_in_vllm
from tests.cli.process import eventually, get
from tests.ports import free_port

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
_CANNOT_RUN = re.compile(r"^\s*(\w+=\S+ )*(pip|docker|helm|kubectl|vllm) |gpu1:", re.MULTILINE)
# `limpet up` takes these flags of vLLM's without declaring them.
_PASSED_ON = {"-dp", "--trust-request-mm-kwargs"}


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


class Reader:
    """Somebody who follows guides in one folder, and one shell."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.port, self.output = folder, stack, free_port(), ""
        self.url, self.is_serving = f"http://127.0.0.1:{self.port}", False
        self.variables = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "LIMPET_PORT": str(self.port),
            "LIMPET_ROUTER": self.url,
            "LIMPET_HEALTH_INTERVAL": "0.1",
            "LIMPET_TIMER_SPEED": "20",
            "XDG_STATE_HOME": str(folder / "state"),
            "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
        }

    def follow(self, guide):
        text = (ROOT / f"docs/{guide}.md").read_text().replace("http://127.0.0.1:8000", self.url)
        for language, block in blocks(text):
            if named := re.match(r"# (\w+\.\w+)\n", block):
                self._save(named[1], block)
            elif language == "sh" and block.startswith("limpet up"):
                self._serve(block)
            elif language == "sh" and not _CANNOT_RUN.search(block):
                self._run(block)

    def _save(self, name, text):
        (self.folder / name).write_text(text)
        if self.is_serving and name == "limpet.yaml":
            eventually(lambda: "as the config file says" in (self.folder / "up.log").read_text())

    def _serve(self, block):
        log = self.stack.enter_context((self.folder / "up.log").open("w"))
        options = {"cwd": self.folder, "env": self.variables, "stdout": log, "stderr": log}
        process = self.stack.enter_context(subprocess.Popen(shlex.split(block), **options))
        self.stack.callback(process.terminate)
        eventually(lambda: process.poll() is not None or get(f"{self.url}/ready")[0] == 200)
        assert process.poll() is None, (self.folder / "up.log").read_text()
        self.is_serving = True

    def _run(self, block):
        command = ["bash", "-e", "-c", f"{block}\nenv -0 >.variables"]
        options = {"cwd": self.folder, "env": self.variables, "capture_output": True, "text": True}
        result = subprocess.run(command, **options)
        assert result.returncode == 0, block + result.stdout + result.stderr
        self.output += result.stdout
        exported = filter(None, (self.folder / ".variables").read_text().split("\0"))
        self.variables = dict(each.split("=", 1) for each in exported)


@pytest.fixture
def reader(tmp_path, stand_in_vllm):
    shutil.copytree(ROOT / "docs", (folder := tmp_path / "clone") / "docs")
    with ExitStack() as stack:
        yield Reader(folder, stack)


def test_from_a_first_answer_to_a_batch_job_and_its_replay(reader):
    # tests/cli/test_up.py has the real engine, which takes half a minute to start.
    reader.variables |= {"LIMPET_BACKEND": "vllm", "LIMPET_MODEL": "m", "LIMPET_ENGINES": "2"}
    reader.variables["LIMPET_ADMIN_KEY"] = "secret"  # as the guide to savings asks
    reader.follow("laptop")
    assert len(set(re.findall(r"^(engine-\d), .* s: GPU", reader.output, re.MULTILINE))) == 1

    (reader.folder / "pdfs").mkdir()
    for pages in (1, 2):
        (reader.folder / f"pdfs/{pages}.pdf").write_bytes(pdf(pages))
    (reader.folder / "schema.json").write_text(
        dict(blocks((ROOT / "docs/batch.md").read_text()))["json"]
    )
    reader.follow("batch")
    table = (reader.folder / "table.csv").read_text()
    assert re.fullmatch(r"file,error,supplier,total\n(pdfs/\d.pdf,,GPU \d,GPU \d\n){2}", table)

    reader.follow("batch-api")
    assert "completed=2, failed=0" in reader.output

    reader.follow("slow")
    assert "2 of 2 engines timed" in reader.output

    reader.follow("savings")
    assert "Images: 3 (3 distinct)" in reader.output
    assert "from `limpet check`" in reader.output
    assert re.search(r"For a p90 wait of 2 s in one burst of [\d.]+ s, Limpet", reader.output)
    assert (reader.folder / "waits.png").exists()


def test_replacing_vllm_serve(reader):
    reader.follow("vllm")
    assert json.loads(reader.output)["data"][0]["id"] == "Qwen/Qwen2.5-VL-7B-Instruct"


def test_the_recipes_for_agents_and_video(reader):
    for folder in ("screens", "clips"):
        (reader.folder / folder).mkdir()
    for turn in range(12):
        Image.new("L", (64, 64), turn).save(reader.folder / f"screens/{turn:02}.png")
    for clip in ("talk", "walk"):  # The stand-in decodes nothing, so an MP4's header is enough.
        (reader.folder / f"clips/{clip}.mp4").write_bytes(b"\0\0\0\x10ftypisom" + clip.encode())
    reader.follow("recipes")

    turns = re.findall(r"(engine-\d) \(session\), (\d+) screenshots", reader.output)
    assert [int(kept) for _, kept in turns] == [*range(1, 11), 5, 6]
    assert len({engine for engine, _ in turns}) == 1
    engines = re.findall(r"\? (engine-\d), ", reader.output)
    assert engines == engines[:1] * 3 != []
    answers = map(json.loads, (reader.folder / "answers.jsonl").read_text().splitlines())
    assert [answer["error"] for answer in answers] == [None] * 6


def test_sharing_a_fleet(reader):
    reader.follow("sharing")
    assert "serving" in reader.output.lower()
    assert get(f"{reader.url}/v1/models")[0] == 401


def test_running_a_fleet(reader):
    reader.follow("fleet")
    assert "invoices (of Qwen/Qwen3-VL-8B-Instruct) on engine-0" in reader.output
    status = json.loads(get(f"{reader.url}/status.json")[1])
    assert len(status["engines"]) == 6


def test_training_on_the_fleet(reader):
    reader.follow("training")
    assert reader.output.count('"success": true') == 3
    status = json.loads(get(f"{reader.url}/status.json")[1])
    assert (len(status["engines"]), status["paused_models"]) == (2, [])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_the_flags_that_it_is_given(page):
    scripts = (block for language, block in blocks(page.read_text()) if language == "sh")
    for line in re.findall(r"^limpet (.*)", "".join(scripts), re.MULTILINE):
        command, words = limpet, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        known = {flag for param in command.params for flag in param.opts} | _PASSED_ON
        assert {word for word in words if re.fullmatch(r"-[\w-]+", word)} <= known, line
