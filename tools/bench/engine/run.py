"""Measures the servers in turns, on the same cores, and reports."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import uvloop

from limpet.tools.reporting.tables import print_table, progress_bar, write_json

from ..contenders import BenchError
from .measures import ANSWER_TOKENS, CLIENTS, MISSES, Figures, Trial, medians
from .servers import LIMPET, PEER, is_peer_installed, long_context_options, serving
from .settings import EngineBenchSettings

_ROWS: Mapping[str, Callable[[Figures], float]] = {
    "first token, new image, ms": lambda f: 1e3 * f.new_image_first_token_seconds,
    "first token, cached image, ms": lambda f: 1e3 * f.cached_image_first_token_seconds,
    "ratio: new ÷ cached": lambda f: (
        f.new_image_first_token_seconds / f.cached_image_first_token_seconds
    ),
    "tokens/s, 1 client": lambda f: f.one_client_tokens_per_second,
    f"tokens/s, {CLIENTS} clients": lambda f: f.many_clients_tokens_per_second,
    f"ratio: {CLIENTS} clients ÷ 1": lambda f: (
        f.many_clients_tokens_per_second / f.one_client_tokens_per_second
    ),
    f"first token, a hit behind {MISSES} misses, ms": lambda f: (
        1e3 * f.hit_behind_misses_first_token_seconds
    ),
    "first token, the last miss, ms": lambda f: 1e3 * f.last_miss_first_token_seconds,
    "ratio: hit ÷ last miss": lambda f: (
        f.hit_behind_misses_first_token_seconds / f.last_miss_first_token_seconds
    ),
    "each later token, new image, ms": lambda f: 1e3 * f.new_image_seconds_per_token,
    "each later token, long context, ms": lambda f: 1e3 * f.long_context_seconds_per_token,
}


def run(weights: Path, settings: EngineBenchSettings) -> None:
    cores = _set_cores_aside(settings.cores)
    names = [LIMPET] if settings.peer == "none" else [LIMPET, PEER]
    if PEER in names and not is_peer_installed():
        print(f"Skipping {PEER}. For it: pip install 'transformers[serving]'", file=sys.stderr)
        names.remove(PEER)
    _report(uvloop.run(_measure(names, weights, cores, settings)), settings)


def _set_cores_aside(count: int) -> list[int]:
    """Returns the servers' cores, and moves this process to the others, if there are any."""
    if sys.platform != "linux":
        raise BenchError("this benchmark needs Linux")
    cores = sorted(os.sched_getaffinity(0))
    if count > len(cores):
        raise BenchError(f"--cores is {count}, but only {len(cores)} can be used")
    os.sched_setaffinity(0, cores[:-count] or cores)
    return cores[-count:]


async def _measure(
    names: Sequence[str], weights: Path, cores: Sequence[int], settings: EngineBenchSettings
) -> dict[str, list[Figures]]:
    rounds: dict[str, list[Figures]] = {name: [] for name in names}
    prompt_tokens: dict[int, int] = {}
    # A CPU's speed drifts, so servers alternate round by round. A GPU may not hold both at once.
    groups = [names] if settings.device == "cpu" else [[name] for name in names]
    with progress_bar() as progress:
        task = progress.add_task("rounds", total=len(names) * settings.rounds)
        for group in groups:
            async with AsyncExitStack() as servers:
                trials = {}
                for name in group:
                    server = serving(name, weights, cores, settings)
                    trials[name] = Trial(await servers.enter_async_context(server), prompt_tokens)
                    await trials[name].warm_up()
                async for name, figures in _take_turns(trials, settings):
                    rounds[name].append(figures)
                    progress.advance(task)
    return rounds


async def _take_turns(
    trials: Mapping[str, Trial], settings: EngineBenchSettings
) -> AsyncIterator[tuple[str, Figures]]:
    for _ in range(settings.rounds):
        figures = {name: await trial.round() for name, trial in trials.items()}
        for name, trial in trials.items():
            seconds = await trial.long_context(settings.context, long_context_options(name))
            yield name, replace(figures[name], long_context_seconds_per_token=seconds)


def _report(rounds: Mapping[str, Sequence[Figures]], settings: EngineBenchSettings) -> None:
    results = {name: medians(each) for name, each in rounds.items()}
    rows = []
    for label, figure in _ROWS.items():
        is_ratio = label.startswith("ratio")
        ours, *theirs = values = [figure(each) for each in results.values()]
        cells = [f"{value:.2f}x" if is_ratio else f"{value:,.1f}" for value in values]
        rows.append(
            [label, *cells, *("" if is_ratio else f"{ours / each:.2f}x" for each in theirs)]
        )
    print_table(
        f"{settings.model} on {settings.device} in {settings.dtype}. Cores: {settings.cores}. "
        f"Medians of {settings.rounds}. Answers have {ANSWER_TOKENS} tokens, "
        f"and the long context {settings.context:,}.",
        ["", *results, *(["limpet ÷ peer"] if PEER in results else [])],
        rows,
    )
    write_json(
        settings.json_file,
        {
            "settings": settings.model_dump(exclude={"json_file"}),
            "versions": {name: version(name) for name in ("limpet", "torch", "transformers")},
            "medians": {name: asdict(each) for name, each in results.items()},
            "rounds": {name: [*map(asdict, each)] for name, each in rounds.items()},
        },
    )
