"""The flags that `limpet up` adds to `vllm serve`, where vLLM's defaults do not suit a fleet."""

import math
from collections.abc import Mapping, Sequence

from limpet.router.config.settings import RouterSettings

from ..devices import Share
from .devices import cpu_memory_fraction
from .flags import (
    CACHED_TOKENS,
    ENCODER_CACHE,
    MEMORY_FRACTION,
    NO_CACHED_TOKENS,
    OTHER_MEMORY_SIZES,
    SCHEDULING_POLICY,
    SHUTDOWN_TIMEOUT,
    STEP_TOKENS,
    UNLOGGED_PATHS,
    VllmFlags,
)
from .install import VllmInstall

# At least twice vLLM's default. It comes out of the KV cache, so more could keep a model that
# barely fits from starting: at 32 KiB a token, as in Qwen3-VL-8B, this is already 1 GiB.
_ENCODER_CACHE_TOKENS = 32_768


def default_flags(
    vllm: VllmInstall,
    flags: VllmFlags,
    variables: Mapping[str, str],
    shares: Sequence[Share],
    router: RouterSettings,
) -> list[str]:
    """Leaves out what the user has set, and what this version of vLLM would refuse."""
    defaults = {
        SHUTDOWN_TIMEOUT: str(math.ceil(router.shutdown_grace)),
        UNLOGGED_PATHS: f"{router.health_path},/v1/models,/metrics",
        SCHEDULING_POLICY: "priority",  # which among equals is still the order of arrival
    }
    if NO_CACHED_TOKENS not in flags.last_given:
        defaults[CACHED_TOKENS] = ""  # or a reply's usage leaves out the cached tokens
    if not _may_have_larger_steps(flags):
        defaults[ENCODER_CACHE] = str(_ENCODER_CACHE_TOKENS)
    if vllm.runs_on_cpu(variables) and not _has_memory_size(flags, variables):
        defaults[MEMORY_FRACTION] = f"{cpu_memory_fraction(shares, flags.gpus_per_engine):.2g}"
    return [
        f"{name}={value}" if value else name
        for name, value in defaults.items()
        if name not in flags.last_given and vllm.has_flag(name)
    ]


def _may_have_larger_steps(flags: VllmFlags) -> bool:
    """By default the encoder cache holds one step's tokens, and ours must not shrink it."""
    if not (flag := flags.last_given.get(STEP_TOKENS)):
        return False
    tokens = "".join(flag.values)
    return not tokens.isdecimal() or int(tokens) > _ENCODER_CACHE_TOKENS


def _has_memory_size(flags: VllmFlags, variables: Mapping[str, str]) -> bool:
    is_in_flags = any(name in flags.last_given for name in OTHER_MEMORY_SIZES)
    return is_in_flags or bool(variables.get("VLLM_CPU_KVCACHE_SPACE"))
