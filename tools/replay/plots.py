"""A replay's two plots: the wait by the number of engines, and the hits by the size of a cache."""

from collections.abc import Sequence
from pathlib import Path

from limpet.tools.reporting.plots import colour_of, new_figure, save

from .capacity import Capacity
from .simulation import LABELS, POLICIES, POOLED, HitRates

_LINE_STYLES = {"round-robin": "o-", "least-loaded": "x:", "sticky": "o-", POOLED: "--"}


def plot_waits(path: Path, capacities: Sequence[Capacity], target: float) -> None:
    """Each fleet has a panel. A cross marks a fleet that is overloaded."""
    from matplotlib.ticker import LogLocator  # It is an optional dependency.

    figure = new_figure(7, 4.2 * len(capacities))
    panels = figure.subplots(len(capacities), squeeze=False)[:, 0]
    for axes, capacity in zip(panels, capacities, strict=True):
        routers = ("least-loaded", "least-loaded", capacity.least_loaded)
        for label, policy, need in (routers, ("Limpet", "sticky", capacity.sticky)):
            colour = colour_of(policy)
            engines = [trial.engines for trial in need.trials]
            waits = [trial.p90_wait_seconds for trial in need.trials]
            needs = f"needs {need.engines}" if need.engines else "misses the target"
            axes.plot(engines, waits, color=colour, label=f"{label} {needs}")
            for trial in need.trials:
                marker = "x" if trial.is_overloaded else "o"
                axes.plot(trial.engines, trial.p90_wait_seconds, marker, color=colour)
        axes.axhline(target, color="black", linestyle=":", label=f"target, {target:g} s")
        axes.set(xlabel="Engines (a cross: overloaded)", ylabel="p90 wait for a first token, s")
        axes.set(yscale="log", xlim=(0, None))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.locator_params(axis="x", integer=True)
        title = "Simulated replay" if capacity.is_calibrated else "Simulated on guessed engines"
        axes.set_title(": ".join([title, *capacity.models[:1]]), parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        axes.legend(frameon=False)
    save(figure, path)


def plot_hits(path: Path, hit_rates: HitRates, requests: int) -> None:
    figure, sizes = new_figure(7, 4.2), list(hit_rates)
    axes = figure.subplots()
    for name in (*POLICIES, POOLED):
        rates = [100 * row[name] for row in hit_rates.values()]
        style = _LINE_STYLES[name] if len(sizes) > 1 else "o"
        axes.plot(sizes, rates, style, color=colour_of(name), label=LABELS[name], clip_on=False)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.set(xlabel="Images in each engine's cache", ylabel="Image hit rate, %", ylim=(0, 100))
    axes.set_title(f"Simulated replay of {requests:,} requests")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(LABELS), frameon=False)
    save(figure, path)
