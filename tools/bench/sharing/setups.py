"""What the routers are told in each case, and what each client sends them."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from ..contenders import running_several, sped_up


@dataclass(frozen=True)
class Setup:
    """Routers' settings, and the headers of the batch job and of the client beside it."""

    name: str
    flags: Sequence[str] = ()
    config: str = ""
    batch_headers: Mapping[str, str] = field(default_factory=dict)
    other_headers: Mapping[str, str] = field(default_factory=dict)

    @asynccontextmanager
    async def routers(
        self, count: int, workers: int, engines: Sequence[str], speed: float = 1
    ) -> AsyncIterator[list[str]]:
        flags = [*self.flags, *sped_up(speed), f"--workers={workers}"]
        with TemporaryDirectory() as folder:
            if self.config:
                file = Path(folder, "limpet.yaml")
                await asyncio.to_thread(file.write_text, self.config)
                flags.append(f"--config={file}")
            async with running_several(count, "sticky", engines, flags, self.batch_headers) as urls:
                yield urls


def _with_clients(name: str, other: str) -> Setup:
    return Setup(
        name,
        config=f"clients:\n  - {other}\n  - {{name: ocr, api_key: b}}\n",
        batch_headers={"Authorization": "Bearer b"},
        other_headers={"Authorization": "Bearer a"},
    )


# With a limit that is never reached, the router holds nothing back.
FLOOD = Setup("flood", flags=["--max-in-flight=1000000"])
EQUAL_CLIENTS = _with_clients("named", "{name: other, api_key: a}")
WITH_QUESTIONS = {
    setup.name: setup
    for setup in (
        FLOOD,
        Setup("queue"),
        Setup("header", batch_headers={"x-limpet-priority": "low"}),
        _with_clients("config", "{name: people, api_key: a, priority: high}"),
    )
}
