"""`limpet up` starts engines from a process that exports spans."""

import json
import os
import signal
import socket

from tests.cli.process import Server, get


def test_an_engine_restarts_during_an_export_and_inherits_only_the_users_variables(
    stand_in_vllm, tmp_path, monkeypatch
):
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as collector:
        collector.settimeout(30)
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
        }
        with Server("up", "--backend=vllm", "--model=m", "--engines=1", **variables) as up:
            get(f"{up.wait_until_ready().url}/version")
            with collector.accept()[0]:  # the export has begun, and gets no answer
                os.kill(up.engine_pids()[0], signal.SIGKILL)
                [restarted] = up.wait_for(lambda: up.engine_pids()[1:])
                record = tmp_path / f"{restarted}.json"
                up.wait_for(lambda: record.exists() and record.stat().st_size)
            assert "fork()" not in up.output  # gRPC's handlers say so when they run
    inherited = json.loads(record.read_text())["environment"]
    assert variables.items() <= inherited.items()
    assert "GRPC_ENABLE_FORK_SUPPORT" not in inherited
