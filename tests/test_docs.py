"""The manual names all that exists, and nothing that does not."""

import ast
import re
from pathlib import Path

import click
import pytest

from limpet.cli.main import limpet
from limpet.engine.metrics import Metrics as EngineMetrics
from limpet.router.http.routes import INFERENCE_PATHS, READ_ONLY_PATHS
from limpet.router.placement.policy import Reason
from tests.router.rig import Rig

ROOT = Path(__file__).parent.parent
REFERENCE = (ROOT / "docs/reference.md").read_text()
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def commands(group=limpet, prefix="limpet"):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if name == "admin":  # its commands share one section, and `pause` has all of their flags
            yield f"{prefix} {name}", command.commands["pause"]
        elif isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def documented_flags(command):
    section = re.search(rf"^#+ `{command}`\n(.*?)^#", REFERENCE, re.MULTILINE | re.DOTALL)[1]
    first_cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return set(re.findall(r"`(--[\w-]+)", " ".join(first_cells)))


@pytest.mark.parametrize(("name", "command"), list(commands()), ids=dict(commands()))
def test_every_flag_is_in_the_reference(name, command):
    shown = (param for param in command.params if not getattr(param, "hidden", False))
    flags = {flag for param in shown for flag in param.opts if flag.startswith("--")}
    documented = documented_flags(name)
    if name == "limpet up":
        flags -= documented_flags("limpet route") | documented_flags("limpet engine")
        documented &= flags
    assert documented == flags


async def test_every_metric_is_in_the_reference():
    async with Rig() as rig:
        await rig.start(1)
        text = await (await rig.client.get("/metrics")).text() + EngineMetrics().render().decode()
    exported = set(re.findall(r"^# TYPE (limpet_\w+)", text, re.MULTILINE))
    assert set(re.findall(r"`(limpet_\w+)`", REFERENCE)) == exported


def test_every_header_reason_and_path_is_in_the_reference():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "router").rglob("*.py"))
    texts = {
        node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    }
    headers = {text for text in texts if re.fullmatch(r"(?i)x-[a-z-]+|Retry-After", str(text))}
    assert "x-limpet-engine" in headers
    wanted = {*headers, *Reason, *INFERENCE_PATHS, *READ_ONLY_PATHS} - {
        "x-gzip",
        "X-Content-Type-Options",
    }
    assert {name for name in wanted if f"`{name.lower()}`" not in REFERENCE.lower()} == set()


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
