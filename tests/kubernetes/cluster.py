"""A namespace of its own in a real cluster, and the chart in it."""

import json
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from tests.cli.process import eventually

HERE = Path(__file__).parent
CHART = HERE.parents[1] / "docker/helm"


class Namespace:
    """Every command names the context, so a switch of kubectl's meanwhile cannot redirect it."""

    def __init__(self, context, name):
        self.name = name
        self._kubectl = ["kubectl", "--context", context, "--namespace", name]
        self._helm = ["helm", "--kube-context", context, "--namespace", name]

    def kubectl(self, *arguments, given=None):
        return _run([*self._kubectl, *arguments], given)

    def helm(self, *arguments, given=None):
        return _run([*self._helm, *arguments], given)

    def deploy(self, values, *flags):
        install = "upgrade", "--install", "limpet", str(CHART), "--values", "-"
        self.helm(*install, "--wait", "--timeout", "15m", *flags, given=json.dumps(values))
        eventually(self.is_settled, timeout=400)

    def pods(self, component):
        label = f"app.kubernetes.io/component={component}"
        return json.loads(self.kubectl("get", "pods", "-l", label, "-o", "json"))["items"]

    def uids(self, component):
        return {pod["metadata"]["uid"] for pod in self.pods(component)}

    def is_settled(self):
        return all(map(is_serving, [*self.pods("engine"), *self.pods("router")]))

    def client(self, *arguments, key):
        return [*self._kubectl, "exec", "-i", "client", "--", "env", f"KEY={key}", *arguments]

    def homes(self, model="m", key="for-clients"):
        return json.loads(_run(self.client("python", "/tests/client.py", "homes", model, key=key)))

    @contextmanager
    def under_load(self):
        command = self.client("python", "/tests/client.py", "load", key="for-clients")
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as load:
            assert load.stdout.readline() == "started\n"
            yield
            result = json.loads(load.communicate()[0])
        print(f"{result['requests']} streams")
        assert result["requests"] > 100
        assert result["failures"] == []

    @contextmanager
    def following(self, *arguments):
        """Yields the lines that a kubectl command prints, each with the time at which it came."""
        lines = []
        with subprocess.Popen([*self._kubectl, *arguments], stdout=-1, text=True) as process:

            def read():
                lines.extend((time.monotonic(), line.strip()) for line in process.stdout)

            (reader := threading.Thread(target=read)).start()
            try:
                yield lines
            finally:
                process.terminate()
                reader.join()

    @contextmanager
    def watching_engines(self):
        """Yields a function that gives each change: its time, the pod, and whether it serves."""
        ready = '{.status.conditions[?(@.type=="Ready")].status}'
        columns = f'{{.metadata.name}} {ready}{{.metadata.deletionTimestamp}}{{"\\n"}}'
        watch = "get", "pods", "-l", "app.kubernetes.io/component=engine", "--watch"

        def changes():
            states = {}
            for when, line in lines:
                name, _, state = line.partition(" ")
                if states.get(name, False) != (state == "True"):
                    states[name] = state == "True"
                    yield when, name, states[name]

        with self.following(*watch, "-o", f"jsonpath={columns}") as lines:
            eventually(lambda: lines)
            yield changes


def is_serving(pod):
    ready = {"type": "Ready", "status": "True"}.items()
    is_ready = any(ready <= each.items() for each in pod["status"].get("conditions", ()))
    return is_ready and "deletionTimestamp" not in pod["metadata"]


def _run(command, given=""):
    result = subprocess.run(command, input=given or "", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
