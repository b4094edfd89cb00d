"""The manual names all that exists, and nothing that does not."""

import ast
import re
from importlib import import_module
from pathlib import Path

import click
import pytest

from limpet.cli.main import limpet
from limpet.engine.metrics import Metrics as EngineMetrics
from limpet.router.fleet.engine import State
from limpet.router.http.routes import FLEET_CALLS, INFERENCE_PATHS, READ_ONLY_PATHS
from limpet.router.placement.policy import Reason
from tests.router.rig import Rig

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def text_of(*names):
    return "".join((ROOT / "docs" / f"{name}.md").read_text() for name in names)


def flags_of(command):
    if isinstance(command, click.Group):
        return {flag for each in command.commands.values() for flag in flags_of(each)}
    shown = (param for param in command.params if not getattr(param, "hidden", False))
    return {flag for param in shown for flag in param.opts if flag.startswith("--")}


def documented_flags(command):
    """Those in the first column of its section's table, or else in its own row."""
    text = text_of("reference", "engine")
    if section := re.search(rf"^#+ `limpet {command}`\n(.*?)^#", text, re.MULTILINE | re.DOTALL):
        cells = re.findall(r"^\|([^|]*)\|", section[1], re.MULTILINE)
    else:
        cells = re.findall(rf"^\| \[`limpet {command}`.*", text, re.MULTILINE)
    return set(re.findall(r"`(--[\w-]+)", " ".join(cells)))


@pytest.mark.parametrize("name", sorted(set(limpet.list_commands(None)) - {"bench"}))
def test_every_flag_is_in_the_reference(name):
    flags, documented = flags_of(limpet.get_command(None, name)), documented_flags(name)
    if name == "up":
        flags -= documented_flags("route") | documented_flags("engine")
        documented &= flags
    assert documented == flags


async def test_every_field_of_the_status_is_in_the_reference():
    async with Rig() as rig:
        await rig.start(1)
        status = await (await rig.client.get("/status.json")).json()
    fields = {*status, *status["engines"][0], *status["models"][0], *status["history"]}
    assert {name for name in fields if f"`{name}`" not in text_of("monitoring")} == set()


async def test_every_metric_is_in_the_reference():
    async with Rig() as rig:
        await rig.start(1)
        text = await (await rig.client.get("/metrics")).text() + EngineMetrics().render().decode()
    exported = set(re.findall(r"^# TYPE (limpet_\w+)", text, re.MULTILINE))
    named = set(re.findall(r"`(limpet_\w+)`", text_of("monitoring", "engine")))
    assert named - {"limpet_log"} == exported  # which is a field of the access log


def test_every_header_reason_and_path_is_in_the_reference():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "router").rglob("*.py"))
    texts = {
        node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    }
    headers = {text for text in texts if re.fullmatch(r"(?i)x-[a-z-]+|Retry-After", str(text))}
    assert "x-limpet-engine" in headers
    wanted = {*headers, *Reason, *INFERENCE_PATHS, *READ_ONLY_PATHS, *FLEET_CALLS, *State} - {
        "x-gzip",
        "X-Content-Type-Options",
    }
    text = text_of("reference", "routing", "failures").lower()
    assert {name for name in wanted if f"`{name.lower()}`" not in text} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, target


def test_the_architecture_names_real_files():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert named
    for name in named:
        assert any((ROOT / folder / name).exists() for folder in ("", "router", "engine")), name


def test_the_walk_names_real_methods_in_six_files():
    steps = re.findall(r"^\| \d+ \| `(.*?)` \| `(\w+)\.(\w+)`", text_of("architecture"), re.M)
    assert len({file for file, *_ in steps}) == 6
    for file, owner, method in steps:
        module = import_module(f"limpet.router.{file.removesuffix('.py').replace('/', '.')}")
        assert method in vars(getattr(module, owner))
