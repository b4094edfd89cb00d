import pytest

from tests.batch.jobs import Folder
from tests.router.rig import Rig


@pytest.fixture
async def rig():
    async with Rig() as rig:
        yield rig


@pytest.fixture
def folder(tmp_path, rig):
    (path := tmp_path / "job").mkdir()
    return Folder(path, rig)
