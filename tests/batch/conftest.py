import pytest

from tests.batch.jobs import Folder
from tests.batch.replies import ChatRig


@pytest.fixture
async def rig():
    async with ChatRig() as rig:
        yield rig


@pytest.fixture
def folder(tmp_path, rig):
    (path := tmp_path / "job").mkdir()
    return Folder(path, rig)
