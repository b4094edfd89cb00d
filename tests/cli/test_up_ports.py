"""An engine's process: its port is its own, it is pinned, and it ends with its parent."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
import uvloop

from limpet.tools.up import launcher
from limpet.tools.up.child import Child
from limpet.tools.up.devices import Share
from limpet.tools.up.ports import Reservation
from tests.cli.process import Server, eventually, is_running
from tests.waiting import until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems promise less")
pytestmark = on_linux

# It starts to listen when the test says so, and tells each client its id.
ENGINE = """
import os, socket, sys
port, gate, *handed = sys.argv[1:]
open(gate).read()
server = socket.socket(fileno=int(handed[0])) if handed else socket.socket()
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
if not handed:
    server.bind(("127.0.0.1", int(port)))
server.listen()
while True:
    with server.accept()[0] as client:
        client.sendall(str(os.getpid()).encode())
"""


def can_take(port, *, reuse=True):
    """Servers set SO_REUSEADDR. The system picks a free port as if for a socket without it."""
    with socket.socket() as other, suppress(OSError):
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        other.bind(("127.0.0.1", port))
        return True
    return False


def is_refused(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) != 0


def pid_at(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port), 30) as client:
        return int(client.makefile().read())
    return None


@pytest.mark.parametrize("hand_over", [True, False])
def test_the_port_is_held_before_during_and_between_runs(tmp_path, hand_over):
    os.mkfifo(gate := tmp_path / "gate")
    between_runs = []

    def has_started():  # asked after each exit, before the next start
        between_runs.append((can_take(port), is_refused(port)))
        return True

    def crash():
        with gate.open("w"):  # the engine has begun, and waits at the other end
            assert not can_take(port, reuse=hand_over)
            assert is_refused(port)
        pid = eventually(lambda: pid_at(port))
        assert not can_take(port)
        assert os.sched_getaffinity(pid) == {core}
        os.kill(pid, signal.SIGKILL)

    async def run():
        keeper = asyncio.create_task(child.keep_running(has_started))
        try:
            for _ in range(2):
                await asyncio.to_thread(crash)
            await until(lambda: len(between_runs) == 2)
        finally:
            keeper.cancel()
            await asyncio.wait([keeper])

    with closing(Reservation(hand_over=hand_over)) as reservation:
        port, core = reservation.port, max(os.sched_getaffinity(0))
        assert not can_take(port)
        command = [sys.executable, "-c", ENGINE, *map(str, [port, gate, *reservation.descriptors])]
        child = Child("engine-0", port, command, {}, Share(cores=(core,)), reservation)
        uvloop.run(run())
    assert between_runs == [(False, True)] * 2


def test_vllms_port_is_held_and_it_ends_with_an_up_that_is_killed(stand_in_vllm):
    # This one never binds, like a vLLM that is still importing.
    stand_in_vllm.write_text('#!/bin/sh\n[ "$1" = serve ] && echo Importing && exec sleep 120\n')
    with Server("up", "m", "--backend=vllm", "--engines=1") as up:
        up.wait_for(lambda: "Importing" in up.output and up.engine_pids())
        assert not can_take(urlsplit(up.engine_url("engine-0")).port, reuse=False)
        up.stop(signal.SIGKILL)
        eventually(lambda: not is_running(*up.engine_pids()))


def test_an_engine_is_not_started_for_a_parent_that_has_already_ended():
    def launch(parent):
        command = [sys.executable, launcher.__file__, str(parent), "", "echo", "started"]
        return subprocess.run(command, capture_output=True, text=True).stdout

    assert launch(os.getpid()) == "started\n"
    assert launch(os.getppid()) == ""
