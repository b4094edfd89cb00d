"""What every plot shares. matplotlib is an extra, so it is imported only when it is needed."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {
    "batch": "#0b7285",
    "sticky": "#0b7285",
    "send-whole": "#66a8b3",
    "round-robin": "#868e96",
    "least-loaded": "#adb5bd",
}
_PEER_COLOUR = "#d9a066"


class PlotError(Exception):
    """A plot cannot be drawn or written."""


def require_plotting(path: Path) -> None:
    """Fails now for what would otherwise fail after all the work."""
    if find_spec("matplotlib") is None:
        raise PlotError("a plot needs matplotlib: in Limpet's folder, run pip install '.[bench]'")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise PlotError("a plot's file must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise PlotError(f"cannot write {path}: no such folder")


def colour_of(router: str) -> str:
    return _COLOURS.get(router, _PEER_COLOUR)


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save(figure: "Figure", path: Path) -> None:
    figure.savefig(path, dpi=130)
