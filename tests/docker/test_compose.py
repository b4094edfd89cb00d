import json
import os
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from limpet.engine.settings import EngineSettings
from tests.docker.commands import settings_of

ROOT = Path(__file__).parents[2]


def read(path):
    """Every value is text, and Compose's own tags are ignored."""
    return yaml.load((ROOT / path).read_text(), yaml.BaseLoader)


SERVICES = read("docker-compose.yml")["services"]
GPU_SERVICES = read("compose.gpu.yaml")["services"]


def variables(service):
    return dict(each.partition("=")[::2] for each in SERVICES[service]["environment"])


def settings(service, **more):
    dockerfile = (ROOT / SERVICES[service]["build"]["dockerfile"]).read_text()
    arguments = json.loads(re.search(r"^CMD (.+)", dockerfile, re.MULTILINE)[1])
    from_image = dict(re.findall(r"(LIMPET_\w+)=(\S+)", dockerfile))
    return settings_of(arguments, from_image | variables(service) | more)


def test_the_router_and_prometheus_follow_the_engines_by_dns():
    router, engine = settings("router"), settings("engine")
    assert router.host == engine.host == "0.0.0.0"
    assert [str(each.url) for each in router.engine] == [f"dns+http://engine:{engine.port}"]
    jobs = {
        job["job_name"]: job for job in read("docker/prometheus/prometheus.yml")["scrape_configs"]
    }
    [lookup] = jobs["limpet-engine"]["dns_sd_configs"]
    assert (lookup["names"], lookup["type"], lookup["port"]) == (["engine"], "A", str(engine.port))


def test_the_manifests_name_this_version():
    [image, *_] = read("docker/kubernetes/kustomization.yaml")["images"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (image["name"], image["newTag"]) == ("limpet-router", project["version"])
    chart = read("docker/helm/Chart.yaml")
    assert chart["version"] == chart["appVersion"] == project["version"]


def test_a_variable_of_the_wrong_command_is_caught():
    with pytest.raises(AssertionError, match="LIMPET_MODEL"):
        settings("router", LIMPET_MODEL="any")


def test_every_setting_of_the_engine_is_passed_on_but_its_key_and_place():
    passed = {name.removeprefix("LIMPET_").lower() for name in variables("engine")}
    kept_back = EngineSettings.model_fields.keys() - passed
    assert kept_back == {"api_key", "allowed_origins", "device", "host", "port"}
    assert {"LIMPET_API_KEY", "LIMPET_ADMIN_KEY"} <= variables("router").keys()


def test_the_router_is_not_killed_within_its_grace():
    minutes = int(SERVICES["router"]["stop_grace_period"].removesuffix("m"))
    assert 60 * minutes > settings("router").shutdown_grace


def test_a_stopping_vllm_outlasts_the_routers_grace_and_is_not_killed_within_its_own():
    engine = read("compose.vllm.yaml")["x-engine"]
    timeout = int(re.search(r"--shutdown-timeout=(\d+)", engine["command"])[1])
    minutes = int(engine["stop_grace_period"].removesuffix("m"))
    assert settings("router").shutdown_grace <= timeout < 60 * minutes


def test_each_gpu_has_one_engine_that_the_router_finds():
    cards = []
    for name, service in GPU_SERVICES.items():
        assert name == "engine" or "engine" in service["networks"]["default"]["aliases"]
        assert service["deploy"]["replicas"] == "1"
        assert "container_name" in service, "or --scale would crowd its card"
        assert "LIMPET_DEVICE=cuda" in service["environment"], "or it could fall back to the CPU"
        [device] = service["deploy"]["resources"]["reservations"]["devices"]
        cards += device["device_ids"]
    assert cards == [str(number) for number in range(len(GPU_SERVICES))]


@pytest.mark.parametrize("file", ["docker-compose.yml", "compose.vllm.yaml"])
def test_the_policy_and_the_access_log_reach_the_router(file):
    assert {"LIMPET_POLICY", "LIMPET_ACCESS_LOG"} <= {
        *read(file)["services"]["router"]["environment"]
    }


@pytest.mark.parametrize("file", ["docker-compose.yml", "compose.vllm.yaml"])
def test_batches_are_kept_in_a_named_volume_that_the_images_user_owns(file):
    router = read(file)["services"]["router"]
    given = dict(each.partition("=")[::2] for each in router["environment"])
    [(volume, mount)] = (each.split(":") for each in router["volumes"])
    assert volume in read(file)["volumes"]
    assert settings_of(["route"], given).batch_dir.is_relative_to(mount)
    dockerfile = (ROOT / router["build"]["dockerfile"]).read_text()
    assert re.search(f"install --directory --owner limpet .* {mount}$", dockerfile, re.MULTILINE)


def source_of(service, path):
    """The file here that a container sees at `path`."""
    for source, target, *_ in (each.split(":") for each in service["volumes"]):
        if Path(path).is_relative_to(target):
            return ROOT / source / Path(path).relative_to(target)
    raise AssertionError(f"nothing is mounted at {path}")


def test_vllm_finds_the_media_guard_and_the_file_that_it_links_to():
    engine = read("compose.vllm.yaml")["x-engine"]
    given = dict(each.partition("=")[::2] for each in engine["environment"])
    assert given["VLLM_MEDIA_CONNECTOR"].endswith(":-limpet}")
    package, module = re.search(r"--middleware=(\w+)\.(\w+)", engine["command"]).groups()
    folder = Path(given["PYTHONPATH"], package)
    assert source_of(engine, folder / f"{module}.py").is_file()
    link = source_of(engine, folder / "addresses.py")
    assert source_of(engine, os.path.normpath(folder / link.readlink())).samefile(link)


@pytest.mark.parametrize("file", ["docker-compose.yml", "compose.vllm.yaml"])
def test_prometheus_finds_its_rules(file):
    prometheus = read(file)["services"]["prometheus"]
    [rules] = read(source_of(prometheus, "/etc/prometheus/prometheus.yml"))["rule_files"]
    assert read(source_of(prometheus, f"/etc/prometheus/{rules}"))["groups"]


def test_grafana_is_optional_private_and_finds_its_files():
    grafana = SERVICES["grafana"]
    assert (grafana["profiles"], grafana["ports"]) == (["grafana"], ["127.0.0.1:3000:3000"])
    provisioning = "/etc/grafana/provisioning"
    [source] = read(source_of(grafana, f"{provisioning}/datasources/prometheus.yml"))["datasources"]
    assert source["url"] == "http://prometheus:9090"
    for config in ("prometheus.yml", "vllm.yml"):
        interval = read(f"docker/prometheus/{config}")["global"]["scrape_interval"]
        assert source["jsonData"]["timeInterval"] == interval
    [provider] = read(source_of(grafana, f"{provisioning}/dashboards/provider.yml"))["providers"]
    home = source_of(grafana, variables("grafana")["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert list(source_of(grafana, provider["options"]["path"]).glob("*.json")) == [home]
