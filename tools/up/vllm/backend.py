"""Works out the command and the environment of each `vllm serve` process."""

import logging
import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from limpet.engine.settings import EngineSettings
from limpet.router.config.errors import SettingsError
from limpet.router.config.key import PLACEHOLDER_ADVICE, is_placeholder
from limpet.router.config.settings import RouterSettings
from limpet.tools.sources import Given, flag

from ..child import Child
from ..flags import Flag
from ..ports import LOOPBACK, EnginePorts
from .devices import vllm_shares
from .flags import default_flags, read_vllm_flags
from .install import find_vllm, inspect_vllm
from .media_guard import media_guard

log = logging.getLogger(__name__)

KEY_VARIABLE = "VLLM_API_KEY"

# vLLM has flags of the same names as these settings of the built-in engine.
_SHARED = (
    "dtype",
    "served_model_name",
    "max_model_len",
    "max_num_seqs",
    "mm_processor_kwargs",
    "limit_mm_per_prompt",
    "allowed_local_media_path",
)
# vLLM lacks these settings, so the error names the nearest thing that it has.
_BUILT_IN_ONLY = {
    "device": "CUDA_VISIBLE_DEVICES",
    "kv_cache_gb": "--kv-cache-memory-bytes",
    "prefix_cache_gb": "--gpu-memory-utilization",
    "mm_cache_gb": "--mm-processor-cache-gb",
}
_PORTS_EACH = 100  # vLLM takes ports upwards from VLLM_PORT, so each engine gets a range


def vllm_engines(
    given: Given,
    passed_on: list[Flag],
    own_flags: Collection[str],
    count: int | None,
    inherited: Mapping[str, str],
    key: str | None,
    router: RouterSettings,
    ports: EnginePorts,
) -> list[Child]:
    """Returns the processes to start. `own_flags` are Limpet's flags, which vLLM must not get."""
    for name, nearest in _BUILT_IN_ONLY.items():
        if source := given.source(name):
            raise SettingsError(f"{source} is for the built-in engine; with vLLM, see {nearest}")
    if not key and is_placeholder(inherited.get(KEY_VARIABLE, "")):
        raise SettingsError(f"{KEY_VARIABLE}: {PLACEHOLDER_ADVICE}")
    flags = read_vllm_flags([*_set_elsewhere(given, passed_on), *passed_on], own_flags)
    workers = flags.gpus_per_engine
    if not given.source("model"):
        raise SettingsError("name the model for vLLM, with --model or as the first argument")
    model = given.parse(EngineSettings, only=["model"]).model

    program = find_vllm()
    vllm = inspect_vllm(program, inherited)
    shares = vllm_shares(vllm, inherited, count, workers)
    flags.warn_of_losses(len(shares))
    guard = media_guard(vllm, given, inherited)
    if added := [*default_flags(vllm, flags, inherited, shares, router), *guard.flags]:
        log.info("Running vLLM %s with your flags and %s", vllm.version, shlex.join(added))
    command = [program, "serve", model, *added, *flags.arguments]

    keys = {KEY_VARIABLE: key, "HF_TOKEN": flags.hub_token}
    common = _inheritable(inherited) | guard.variables
    common |= {name: value for name, value in keys.items() if value}
    children = []
    for number, share in enumerate(shares):
        # vLLM cannot inherit a socket, so it binds the reserved port itself.
        name, reservation = ports.reserve(number, hand_over=False)
        port = reservation.port
        environment = common | _own_variables(common, name, number)
        own = [*flags.own_arguments(name, number, len(shares)), "--host", LOOPBACK, "--port"]
        children.append(
            Child(name, port, [*command, *own, str(port)], environment, share, reservation)
        )
    return children


def _set_elsewhere(given: Given, on_the_line: list[Flag]) -> Iterator[Flag]:
    """Yields a flag for each shared setting that a variable or the config file gives."""
    for name, value in given.values_for(EngineSettings).items():
        if name in _SHARED and all(other.name != flag(name) for other in on_the_line):
            yield Flag([flag(name), *map(str, value if isinstance(value, list) else [value])])


def _inheritable(variables: Mapping[str, str]) -> dict[str, str]:
    if variables.get("VLLM_SERVER_DEV_MODE", "").strip(" 0"):
        log.warning(
            "VLLM_SERVER_DEV_MODE is set: any user of this machine can pause the engines, "
            "replace their weights and call their workers, with no key"
        )
    # vLLM's data-parallel variables would join the independent engines into one group.
    dropped = [name for name in variables if name.startswith("VLLM_DP_")]
    for name in dropped:
        log.warning("Ignoring %s, since each engine is independent", name)
    return {name: value for name, value in variables.items() if name not in dropped}


def _own_variables(variables: Mapping[str, str], engine: str, number: int) -> dict[str, str]:
    """Returns the variables that must differ between servers that share a machine."""
    # vLLM stores compiled code in a folder for each rank, and every engine here is rank 0.
    caches = Path(variables.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(variables.get("VLLM_CACHE_ROOT") or caches / "vllm").expanduser()
    own = {"VLLM_CACHE_ROOT": str(root / engine)}
    # If the next two variables are unset, vLLM picks a free port and a unique name by itself.
    if first_port := variables.get("VLLM_PORT"):
        if not first_port.isdecimal():
            raise SettingsError("VLLM_PORT: must be a port number, or unset")
        own["VLLM_PORT"] = str(int(first_port) + number * _PORTS_EACH)
    if buffer := variables.get("VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME"):
        own["VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME"] = f"{buffer}-{engine}"
    return own
