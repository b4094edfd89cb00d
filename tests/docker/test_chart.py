"""What the chart renders. `make test-kubernetes` runs it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from kubernetes_validate import validate

ROOT = Path(__file__).parents[2]
CHART, PLAIN = ROOT / "docker/helm", ROOT / "docker/kubernetes"
KEYS = {"keys": {"secret": "keys"}}
CUSTOM_KINDS = ("HTTPRoute", "PrometheusRule", "ScaledObject", "ServiceMonitor")

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs Helm")


def render(**values):
    """Each resource by its kind and name, or else Helm's complaint."""
    command = ["helm", "template", "eye", CHART, "--namespace", "ours", "--values", "-"]
    given = json.dumps({"images": {"router": "r", "engine": "e"}} | values)
    result = subprocess.run(command, input=given, capture_output=True, text=True)
    resources = filter(None, yaml.safe_load_all(result.stdout))
    return {f"{e['kind']}/{e['metadata']['name']}": e for e in resources} or result.stderr


def config_of(resources):
    return yaml.safe_load(resources["ConfigMap/eye-router"]["data"]["limpet.yaml"])


def test_the_plain_manifests_are_the_charts(tmp_path):
    def contents(folder):
        files = (file for file in folder.rglob("*.yaml") if file.name != "kustomization.yaml")
        return {file.name: yaml_by_kind(file) for file in files}

    def yaml_by_kind(file):
        return {each["kind"]: each for each in yaml.safe_load_all(file.read_text()) if each}

    subprocess.run([PLAIN / "generate.sh", tmp_path], check=True)
    assert contents(tmp_path) == contents(PLAIN), "run docker/kubernetes/generate.sh"


def test_everything_at_once_fits_the_schemas_and_each_selector_has_its_own_pods():
    big = {"backend": "vllm", "gpus": 2, "cache": {"size": "9Gi", "storageClass": "fast"}}
    big |= {"autoscaling": {"enabled": True}, "servedModelName": "a: b", "nodeSelector": {"a": "b"}}
    resources = render(
        **KEYS,
        pools={
            "big": big,
            "off": {"replicas": 0, "cache": {"volume": {"hostPath": {"path": "/"}}}},
        },
        router={"watchedNamespaces": ["ours", "theirs"], "env": [{"name": "A", "value": "b"}]},
        ingress={"enabled": True, "host": "eye.test", "tlsSecret": "tls"},
        httpRoute={"enabled": True, "parentRefs": [{"name": "public"}]},
        monitoring={"enabled": True, "withKey": True, "prometheus": "http://p:9090"},
    )
    for each in resources.values():
        assert each["kind"] in CUSTOM_KINDS or validate(each, "1.30", strict=True)
    assert {each["kind"] for each in resources.values()} > {*CUSTOM_KINDS, "Ingress"}
    pods = {
        name: each["spec"]["template"]
        for name, each in resources.items()
        if "template" in each.get("spec", ())
    }
    for name, pod in pods.items():
        selector = resources[name]["spec"]["selector"]["matchLabels"].items()
        assert [n for n, p in pods.items() if selector <= p["metadata"]["labels"].items()] == [name]
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
    assert config_of(resources)["engines"] == [
        f"k8s+http://eye-{pool}:8000" for pool in ("big", "engine", "off")
    ]
    replicas = [resources[f"StatefulSet/eye-{n}"]["spec"].get("replicas") for n in ("big", "off")]
    assert replicas == [None, 0]
    assert resources["RoleBinding/ours-eye-router"]["subjects"][0]["namespace"] == "ours"
    query = resources["ScaledObject/eye-big"]["spec"]["triggers"][0]["metadata"]["query"]
    assert '{model="a: b",namespace="ours",service="eye"}' in query
    alerts = yaml.safe_load((ROOT / "docker/prometheus/alerts.yml").read_text())
    assert resources["PrometheusRule/eye"]["spec"] == alerts
    assert json.loads(resources["ConfigMap/eye-dashboard"]["data"]["limpet.json"])["panels"]
    assert "Secret" not in {each["kind"] for each in resources.values()}


def test_with_no_pool_it_is_only_a_router():
    config = {"engines": ["k8s+http://vllm:8000"]}
    resources = render(images={"router": "r"}, pools={"engine": None}, router={"config": config})
    assert config_of(resources)["engines"] == config["engines"]
    assert not any("engine" in name for name in resources)


def test_only_a_setting_that_cannot_reload_replaces_the_routers():
    def pod(**config):
        return render(**KEYS, router={"config": config})["Deployment/eye-router"]["spec"][
            "template"
        ]

    live = {"clients": [{"name": "a", "api_key_file": "/keys/a"}], "aliases": {"a": "b"}}
    assert pod() == pod(**live, engines=["gpu1:8000"]) != pod(queue_timeout=5)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"images": {"engine": "e"}}, "Set images.router"),
        ({"images": {"router": "r"}}, "Set images.engine"),
        ({"pools": {"engine": None}}, "There is no engine"),
        ({"ingress": {"enabled": True, "host": "h"}}, "Set keys.secret"),
        ({"httpRoute": {"enabled": True, "parentRefs": [{}]}}, "Set keys.secret"),
        ({"pools": {"engine": {"gpu": 1}}}, "gpu"),
        ({"pools": {"router": {}}}, "router"),
        ({"router": {"config": {"api_key": "in a ConfigMap"}}}, "api_key"),
        ({"router": {"config": {"clients": [{"name": "a", "api_key": "k"}]}}}, "api_key"),
    ],
)
def test_unsafe_or_mistyped_values_are_refused(values, words):
    assert words in render(**values)


@pytest.mark.parametrize("given", [{}, {"TEST_CONTEXT": "another", "TEST_ROUTER_IMAGE": "r"}])
def test_the_cluster_tests_touch_no_context_that_they_were_not_given(tmp_path, given):
    calls = tmp_path / "calls"
    (kubectl := tmp_path / "kubectl").write_text(f'#!/bin/sh\necho "$1" >>{calls}\necho live\n')
    kubectl.chmod(0o755)
    calls.touch()
    variables = os.environ | {"PATH": str(tmp_path), "TEST_CONTEXT": ""} | given
    command = [sys.executable, "-m", "pytest", "-p", "no:xdist", "tests/kubernetes"]
    assert subprocess.run(command, cwd=ROOT, env=variables).returncode == 2
    assert set(calls.read_text().split()) <= {"config"}
