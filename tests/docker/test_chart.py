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


def render(*flags, **values):
    """Each resource by its kind and name, or else Helm's complaint."""
    command = ["helm", "template", "eye", CHART, "--namespace", "ours", "--values", "-", *flags]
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
        batch={"enabled": True, "storageClass": "fast"},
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


def pods_of(resources):
    """Each pod or pod template, by its component."""
    assert isinstance(resources, dict), resources
    for each in resources.values():
        assert each["kind"] in CUSTOM_KINDS or validate(each, "1.30", strict=True)
    kinds = ("Deployment", "StatefulSet", "Pod")
    pods = (e["spec"].get("template", e) for e in resources.values() if e["kind"] in kinds)
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in pods}


def test_any_field_of_a_pod_passes_through_and_the_narrowest_wins():
    resources = render(
        pod={"priorityClassName": "all", "labels": {"a": "b", "app.kubernetes.io/name": "other"}},
        container={"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}},
        router={"pod": {"serviceAccountName": "mine", "annotations": {"prometheus.io/port": None}}},
        poolDefaults={"pod": {"runtimeClassName": "nvidia", "priorityClassName": "engines"}},
        pools={
            "big": {
                "gpus": 1,
                "tolerations": [{"key": "spot", "operator": "Exists"}],
                "pod": {"priorityClassName": "big", "containers": [{"name": "s", "image": "s"}]},
                "container": {"command": ["serve"], "livenessProbe": None},
            }
        },
    )
    pods = pods_of(resources)
    priorities = {name: pod["spec"]["priorityClassName"] for name, pod in pods.items()}
    assert priorities == {"router": "all", "test": "all", "engine": "engines", "big": "big"}
    for name, pod in pods.items():
        assert {"a": "b", "app.kubernetes.io/name": "eye"}.items() < pod["metadata"][
            "labels"
        ].items()
        assert ("runtimeClassName" in pod["spec"]) == (name in ("engine", "big"))
        capabilities = pod["spec"]["containers"][0]["securityContext"]["capabilities"]
        assert capabilities == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    big, sidecar = pods["big"]["spec"]["containers"]
    assert (big["command"], sidecar["name"], "livenessProbe" in big) == (["serve"], "s", False)
    assert "livenessProbe" in pods["engine"]["spec"]["containers"][0]
    assert [each["key"] for each in pods["big"]["spec"]["tolerations"]] == [
        "nvidia.com/gpu",
        "spot",
    ]
    assert {*pods["router"]["metadata"]["annotations"]} == {
        "prometheus.io/scrape",
        "checksum/config",
    }
    assert resources["RoleBinding/eye-router"]["subjects"] == [
        {"kind": "ServiceAccount", "name": "mine"}
    ]
    assert "ServiceAccount/eye-router" not in resources


def test_the_ids_suit_vllm_and_openshift_and_can_be_changed_or_unset():
    def ids(*flags, **values):
        pods = pods_of(render(*flags, pools={"v": {"backend": "vllm"}}, **values))
        fields = ("runAsUser", "runAsGroup", "fsGroup")
        contexts = {name: pod["spec"]["securityContext"] for name, pod in pods.items()}
        assert all(each["runAsNonRoot"] for each in contexts.values())
        return {
            name: tuple(each[f] for f in fields if f in each) for name, each in contexts.items()
        }

    usual = dict.fromkeys(["router", "engine", "test"], (10001, 10001, 10001))
    assert ids() == usual | {"v": (10001, 0, 10001)}
    assert {*ids("--api-versions", "security.openshift.io/v1").values()} == {()}
    given = {"runAsUser": None, "runAsGroup": None, "fsGroup": 1000680000}
    assert {*ids(pod={"securityContext": given}).values()} == {(1000680000,)}


def test_vllm_gets_the_media_guard_unless_its_pool_names_a_connector():
    own = {"backend": "vllm", "env": [{"name": "VLLM_MEDIA_CONNECTOR", "value": "http"}]}
    resources = render(pools={"v": {"backend": "vllm"}, "own": own})
    pods = pods_of(resources)
    [vllm] = pods["v"]["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in vllm["env"]}
    assert variables["VLLM_MEDIA_CONNECTOR"] == "limpet"
    assert "--middleware=limpet_media.connector.Loader" in vllm["args"]
    mounts = {each["mountPath"]: each["name"] for each in vllm["volumeMounts"]}
    volumes = {each["name"]: each for each in pods["v"]["spec"]["volumes"]}
    source = volumes[mounts[f"{variables['PYTHONPATH']}/limpet_media"]]["configMap"]["name"]
    package = ROOT / "tools/up/vllm/extensions/limpet_media"
    files = {file.name: file.read_text().strip() for file in package.glob("*.py")}
    mounted = resources[f"ConfigMap/{source}"]["data"]
    assert {name: text.strip() for name, text in mounted.items()} == files

    assert "media" not in json.dumps([pods["own"], pods["engine"]])
    assert f"ConfigMap/{source}" not in render(pools={"own": own})
    ours = own | {"env": [{"name": "VLLM_MEDIA_CONNECTOR", "value": "limpet"}]}
    [named] = pods_of(render(pools={"v": ours}))["v"]["spec"]["containers"]
    assert (named["args"], named["volumeMounts"]) == (vllm["args"], vllm["volumeMounts"])


def test_a_users_variable_mount_or_volume_replaces_the_charts():
    def only(items, key, value):
        [item] = [each for each in items if each[key].rstrip("/") == value]
        return item

    token, key = {"name": "HF_TOKEN", "value": "t"}, {"name": "LIMPET_API_KEY", "value": "k"}
    mount = {"name": "mine", "mountPath": "/dev/shm/"}
    volumes = [{"name": name, "hostPath": {"path": "/srv"}} for name in ("mine", "cache")]
    pool = {"env": [token], "volumeMounts": [mount], "volumes": volumes, "cache": {"size": "1Gi"}}
    spool = {"name": "spool", "hostPath": {"path": "/srv"}}
    resources = render(
        **KEYS, pools={"engine": pool}, router={"env": [key], "pod": {"volumes": [spool]}}
    )
    router, engine = (pods_of(resources)[name]["spec"] for name in ("router", "engine"))
    assert only(router["containers"][0]["env"], "name", "LIMPET_API_KEY") == key
    assert only(router["volumes"], "name", "spool") == spool
    assert only(engine["containers"][0]["env"], "name", "HF_TOKEN") == token
    assert only(engine["containers"][0]["env"], "name", "HOME")["value"] == "/cache"
    assert only(engine["containers"][0]["volumeMounts"], "mountPath", "/dev/shm") == mount
    assert only(engine["volumes"], "name", "cache") == volumes[1]
    assert "volumeClaimTemplates" not in resources["StatefulSet/eye-engine"]["spec"]


def test_the_batch_routes_lead_to_the_one_router_with_a_volume():
    def selected(selector):
        return [
            n for n, pod in pods.items() if selector.items() <= pod["metadata"]["labels"].items()
        ]

    def variables(name):
        env = pods[name]["spec"]["containers"][0]["env"]
        return {each["name"]: each.get("value") for each in env if "BATCH" in each["name"]}

    exposed = KEYS | {
        "ingress": {"enabled": True, "host": "eye.test"},
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]},
    }
    assert "batch-router" not in json.dumps(render(**exposed))
    resources = render(
        **exposed,
        batch={"enabled": True, "pod": {"serviceAccountName": "jobs"}},
        pools={"batch": {}},
    )
    pods = pods_of(resources)
    assert selected(resources["Service/eye"]["spec"]["selector"]) == ["router"]
    assert selected(resources["Service/eye-batch-router"]["spec"]["selector"]) == ["batch-router"]
    assert variables("router") == {"LIMPET_BATCH_ROUTER": "http://eye-batch-router:8000"}
    assert variables("batch-router") == {"LIMPET_BATCH_DIR": "/var/lib/limpet/batches"}

    spec = pods["batch-router"]["spec"]
    assert {"name": "batches", "mountPath": "/var/lib/limpet"} in spec["containers"][0][
        "volumeMounts"
    ]
    claim = {"name": "batches", "persistentVolumeClaim": {"claimName": "eye-batches"}}
    assert claim in spec["volumes"]
    assert "PersistentVolumeClaim/eye-batches" in resources
    deployment = resources["Deployment/eye-batch-router"]["spec"]
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})

    [rule] = resources["NetworkPolicy/eye-engine"]["spec"]["ingress"]
    let_in = [selected(each["podSelector"]["matchLabels"]) for each in rule["from"]]
    assert let_in == [["router"], ["batch-router"]]
    bound = [each["name"] for each in resources["RoleBinding/eye-router"]["subjects"]]
    assert bound == ["eye-router", "jobs"]

    routes = {"/v1": "eye", "/v1/files": "eye-batch-router", "/v1/batches": "eye-batch-router"}
    paths = resources["Ingress/eye"]["spec"]["rules"][0]["http"]["paths"]
    assert {each["path"]: each["backend"]["service"]["name"] for each in paths} == routes
    rules = resources["HTTPRoute/eye"]["spec"]["rules"]
    assert {r["matches"][0]["path"]["value"]: r["backendRefs"][0]["name"] for r in rules} == routes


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
        ({"pools": {"batch-router": {}}, "batch": {"enabled": True}}, "Rename the pool"),
        ({"pod": {"spec": {"runtimeClassName": "nvidia"}}}, "spec"),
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
