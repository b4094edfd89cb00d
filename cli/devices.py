"""Shares out a machine's GPUs, or else its cores, between engines."""

import os
import subprocess
from dataclasses import dataclass
from itertools import takewhile

import click

_CPU_ENGINES = 2


@dataclass(frozen=True)
class Share:
    """One engine's part of the machine. An empty one leaves the engine unpinned."""

    gpus: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()

    def environment(self) -> dict[str, str]:
        if self.gpus:
            return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}
        return {"OMP_NUM_THREADS": str(len(self.cores))} if self.cores else {}

    def __str__(self) -> str:
        if self.gpus:
            return f"GPU {','.join(self.gpus)}"
        return f"{len(self.cores)} of the CPU's cores" if self.cores else "the chosen device"


def visible_gpus() -> list[str]:
    """Asks without loading CUDA, which would take memory on every card."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in listed.split(","))
        return list(takewhile(lambda name: name and not name.startswith("-"), names))
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=60).split()
    except (OSError, subprocess.SubprocessError):
        return []


def share_out(device: str, engines: int | None) -> list[Share]:
    if device in ("auto", "cuda") and (gpus := visible_gpus()):
        return [Share(gpus=(gpus[n % len(gpus)],)) for n in range(engines or len(gpus))]
    if device not in ("auto", "cpu"):
        return [Share()] * (engines or 1)
    count, cores = engines or _CPU_ENGINES, _usable_cores()
    return [Share(cores=tuple(cores[n % len(cores) :: count])) for n in range(count)]


def whole_gpus(engines: int | None, each: int) -> list[Share]:
    """For engines that cannot share a GPU. By default, as many engines as fit."""
    gpus = visible_gpus()
    count = engines or max(1, len(gpus) // each)
    if count * each > len(gpus):
        source = "CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else "nvidia-smi"
        raise click.ClickException(
            f"too few GPUs: {count * each} needed ({each} for each engine), "
            f"but {source} lists {len(gpus)}"
        )
    return [Share(gpus=tuple(gpus[n * each : (n + 1) * each])) for n in range(count)]


def _usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
