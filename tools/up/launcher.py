"""A script that ties its process to its parent and to some cores, and then becomes a command.

    python launcher.py PARENT_PID CORES COMMAND...

Only a process itself can ask to end with its parent. It must not do so between fork and exec, where
it could wait for ever on a lock that another thread of the parent held. So it does it here, in a
fresh Python. To start quickly, this file imports nothing of Limpet.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def _confine(parent: int, cores: list[int]) -> None:
    if sys.platform == "linux":
        # The kernel stops this process when its parent ends, even by SIGKILL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if cores:
            os.sched_setaffinity(0, cores)
    if os.getppid() != parent:
        sys.exit("its parent has already ended")


def _become(command: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{error.strerror}: cannot run {command[0]}")


if __name__ == "__main__":
    _confine(int(sys.argv[1]), [int(core) for core in sys.argv[2].split()])
    _become(sys.argv[3:])
