import pytest

from tests.cli.process import Server, run
from tests.vllm.fleets import ENGINES, FLAGS, MODEL, SEATS, VARIABLES, metric


@pytest.fixture(scope="package")
def started():
    """`limpet up` with two real engines. They are slow to start, so the tests share them."""
    flags = "-dp", 2, "--max-num-seqs", SEATS, *FLAGS
    with Server("up", MODEL, "--backend", "vllm", *flags, **VARIABLES) as up:
        yield up.wait_until_ready()


@pytest.fixture(scope="package")
def thin_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thin")
    assert run("bench", "random-model", folder, "--thin").returncode == 0
    return folder


@pytest.fixture
def up(started):
    started.wait_for(lambda: metric(started.url, "limpet_engine_healthy") == len(ENGINES))
    return started


def pytest_collection_modifyitems(items):
    """Tests that start servers of their own go first, so that only two engines run at a time."""
    items.sort(key=lambda item: "started" in item.fixturenames)
