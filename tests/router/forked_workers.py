"""Starts a router's workers by forking a process that has already imported their code.

A new interpreter takes most of a second for its imports, which hundreds of tests cannot afford.
The workers are still real processes. A router that is run as a command starts its own as usual.
"""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import warnings

WORKER = "limpet.router.workers.worker"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", WORKER])  # each child imports pytest's main script
_popen = subprocess.Popen


class ForkedWorker:
    """As much of a `subprocess.Popen` as the router uses."""

    def __init__(self, descriptors):
        sockets = [socket.socket(fileno=os.dup(each)) for each in descriptors]
        process = _context.Process(target=_run_worker, args=(sockets, dict(os.environ)))
        process.start()
        for each in sockets:
            each.close()
        self.pid = process.pid
        self.kill = process.kill
        self.wait = process.join


def popen(command, *arguments, **options):
    """Stands in for `subprocess.Popen`, and leaves any other command to it."""
    if isinstance(command, list) and WORKER in command:
        return ForkedWorker(options["pass_fds"])
    return _popen(command, *arguments, **options)


def _run_worker(sockets, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = [str(each.detach()) for each in sockets]
    warnings.filterwarnings("ignore", ".*found in sys.modules")  # it was preloaded on purpose
    runpy.run_module(WORKER, run_name="__main__", alter_sys=True)
