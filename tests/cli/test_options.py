import socket
import subprocess
import sys

import pytest

from limpet.tools.up.devices import share_out
from tests.cli.process import Server, get, run


@pytest.mark.parametrize(
    ("arguments", "variables", "named"),
    [
        ("route --engine a --port http", {}, "--port: "),
        ("route --engine a", {"LIMPET_PORT": "70000"}, "LIMPET_PORT: "),
        ("route --engine a --max_body_mb nan", {}, "--max-body-mb: "),
        ("route --engine ftp://user:hunter2@a", {}, "--engine: "),
        ("route --engine user:hunter2@a:port", {}, "--engine: "),
        ("route --engine a,colour=red", {}, "--engine: colour"),
        ("route --engine a --engine http://a:80/v1", {}, "a:80 is given 2 times"),
        ("route --engine a --extra-path /sleep", {}, "changes a server"),
        ("route --engine a --extra-path /a/../b", {}, "not a plain path"),
        ("route", {}, "--engine"),
        ("route --prot 1", {}, "--port"),
        ("route --engine a --log-level loud", {}, "--log-level: "),
        ("engine", {"LIMPET_LOG_LEVEL": "loud"}, "LIMPET_LOG_LEVEL: "),
        ("up --engines 0", {}, "--engines: "),
        ("engine", {"LIMPET_MM_CACHE_GB": "-1"}, "LIMPET_MM_CACHE_GB: "),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(arguments, variables, named):
    result = run(*arguments.split(), **variables)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert named in line
    assert "hunter2" not in line


def test_variables_configure_a_router_and_flags_beat_them():
    variables = {
        "LIMPET_ENGINE": "127.0.0.1:1,name=first,127.0.0.1:2/v1 127.0.0.1:3",
        "LIMPET_PORT": "not read",
        "LIMPET_HOST": "",
        "LIMPET_SERVICE_HOST": "from Kubernetes",
        "LIMPET_MAX_BODY_MBS": "1",
    }
    with Server("route", **variables) as router:
        metrics = router.wait_for(lambda: get(f"{router.url}/metrics")[1])
        assert all(f'"{name}"' in metrics for name in ("first", "127.0.0.1:2", "127.0.0.1:3"))
        assert "Did you mean LIMPET_MAX_BODY_MB?" in router.output
        assert router.stop() == 0


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("route", "--engine", "127.0.0.1:1", "--port", port)
    assert result.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr


def test_the_router_imports_nothing_of_the_engine():
    code = "import sys, limpet.cli.main, limpet.cli.route; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "limpet.router.server" in modules
    assert not {"torch", "numpy", "PIL", "limpet.engine"}.intersection(modules)


def test_each_visible_gpu_gets_an_engine(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 5,GPU-ab,-1,7")
    cards = [share.environment()["CUDA_VISIBLE_DEVICES"] for share in share_out("auto", None)]
    assert cards == ["2", "5", "GPU-ab"]
    assert not any(share.gpus for share in share_out("cpu", None))


def test_two_engines_share_out_the_cores_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 4, 5, 6}, raising=False)
    assert [share.cores for share in share_out("auto", None)] == [(0, 4, 6), (1, 5)]
