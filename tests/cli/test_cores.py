from math import inf

import pytest

from limpet.tools import cores
from limpet.tools.up.devices import Share

V1 = "cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("cgroup", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, inf),
        ("0::/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        # Docker mounts the container's own group at the top, whatever its path.
        ("3:cpu,cpuacct:/docker/1", {V1 + "quota_us": "20000\n", V1 + "period_us": "10000\n"}, 2),
        ("3:cpu,cpuacct:/", {V1 + "quota_us": "-1\n", V1 + "period_us": "10000\n"}, inf),
        ("4:cpuset:/", {}, inf),
    ],
)
def test_the_quota_is_the_least_on_the_way_to_the_root(tmp_path, cgroup, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup + "\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(
    ("allowed", "quota", "shares", "workers"),
    [
        (2, inf, [], 1),
        (4, inf, [], 3),
        (64, inf, [], 4),
        (64, 2.5, [], 1),
        (64, 0.5, [], 1),
        (16, inf, [Share(gpus=("0",))] * 4, 3),
        (16, inf, [Share(cores=tuple(range(8)))] * 2, 1),
    ],
)
def test_workers_take_only_spare_cores(monkeypatch, allowed, quota, shares, workers):
    monkeypatch.setattr(cores.sys, "platform", "linux")
    monkeypatch.setattr(cores, "usable_cores", lambda: range(allowed))
    monkeypatch.setattr(cores, "cpu_quota", lambda _: quota)
    assert cores.default_workers(sum(share.cores_needed for share in shares)) == workers
