"""An output on a disk that has no `flock`."""

import errno
import fcntl

import pytest

from limpet.tools.batch.errors import BatchError
from limpet.tools.batch.lock import LockFile
from limpet.tools.batch.results import Results
from tests.batch.jobs import line


async def test_a_job_runs_there_and_keeps_a_second_run_out(rig, folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    await rig.start(1)
    monkeypatch.setattr(fcntl, "flock", refuse)
    folder.write(map(line, "abc"))
    with (
        Results(folder.output, folder.input.stat()),
        pytest.raises(BatchError, match="another run"),
    ):
        Results(folder.output, folder.input.stat())
    assert (await folder.run_in_process()).succeeded == 3
    assert sorted(folder.path.iterdir()) == [folder.input, folder.output]


def test_a_lock_that_a_crash_left_is_taken_over(tmp_path):
    (path := tmp_path / "out.lock").write_text("left")
    LockFile(path, stale_after=0.05).release()
    assert not path.exists()
