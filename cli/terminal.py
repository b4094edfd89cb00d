"""Shows a router's words in a terminal, as text and never as markup or control codes."""

import sys
from collections.abc import Collection

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from limpet.router.telemetry.status_schema import EngineStatus

_COLOURS = {"up": "green", "down": "red", "ejected": "red"}
_UNLIMITED_WIDTH = 10_000


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def condition(engine: EngineStatus) -> Text:
    if engine.drained:
        return plain("drained" if engine.state == "up" else f"{engine.state}, drained", "yellow")
    return plain(engine.state, _COLOURS.get(engine.state, "yellow" if engine.missed else ""))


def table(*headings: str, numbers: Collection[str]) -> Table:
    columns = (
        Column(heading, justify="right" if heading in numbers else "left", overflow="fold")
        for heading in headings
    )
    return Table(*columns, box=None, pad_edge=False)


def show(*paragraphs: RenderableType) -> None:
    """In a pipe, no row is wrapped, so that grep finds all of it."""
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    for number, paragraph in enumerate(paragraphs):
        if number:
            console.line()
        console.print(paragraph)
