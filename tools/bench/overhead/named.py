"""What it costs the router to keep a named client apart."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from limpet.tools.reporting.tables import print_table, progress_bar

from ..contenders import running
from . import measures
from .bodies import chat_body

_CONFIGS = {
    "unnamed": "api_key: a",
    "named, all in one group": "clients: [{name: a, api_key: a}]",
    "named": "clients: [{name: a, api_key: a}, {name: b, api_key: b}]",
}
_HASH = "one hash of the image"


async def measure(
    engines: Sequence[str], core: int, seconds: float, rounds: int
) -> dict[str, float]:
    """CPU seconds for a request of 1 MB. The set-ups take turns, as the machine's speed drifts."""
    bodies = [chat_body(seed, megabytes=1) for seed in range(measures.CONNECTIONS)]
    samples = defaultdict[str, list[float]](list)
    with TemporaryDirectory() as folder, progress_bar() as progress:
        file = Path(folder, "limpet.yaml")
        for name in progress.track([*_CONFIGS] * rounds, description="Named clients"):
            await asyncio.to_thread(file.write_text, _CONFIGS[name])
            flags, key = [f"--config={file}"], {"x-api-key": "a"}
            async with running("sticky", engines, core=core, flags=flags, headers=key) as router:
                samples[name].append(await measures.cpu_per_request(router, bodies, seconds))
            samples[_HASH].append(measures.cpu_per_hash(bodies))
    return {name: median(samples[name]) for name in (*_CONFIGS, _HASH)}


def report(costs: dict[str, float]) -> dict[str, object]:
    unhashed = costs | {"named": costs["named"] - costs[_HASH]}
    print_table(
        "Limpet, a request with a 1 MB image. The ratio leaves out the hash where one is needed.",
        ["client", "CPU µs", "÷ unnamed"],
        [
            *(
                [name, f"{1e6 * costs[name]:,.0f}", f"{unhashed[name] / costs['unnamed']:.2f}x"]
                for name in _CONFIGS
            ),
            [_HASH, f"{1e6 * costs[_HASH]:,.0f}", ""],
        ],
    )
    return {"named_clients_cpu_seconds": costs}
