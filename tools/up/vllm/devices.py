"""Gives each `vllm serve` its part of the machine, in the terms of vLLM's platform."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from limpet.router.config.errors import SettingsError

from ..devices import (
    CPU_ENGINES,
    Share,
    deal_gpus,
    listed_in,
    physical_cores,
    visible_gpus,
    whole_gpus,
)
from .install import VllmInstall

log = logging.getLogger(__name__)

_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_ROCR = "ROCR_VISIBLE_DEVICES"
_BINDING = "VLLM_CPU_OMP_THREADS_BIND"
_NODES = "CPU_VISIBLE_MEMORY_NODES"
# vLLM's workers get this share of a node's memory. Its other processes and the system get the rest.
_MEMORY_FOR_WORKERS = 0.6


def vllm_shares(
    vllm: VllmInstall, variables: Mapping[str, str], engines: int | None, workers: int
) -> list[Share]:
    """Returns a share for each engine. An engine has `workers` processes, each on its own GPU."""
    if vllm.runs_on_cpu(variables):
        if variables.get(_BINDING, "auto") in ("auto", "nobind"):
            return _cpu_shares(variables, engines or CPU_ENGINES, workers)
        return _shares_as_bound(variables[_BINDING].split("|"), engines, workers)
    if vllm.amd_gpus:
        return _rocm_shares(variables, vllm.amd_gpus, engines, workers)
    if _CUDA in variables or visible_gpus():
        return whole_gpus(engines, workers)
    if engines and engines > 1:
        log.warning(
            "Found no NVIDIA or AMD GPU and no CPU build of vLLM, so each engine picks its own "
            "devices. If they collide, start the engines yourself and use limpet route"
        )
    return [Share()] * (engines or 1)


def cpu_memory_fraction(shares: Sequence[Share], workers: int) -> float:
    """Returns the fraction of its NUMA node's memory that each worker on a CPU may take.

    With vLLM's default, one worker would take nearly all of it.
    """
    nodes = [share.variables.get(_NODES, "").split(",") for share in shares]
    sharing = Counter(own[n % len(own)] for own in nodes for n in range(workers))
    return _MEMORY_FOR_WORKERS / max(sharing.values())


def _rocm_shares(
    variables: Mapping[str, str], present: int, engines: int | None, each: int
) -> list[Share]:
    """Shares out AMD GPUs.

    HIP numbers from 0 the cards that ROCR_VISIBLE_DEVICES leaves visible. vLLM requires
    CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES to be equal, so a share sets both.
    """
    if source := next((name for name in (_HIP, _CUDA) if variables.get(name)), None):
        gpus = listed_in(variables[source])
    elif _ROCR in variables:
        source = _ROCR
        gpus = [str(n) for n in range(len(listed_in(variables[_ROCR])))]
    else:
        source = "amdsmi"
        gpus = [str(n) for n in range(present)]
    shares = deal_gpus(gpus, source, engines, each)
    return [replace(share, variables={_HIP: ",".join(share.gpus)}) for share in shares]


def _cpu_shares(variables: Mapping[str, str], engines: int, workers: int) -> list[Share]:
    """Gives each engine neighbouring cores. vLLM then binds its threads within those cores."""
    cores = physical_cores()
    if allowed := variables.get(_NODES):
        cores = [core for core in cores if str(core.node) in listed_in(allowed)]
        if not cores:
            raise SettingsError(f"{_NODES} names no NUMA node whose cores this process may use")
    shares = []
    for number in range(engines):
        first = len(cores) * number // engines
        end = len(cores) * (number + 1) // engines
        own = cores[first : max(end, first + 1)]
        threads = variables.get("OMP_NUM_THREADS") or str(max(1, len(own) // workers))
        # Unless it is told its nodes, vLLM looks for the cores of every engine on the first node.
        nodes = ",".join(dict.fromkeys(str(core.node) for core in own))
        cpus = tuple(cpu for core in own for cpu in core.cpus)
        shares.append(Share(cores=cpus, variables={"OMP_NUM_THREADS": threads, _NODES: nodes}))
    return shares


def _shares_as_bound(lists: list[str], engines: int | None, workers: int) -> list[Share]:
    """Divides the user's lists of cores, one for each worker, as `vllm serve -dp` would."""
    count = engines or max(1, len(lists) // workers)
    if count * workers > len(lists):
        raise SettingsError(
            f"{_BINDING} needs {count * workers} lists of cores ({workers} for each engine), "
            f"as in 0-3|4-7, but has {len(lists)}"
        )
    return [
        Share(variables={_BINDING: "|".join(lists[n * workers : (n + 1) * workers])})
        for n in range(count)
    ]
