from contextlib import AsyncExitStack
from functools import cache

import pytest

from limpet.engine.model.loading import load_model
from limpet.engine.settings import EngineSettings

from .harness import serving
from .tiny_model import save_tiny_model


@pytest.fixture(scope="session")
def tiny_folders(tmp_path_factory):
    """Gives the folder of a family's tiny model, which is built on first use."""
    return cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_folder(tiny_folders):
    return tiny_folders("SmolVLM")


@pytest.fixture
async def start(tiny_folder):
    """Starts engines that last as long as the test. The model is the tiny one unless named."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            settings = EngineSettings(**{"model": str(tiny_folder), "device": "cpu"} | options)
            return await stack.enter_async_context(serving(load_model(settings), settings))

        yield start


@pytest.fixture
async def engine(start):
    return await start()
