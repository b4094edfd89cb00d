import json
import re
from pathlib import Path

import pytest
import yaml

from limpet.engine.settings import EngineSettings
from tests.docker.commands import settings_of

ROOT = Path(__file__).parents[2]


def read(path):
    """Every value is text, and Compose's own tags are ignored."""
    return yaml.load((ROOT / path).read_text(), yaml.BaseLoader)


SERVICES = read("compose.yaml")["services"]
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


def test_a_variable_of_the_wrong_command_is_caught():
    with pytest.raises(AssertionError, match="LIMPET_MODEL"):
        settings("router", LIMPET_MODEL="any")


def test_every_setting_of_the_engine_is_passed_on_but_its_key_and_place():
    passed = {name.removeprefix("LIMPET_").lower() for name in variables("engine")}
    assert EngineSettings.model_fields.keys() - passed == {"api_key", "device", "host", "port"}
    assert {"LIMPET_API_KEY", "LIMPET_ADMIN_KEY"} <= variables("router").keys()


def test_the_router_is_not_killed_within_its_grace():
    minutes = int(SERVICES["router"]["stop_grace_period"].removesuffix("m"))
    assert 60 * minutes > settings("router").shutdown_grace


def test_each_gpu_has_one_engine_that_the_router_finds():
    cards = []
    for name, service in GPU_SERVICES.items():
        assert name == "engine" or "engine" in service["networks"]["default"]["aliases"]
        assert service["deploy"]["replicas"] == "1"
        assert "container_name" in service, "or --scale would crowd its card"
        [device] = service["deploy"]["resources"]["reservations"]["devices"]
        cards += device["device_ids"]
    assert cards == [str(number) for number in range(len(GPU_SERVICES))]
