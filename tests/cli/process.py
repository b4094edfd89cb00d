"""Runs the real `limpet` command."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tests.ports import free_port
from tests.waiting import PATIENCE

LIMPET = str(Path(sys.executable).with_name("limpet"))


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if "LIMPET_" not in name}
    return inherited | variables


def run(*arguments, **variables):
    return subprocess.run(
        [LIMPET, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=200,
    )


def get(url, key=None, tls=None):
    """The status and text at a URL. Status 0 means that nothing listens."""
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        with urllib.request.urlopen(request, timeout=30, context=tls) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def is_running(pid):
    """`ps` shows a zombie (Z) once the main thread has ended. While other threads remain (l), the
    process still holds its files, locks and ports."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z") or b"l" in state


def eventually(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, *arguments, **variables):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [LIMPET, *map(str, arguments), "--port", str(self.port)],
            env=environment(**variables),
            stdout=self._log,
            stderr=self._log,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self.process.kill()
            print(self.output)
            self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)

    def wait_for(self, condition, timeout=600):
        def holds():
            assert self.process.poll() is None, self.output
            return condition()

        return eventually(holds, timeout)

    def wait_until_ready(self):
        self.wait_for(lambda: get(f"{self.url}/ready")[0] == 200)
        return self

    def engine_pids(self, name=r"\S+"):
        return [int(pid) for pid in re.findall(rf"Started {name} \(pid (\d+)\)", self.output)]

    def engine_url(self, name):
        return re.search(rf"Started {name} .* at (\S+)", self.output)[1]
