"""The `vllm serve -dp N` that matches the engines which a `limpet up` is running.

It is copied from their processes and not from the flags of `limpet up`, which adds some of its own.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from yarl import URL

from ..contenders import BenchError
from .processes import children_of, command_of, environment_of

_THREAD_BINDING = "VLLM_CPU_OMP_THREADS_BIND"
# The variables in which each engine has its own part of a list that vLLM deals out to ranks.
_SEPARATORS = {"CUDA_VISIBLE_DEVICES": ",", "HIP_VISIBLE_DEVICES": ",", _THREAD_BINDING: "|"}


@dataclass(frozen=True)
class Launch:
    """How a vLLM server is started, but for its port."""

    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)  # it may hold keys
    cores: Sequence[int]


def launches_of(parent: int, urls: Sequence[str]) -> list[Launch]:
    """How the process `parent` started the engine at each URL."""
    by_port = {}
    for process in children_of(parent):
        with suppress(OSError, ValueError):  # it has ended, or it has no --port
            command = command_of(process)
            at = command.index("--port")
            by_port[int(command[at + 1])] = Launch(
                command[:at] + command[at + 2 :],
                environment_of(process),
                sorted(os.sched_getaffinity(process)),
            )
    try:
        return [by_port[URL(url).port or 0] for url in urls]
    except KeyError:
        raise BenchError("vllm-dp copies the engines' flags from /proc, which lacks them") from None


def as_one_server(engines: Sequence[Launch]) -> Launch:
    """Each engine becomes a rank. The balancer and the number of API processes are left to vLLM."""
    environment = dict(engines[0].environment)
    for name in environment.keys() & _SEPARATORS:
        parts = dict.fromkeys(engine.environment[name] for engine in engines)
        environment[name] = _SEPARATORS[name].join(parts)
    # With this list of NUMA nodes, vLLM would refuse to start more ranks than it names.
    environment.pop("CPU_VISIBLE_MEMORY_NODES", None)
    command = [*engines[0].command, "--data-parallel-size", str(len(engines))]
    return Launch(command, environment, sorted({core for each in engines for core in each.cores}))


def comparable_binding() -> dict[str, str]:
    """For the engines. vLLM's `auto` is no use, as it binds every rank to a whole NUMA node."""
    binding = os.environ.get(_THREAD_BINDING, "auto")
    return {_THREAD_BINDING: "nobind" if binding == "auto" else binding}
