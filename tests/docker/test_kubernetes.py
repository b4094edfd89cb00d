from copy import deepcopy
from pathlib import Path

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from limpet.router.config.address import EngineAddress
from limpet.router.config.settings import MIB
from tests.docker.commands import settings_of

FOLDER = Path(__file__).parents[2] / "docker" / "kubernetes"
OLDEST, NEWEST = "1.30", "1.37"

KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
RESOURCES = {
    f"{each['kind']}/{each['metadata']['name']}": each
    for file in KUSTOMIZATION["resources"]
    for each in yaml.safe_load_all((FOLDER / file).read_text())
}
PODS = {
    "router": RESOURCES["Deployment/limpet-router"]["spec"]["template"],
    "engine": RESOURCES["StatefulSet/limpet-engine"]["spec"]["template"],
}
[ROUTER], [VLLM] = PODS["router"]["spec"]["containers"], PODS["engine"]["spec"]["containers"]
VLLM_FLAGS = dict(each.partition("=")[::2] for each in VLLM["args"][1:])


def variables(container):
    """A value from a Secret stands as its place there."""
    return {
        each["name"]: each.get("value")
        or "{name}/{key}".format(**each["valueFrom"]["secretKeyRef"])
        for each in container["env"]
    }


def selected_by(labels):
    return [
        name for name, pod in PODS.items() if labels.items() <= pod["metadata"]["labels"].items()
    ]


def pause_before_sigterm(container):
    return container["lifecycle"]["preStop"]["sleep"]["seconds"]


@pytest.fixture
def router(tmp_path):
    [(name, text)] = RESOURCES["ConfigMap/limpet-router"]["data"].items()
    (tmp_path / name).write_text(text)
    arguments = [each.replace("=/config", f"={tmp_path}") for each in ROUTER["args"]]
    settings = settings_of(arguments, variables(ROUTER))
    return settings.model_copy(
        update={"engine": [EngineAddress(url=each) for each in yaml.safe_load(text)["engines"]]}
    )


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_every_resource_fits_the_schemas(version):
    assert {validate(each, version, strict=True) for each in RESOURCES.values()} == {version}


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"readynessProbe": {}}, "readynessProbe"),
        ({"ports": [{"containerPort": "http"}]}, "integer"),
    ],
)
def test_a_wrong_field_does_not(mistake, named):
    wrong = deepcopy(RESOURCES["Deployment/limpet-router"])
    wrong["spec"]["template"]["spec"]["containers"][0].update(mistake)
    with pytest.raises(ValidationError) as caught:
        validate(wrong, NEWEST, strict=True)
    assert named in caught.value.message


def test_the_kustomization_names_every_file_and_image():
    files = {path.name for path in FOLDER.glob("*.yaml")}
    assert files == {"kustomization.yaml", *KUSTOMIZATION["resources"]}
    assert {each["name"] for each in KUSTOMIZATION["images"]} == {ROUTER["image"], VLLM["image"]}


@pytest.mark.parametrize(
    ("name", "service", "workload"),
    [("router", "limpet", "Deployment"), ("engine", "limpet-engine", "StatefulSet")],
)
def test_selectors_and_ports_lead_to_the_right_pods(name, service, workload):
    spec = RESOURCES[f"Service/{service}"]["spec"]
    assert selected_by(spec["selector"]) == [name]
    for kind in (workload, "PodDisruptionBudget"):
        selector = RESOURCES[f"{kind}/limpet-{name}"]["spec"]["selector"]
        assert selected_by(selector["matchLabels"]) == [name]
    [port] = PODS[name]["spec"]["containers"][0]["ports"]
    assert spec["ports"][0]["targetPort"] == port["name"]
    assert PODS[name]["metadata"]["annotations"]["prometheus.io/port"] == str(port["containerPort"])
    assert PODS[name]["spec"]["enableServiceLinks"] is False


def test_the_routers_reach_the_engines(router):
    [address] = router.engine
    assert address.discovery == "k8s"
    service = RESOURCES[f"Service/{address.url.host}"]["spec"]
    assert service["clusterIP"] == "None"
    assert not service.get("publishNotReadyAddresses")
    assert address.url.port == int(VLLM_FLAGS["--port"]) == VLLM["ports"][0]["containerPort"]
    assert router.port == ROUTER["ports"][0]["containerPort"]
    assert router.engine_api_key.get_secret_value() == variables(VLLM)["VLLM_API_KEY"]

    policy = RESOURCES["NetworkPolicy/limpet-engine"]["spec"]
    [rule] = policy["ingress"]
    assert selected_by(policy["podSelector"]["matchLabels"]) == ["engine"]
    assert selected_by(rule["from"][0]["podSelector"]["matchLabels"]) == ["router"]
    assert rule["ports"] == [{"port": address.url.port}]


def test_the_autoscaler_scales_the_engines_by_their_own_model():
    spec = yaml.safe_load((FOLDER / "keda" / "scaled-object.yaml").read_text())["spec"]
    target = spec["scaleTargetRef"]
    assert RESOURCES["{kind}/{name}".format(**target)]["spec"]["template"] is PODS["engine"]
    for trigger in spec["triggers"]:
        assert f'model="{VLLM["args"][0]}"' in trigger["metadata"]["query"]
        assert {type(value) for value in trigger["metadata"].values()} == {str}


def test_routers_stay_in_service_while_every_engine_is_down():
    assert ROUTER["readinessProbe"]["httpGet"]["path"] == "/health"
    assert ROUTER["livenessProbe"]["httpGet"]["path"] == "/health"


def test_what_kubectl_apply_cannot_change_is_as_released():
    def labels(component):
        return {"app.kubernetes.io/name": "limpet", "app.kubernetes.io/component": component}

    routers, engines = RESOURCES["Deployment/limpet-router"], RESOURCES["StatefulSet/limpet-engine"]
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "50Gi"}}}
    assert routers["spec"]["selector"] == {"matchLabels": labels("router")}
    assert {
        name: value
        for name, value in engines["spec"].items()
        if name not in ("replicas", "template")
    } == {
        "serviceName": "limpet-engine",
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels("engine")},
        "volumeClaimTemplates": [{"metadata": {"name": "cache"}, "spec": claim}],
    }


def test_a_stopping_vllm_gives_requests_as_long_as_a_stopping_router(router):
    assert int(VLLM_FLAGS["--shutdown-timeout"]) >= router.shutdown_grace


def test_no_pod_is_killed_within_its_grace(router):
    for pod, container, grace in [
        (PODS["router"], ROUTER, router.shutdown_grace),
        (PODS["engine"], VLLM, int(VLLM_FLAGS["--shutdown-timeout"])),
    ]:
        assert (
            pod["spec"]["terminationGracePeriodSeconds"] > pause_before_sigterm(container) + grace
        )


def test_the_routers_memory_fits_its_budget(router):
    limit = int(ROUTER["resources"]["limits"]["memory"].removesuffix("Gi")) * 1024 * MIB
    assert limit >= 1.25 * router.max_buffered_mb * MIB + 100e6
