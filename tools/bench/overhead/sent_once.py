"""What it costs the router to name a new image for vLLM, and to send a repeat by its name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, cycle
from statistics import median

from aiohttp import web

from limpet.tools.reporting.tables import print_table, progress_bar

from ..chaos.answers import CACHE_MISS
from ..contenders import BenchError, RunningRouter, running
from ..stand_in import StandInServer
from . import measures
from .bodies import chat_body
from .idle_engine import ANSWER

_NEW = "a new image"
_REPEAT = "a repeat"
_TARGET = 1.1
_TURNS = 4  # in each round. Short turns keep a drift in the machine's speed out of the ratios.
_NAME = re.compile(rb'"uuid": ?"(\w+)"')
_TAIL = 1024  # bytes. A name follows its file, and so is near the end of a body with one image.


class IdleVllm(StandInServer):
    """Remembers the name of each image that it is sent, and refuses any other, as vLLM does."""

    owner = "vllm"

    def __init__(self) -> None:
        super().__init__()
        self.forms: set[str] = set()  # in which images have come
        self._names: set[bytes] = set()

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        tail = b""
        async for chunk in request.content.iter_any():
            tail = (tail + chunk[-_TAIL:])[-_TAIL:]
        found = _NAME.search(tail)
        if not found:
            self.forms.add("with no name")
        elif len(tail) == _TAIL:
            self.forms.add("whole again" if found[1] in self._names else "under a new name")
            self._names.add(found[1])
        elif found[1] in self._names:
            self.forms.add("by name alone")
        else:
            self.forms.add("by an unknown name")
            return web.json_response({"error": {"message": CACHE_MISS, "code": 400}}, status=400)
        return web.Response(body=ANSWER, content_type="application/json")


async def measure(core: int, seconds: float, rounds: int) -> dict[str, dict[str, float]]:
    """CPU seconds for a request of 1 MB, with names and without, and for a hash of its image."""
    bodies = [chat_body(seed, megabytes=1) for seed in range(measures.CONNECTIONS)]
    loads = {_NEW: _never_the_same(bodies), _REPEAT: cycle(bodies)}
    named_as = {_NEW: "under a new name", _REPEAT: "by name alone"}
    samples: dict[str, defaultdict[str, list[float]]] = {load: defaultdict(list) for load in loads}

    async def cost(router: RunningRouter, load: str, form: str) -> float:
        engine.forms.clear()
        cpu = await measures.cpu_per_request(router, loads[load], seconds / _TURNS)
        if engine.forms != {form}:
            came = " and ".join(sorted(engine.forms))
            raise BenchError(f"{load} must reach the engine {form}, but came {came}")
        return cpu

    async with (
        IdleVllm() as engine,
        running("sticky", [engine.url], core=core) as naming,
        running("sticky", [engine.url], core=core, flags=["--send-whole"]) as whole,
    ):
        # This lets the router try the engine's names, and send it each image that will repeat.
        await measures.cpu_per_request(naming, bodies, seconds / _TURNS)
        turns = [load for load in loads for _ in range(rounds * _TURNS)]
        with progress_bar() as progress:
            for load in progress.track(turns, description="Names of files"):
                samples[load]["whole"].append(await cost(whole, load, "with no name"))
                samples[load]["named"].append(await cost(naming, load, named_as[load]))
                samples[load]["hash"].append(measures.cpu_per_hash(bodies))
    return {
        load: {name: median(costs) for name, costs in columns.items()}
        for load, columns in samples.items()
    }


def report(costs: dict[str, dict[str, float]]) -> dict[str, object]:
    print_table(
        f"Limpet before vLLM, µs of CPU for a 1 MB image. The target is at most {_TARGET}x once "
        "the BLAKE3 hash is taken off.",
        ["request", "--send-whole", "with names", "ratio", "the hash", "ratio without it"],
        [
            [
                load,
                f"{1e6 * cost['whole']:,.0f}",
                f"{1e6 * cost['named']:,.0f}",
                f"{cost['named'] / cost['whole']:.2f}x",
                f"{1e6 * cost['hash']:,.0f}",
                f"{(cost['named'] - cost['hash']) / cost['whole']:.2f}x",
            ]
            for load, cost in costs.items()
        ],
    )
    return {"sent_once_cpu_seconds": costs}


def _never_the_same(bodies: Sequence[bytes]) -> Iterator[bytes]:
    """Writes a new number into the middle of each body's base64."""
    for number, body in zip(count(), cycle(bodies)):
        view = memoryview(body)
        middle = len(body) // 2
        yield b"".join((view[:middle], b"%012d" % number, view[middle + 12 :]))
