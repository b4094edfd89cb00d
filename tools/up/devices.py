"""Shares out a machine's GPUs, or else its cores, between engines."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from limpet.tools.cores import usable_cores
from limpet.tools.errors import CommandError

CPU_ENGINES = 2


@dataclass(frozen=True)
class Share:
    """One engine's part of the machine. An empty one leaves the engine unpinned."""

    gpus: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict, hash=False)  # for ROCm or a CPU

    def environment(self) -> dict[str, str]:
        if self.gpus:
            return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), **self.variables}
        threads = {"OMP_NUM_THREADS": str(len(self.cores))} if self.cores else {}
        return {**threads, **self.variables}

    @property
    def cores_needed(self) -> int:
        """An engine on GPUs needs a core for each card, one for its loop and one for its API."""
        return len(self.gpus) + 2 if self.gpus else len(self.cores or usable_cores())

    def __str__(self) -> str:
        if self.gpus:
            return f"GPU {','.join(self.gpus)}"
        return f"{len(self.cores)} of the CPU's cores" if self.cores else "the chosen device"


@dataclass(frozen=True, order=True)
class Core:
    """A physical core: its NUMA node, and those of its hardware threads that we may use."""

    node: int
    cpus: tuple[int, ...]


def listed_in(variable: str) -> list[str]:
    """Returns the devices in a value such as `0,2`. A negative number ends the list."""
    names = (name.strip() for name in variable.split(","))
    return list(takewhile(lambda name: name and not name.startswith("-"), names))


def visible_gpus() -> list[str]:
    """Lists the NVIDIA GPUs without loading CUDA, which would take memory on every card."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return listed_in(listed)
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=60).split()
    except (OSError, subprocess.SubprocessError):
        return []


def share_out(device: str, engines: int | None) -> list[Share]:
    """Returns a share for each built-in engine. Several engines may get the same GPU."""
    if device in ("auto", "cuda") and (gpus := visible_gpus()):
        return [Share(gpus=(gpus[n % len(gpus)],)) for n in range(engines or len(gpus))]
    if device not in ("auto", "cpu"):
        return [Share()] * (engines or 1)
    count = engines or CPU_ENGINES
    cores = usable_cores()
    return [Share(cores=tuple(cores[n % len(cores) :: count])) for n in range(count)]


def whole_gpus(engines: int | None, each: int) -> list[Share]:
    """Gives every engine `each` NVIDIA GPUs of its own."""
    source = "CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else "nvidia-smi"
    return deal_gpus(visible_gpus(), source, engines, each)


def deal_gpus(gpus: list[str], source: str, engines: int | None, each: int) -> list[Share]:
    """Makes as many shares as fit, unless `engines` is given. `source` is named in the error."""
    count = engines or max(1, len(gpus) // each)
    if count * each > len(gpus):
        raise CommandError(
            f"too few GPUs: {count * each} needed ({each} for each engine), "
            f"but {source} lists {len(gpus)}"
        )
    return [Share(gpus=tuple(gpus[n * each : (n + 1) * each])) for n in range(count)]


def physical_cores(topology: Path = Path("/sys/devices/system/cpu")) -> list[Core]:
    """Returns the usable cores by NUMA node. With no topology, each CPU is a core on node 0."""
    cpus_of: dict[tuple[int, str], list[int]] = {}
    for cpu in usable_cores():
        folder = topology / f"cpu{cpu}"
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        siblings = folder / "topology/thread_siblings_list"
        core = siblings.read_text() if siblings.exists() else str(cpu)
        cpus_of.setdefault((node, core), []).append(cpu)
    return sorted(Core(node, tuple(cpus)) for (node, _), cpus in cpus_of.items())
