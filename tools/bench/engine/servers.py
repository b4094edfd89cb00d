"""Starts either server on the same weights, dtype, tiling and cores."""

import json
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from ..chat_client import ChatClient, chat_client
from ..contenders import server_process
from ..ports import reserved_port
from .settings import EngineBenchSettings

LIMPET, PEER = "limpet engine", "transformers serve"
_PEERS_NEEDS = ("accelerate", "fastapi", "openai", "uvicorn")
# Some checkpoints turn the key-value cache off, which would handicap the peer.
_PEERS_GENERATION: dict[str, object] = {"eos_token_id": None, "use_cache": True}
_START_TIMEOUT = 600
_TILING = "do_image_splitting"


@dataclass(frozen=True)
class _Launch:
    """How to start one kind of server, and how to tell that it is ready."""

    arguments: Sequence[str]
    ready_path: str
    # How to ask this server to carry on past the end-of-text token.
    endless: Mapping[str, object]


def is_peer_installed() -> bool:
    return all(map(find_spec, _PEERS_NEEDS))


@asynccontextmanager
async def serving(
    name: str, weights: Path, cores: Sequence[int], settings: EngineBenchSettings
) -> AsyncIterator[ChatClient]:
    with reserved_port() as port, TemporaryDirectory() as model:
        url, threads = f"http://127.0.0.1:{port}", str(len(cores))
        tiling = link_model(weights, Path(model), settings.tiling)
        launch = _limpet(model, tiling) if name == LIMPET else _peer(model)
        command = [sys.executable, *launch.arguments, "--host=127.0.0.1", f"--port={port}"]
        async with (
            server_process(
                name,
                [*command, f"--device={settings.device}", f"--dtype={settings.dtype}"],
                url + launch.ready_path,
                cores=cores,
                variables={"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
                | {"HF_HUB_OFFLINE": "1"},
                start_timeout=_START_TIMEOUT,
            ),
            chat_client(url, model=model, **launch.endless) as client,
        ):
            yield client


def _limpet(model: str, tiling: Mapping[str, bool]) -> _Launch:
    options = [f"--model={model}", f"--mm-processor-kwargs={json.dumps(tiling)}"]
    return _Launch(["-m", "limpet.cli", "engine", *options], "/v1/models", {"ignore_eos": True})


def _peer(model: str) -> _Launch:
    generation = json.dumps(_PEERS_GENERATION)
    arguments = ["-m", "transformers.cli.transformers", "serve", model]
    return _Launch(arguments, "/health", {"generation_config": generation})


def long_context_options(name: str) -> Mapping[str, object]:
    """Gives the peer its static cache, which copies nothing. Neither server is compiled."""
    static = {"cache_implementation": "static", "disable_compile": True}
    return {"generation_config": json.dumps(_PEERS_GENERATION | static)} if name == PEER else {}


def link_model(source: Path, target: Path, tiling: bool) -> dict[str, bool]:
    """Fills `target` with links to a model's files, but with tiling as asked.

    The peer has no flag for it. Returns the processor option that was set, if the model has it.
    """
    for file in source.iterdir():
        (target / file.name).symlink_to(file.resolve())
    changed = {}
    for file in sorted(target.glob("*processor_config.json")):
        config = json.loads(file.read_text())
        image_options = config.get("image_processor", config)
        if _TILING in image_options:
            image_options[_TILING] = changed[_TILING] = tiling
            file.unlink()  # or the write would follow the link into the user's own model
            file.write_text(json.dumps(config))
    return changed
