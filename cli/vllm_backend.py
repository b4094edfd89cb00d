"""Engines that are stock `vllm serve` processes."""

import logging
import shutil
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import click

from limpet.engine.settings import EngineSettings

from .arguments import CommandLine, Flag
from .child import LOOPBACK, Child, places_for
from .devices import whole_gpus
from .options import Given, flag
from .vllm_flags import read_vllm_flags

log = logging.getLogger(__name__)

KEY_VARIABLE = "VLLM_API_KEY"

# The built-in engine's settings that vLLM has too, and its nearest flags to the others.
_SHARED = (
    "dtype",
    "served_model_name",
    "max_model_len",
    "max_num_seqs",
    "mm_processor_kwargs",
    "limit_mm_per_prompt",
)
_BUILT_IN_ONLY = {
    "device": "CUDA_VISIBLE_DEVICES",
    "kv_cache_gb": "--kv-cache-memory-bytes",
    "prefix_cache_gb": "--gpu-memory-utilization",
    "mm_cache_gb": "--mm-processor-cache-gb",
    "allow_media_host": "--allowed-media-domains",
}
_PORTS_EACH = 100


def vllm_engines(
    given: Given,
    line: CommandLine,
    limpets: Collection[str],
    count: int | None,
    inherited: Mapping[str, str],
    key: str | None,
) -> list[Child]:
    """`limpets` names the flags that are not to be passed on."""
    for name, nearest in _BUILT_IN_ONLY.items():
        if source := given.source(name):
            raise click.UsageError(f"{source} is for the built-in engine; with vLLM, see {nearest}")
    passed_on = [flag for flag in line.flags if flag.name not in limpets]
    flags = read_vllm_flags([*_set_elsewhere(given, passed_on), *passed_on], limpets)
    gpus_each = flags.gpus_per_engine
    if not given.source("model"):
        raise click.UsageError("name the model for vLLM, with --model or as the first argument")
    model = given.parse(EngineSettings, only=["model"]).model
    command = [_find_vllm(), "serve", model, *flags.arguments, "--host", LOOPBACK, "--port"]
    shares = whole_gpus(count, gpus_each)
    flags.warn_of_losses(len(shares))

    keys = {KEY_VARIABLE: key, "HF_TOKEN": flags.hub_token}
    common = _fit_to_inherit(inherited) | {name: value for name, value in keys.items() if value}
    return [
        Child(name, port, [*command, str(port)], common | _kept_apart(common, name, number), share)
        for number, (name, port, share) in enumerate(places_for(shares))
    ]


def _set_elsewhere(given: Given, on_the_line: list[Flag]) -> Iterator[Flag]:
    """Settings from variables and the config file, as flags. Defaults are left to vLLM."""
    for name, value in given.values_for(EngineSettings).items():
        if name in _SHARED and all(other.name != flag(name) for other in on_the_line):
            yield Flag([flag(name), *map(str, value if isinstance(value, list) else [value])])


def _find_vllm() -> str:
    if path := shutil.which("vllm") or shutil.which("vllm", path=sysconfig.get_path("scripts")):
        return path
    raise click.ClickException("vLLM is missing: no vllm command is on PATH. Run pip install vllm")


def _fit_to_inherit(variables: Mapping[str, str]) -> dict[str, str]:
    if variables.get("VLLM_SERVER_DEV_MODE", "").strip(" 0"):
        log.warning(
            "VLLM_SERVER_DEV_MODE is set: any user of this machine can pause the engines, "
            "replace their weights and call their workers, with no key"
        )
    # These would join the engines into one group again, or contradict an engine's own GPUs.
    unfit = [name for name in variables if name.startswith(("VLLM_DP_", "HIP_VISIBLE_DEVICES"))]
    for name in unfit:
        log.warning("Ignoring %s, since each engine is independent and has its own GPUs", name)
    return {name: value for name, value in variables.items() if name not in unfit}


def _kept_apart(variables: Mapping[str, str], engine: str, number: int) -> dict[str, str]:
    """What would collide between servers that each believe they are alone on the machine."""
    # vLLM files compiled code by rank, and every engine here is rank 0.
    caches = Path(variables.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(variables.get("VLLM_CACHE_ROOT") or caches / "vllm").expanduser()
    own = {"VLLM_CACHE_ROOT": str(root / engine)}
    # Unless these two are set, vLLM picks a free port and a unique name by itself.
    if first_port := variables.get("VLLM_PORT"):
        if not first_port.isdecimal():
            raise click.UsageError("VLLM_PORT: must be a port number, or unset")
        own["VLLM_PORT"] = str(int(first_port) + number * _PORTS_EACH)
    if buffer := variables.get("VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME"):
        own["VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME"] = f"{buffer}-{engine}"
    return own
