"""The chart with stand-in engines, changed in each way under steady streaming load."""

import json
import os
from copy import deepcopy
from itertools import accumulate

import pytest

from tests.cli.process import eventually
from tests.kubernetes.cluster import HERE, is_serving

IMAGE = os.environ.get("TEST_ROUTER_IMAGE")
SCRIPTS = {"volumes": [{"name": "tests", "configMap": {"name": "tests"}}]}
MOUNTED = {"volumeMounts": [{"name": "tests", "mountPath": "/tests"}]}
STAND_IN = {"model": "m", "command": ["python", "/tests/stand_in.py"], "settleSeconds": 5}
SMALL = {"resources": {"requests": {"cpu": "10m", "memory": "64Mi"}}}
KEYS = {"api-key": "for-clients", "engine-api-key": "for-engines", "ocr": "for-ocr"}


@pytest.fixture(scope="module")
def values(namespace):
    """Those of the release. Each test goes on from the last one's."""
    # The chart must pass the strictest of Kubernetes' own standards for pods.
    restricted = "pod-security.kubernetes.io/enforce=restricted"
    keys = (f"--from-literal={name}={key}" for name, key in KEYS.items())
    namespace.kubectl("create", "secret", "generic", "keys", *keys)
    scripts = (f"--from-file={HERE / name}" for name in ("stand_in.py", "client.py"))
    namespace.kubectl("create", "configmap", "tests", *scripts)
    client = {"name": "client", "image": IMAGE, "command": ["sleep", "3600"], **MOUNTED}
    spec = {"containers": [client], "terminationGracePeriodSeconds": 0, **SCRIPTS}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec}
    namespace.kubectl("apply", "-f", "-", given=json.dumps(pod))
    namespace.kubectl("label", "namespace", namespace.name, restricted)
    values = {
        "images": {"router": IMAGE, "engine": IMAGE},
        "keys": {"secret": "keys"},
        "router": {"config": {}},
        "pools": {"engine": STAND_IN | SMALL | SCRIPTS | MOUNTED},
    }
    namespace.deploy(values)
    return values


def test_helm_test_passes_and_a_key_is_needed(namespace, values):
    assert namespace.helm("test", "limpet", "--logs").count("went to limpet-engine-") == 2
    assert set(namespace.homes(key="wrong")) == {401}


def test_engines_roll_one_at_a_time_and_then_routers_and_no_home_moves(namespace, values):
    homes, engines, routers = namespace.homes(), *map(namespace.uids, ("engine", "router"))
    assert set(homes) == {"limpet-engine-0", "limpet-engine-1"}
    with namespace.under_load(), namespace.watching_engines() as changes:
        values["pools"]["engine"]["args"] = ["--max-num-seqs=8"]
        namespace.deploy(values)
        assert namespace.uids("router") == routers
        values["router"]["config"]["queue_timeout"] = 100
        namespace.deploy(values)
    serving = list(accumulate(1 if serves else -1 for _, _, serves in changes()))
    assert serving == [1, 2, 1, 2, 1, 2]
    assert not (namespace.uids("engine") & engines)
    assert not (namespace.uids("router") & routers)
    assert namespace.homes() == homes  # from routers that remember nothing of the first time


def test_scaling_and_deleting_pods_lose_nothing(namespace, values):
    router = namespace.pods("router")[0]["metadata"]["name"]
    with namespace.under_load():
        with (
            namespace.following("logs", router, "--follow", "--tail=0") as log,
            namespace.watching_engines() as changes,
        ):
            for replicas in (4, 2):
                values["pools"]["engine"]["replicas"] = replicas
                namespace.deploy(values)
                assert len(namespace.pods("engine")) == replicas
            namespace.kubectl("delete", "pod", "limpet-engine-0")
            eventually(lambda: sum(map(is_serving, namespace.pods("engine"))) == 2, 120)
            eventually(lambda: any(line.endswith("limpet-engine-0 is up") for _, line in log))
        namespace.kubectl("delete", "pod", router)
        eventually(namespace.is_settled, 120)

    for when, pod, serves in list(changes())[2:]:
        words = f"{pod} is {'up' if serves else 'leaving'}"
        [acted] = (then for then, line in log if line.endswith(words))
        print(f"{words}: {acted - when:+.2f} s after kubectl showed the change")


def test_clients_and_aliases_reload_with_no_restart(namespace, values):
    routers = namespace.uids("router")
    values["router"]["config"]["clients"] = [{"name": "ocr", "api_key_file": "/keys/ocr"}]
    values["router"]["config"]["aliases"] = {"default": "m"}
    namespace.deploy(values)
    pods = {"limpet-engine-0", "limpet-engine-1"}
    eventually(lambda: set(namespace.homes("default", key="for-ocr")) == pods, 180)
    assert namespace.uids("router") == routers


def test_a_rollout_stops_at_an_engine_that_dies_soon_after_its_start(namespace, values):
    bad, untouched = deepcopy(values), namespace.pods("engine")[0]["metadata"]["uid"]
    bad["pools"]["engine"] |= {"settleSeconds": 15}
    bad["pools"]["engine"]["command"] = ["timeout", "12", *STAND_IN["command"]]
    eventually(lambda: len(set(namespace.homes())) == 2)
    with namespace.under_load(), pytest.raises(AssertionError, match="UPGRADE FAILED"):
        namespace.deploy(bad, "--timeout", "70s")
    assert namespace.pods("engine")[0]["metadata"]["uid"] == untouched
    namespace.deploy(values)


def test_without_its_role_a_router_says_which_it_needs(namespace, values):
    namespace.kubectl("delete", "rolebinding", "limpet-router")
    logs = "logs", "deployment/limpet-router"
    eventually(lambda: "needs a Role that allows list and watch" in namespace.kubectl(*logs), 120)
    assert len(set(namespace.homes())) == 2
