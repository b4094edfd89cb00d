"""Decides the flags of each `vllm serve`. It is written for vLLM 0.36.

The user's flags are passed on, except those that cannot work for independent servers. Limpet then
adds flags where vLLM's defaults do not suit a fleet.
"""

import json
import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from limpet.router.config.errors import SettingsError
from limpet.router.config.settings import RouterSettings

from ..devices import Share
from ..flags import Flag
from .devices import cpu_memory_fraction
from .install import VllmInstall

log = logging.getLogger(__name__)

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
}

# Decode context parallelism is absent because it reuses the GPUs of tensor parallelism.
_GPU_FACTORS = (_SHORT["-tp"], _SHORT["-pp"], _SHORT["-pcp"])
_NO_PREFIX_CACHE = ("--no-enable-prefix-caching", "--disable-prefix-caching")
_PROCESSOR_CACHE = "--mm-processor-cache-gb"
_EXECUTOR = "--distributed-executor-backend"
_MEDIA_LIMITS = "--limit-mm-per-prompt"
_HUB_TOKEN = "--hf-token"
_BY_GPU = ("--numa-bind-nodes", "--numa-bind-cpus")  # lists, with an item for each GPU
_SHARED_MEMORY = "--mm-shm-cache-buffer-name"

# Limpet gives defaults for the first six flags. The last three can make a default unnecessary.
_SHUTDOWN_TIMEOUT = "--shutdown-timeout"
_UNLOGGED_PATHS = "--disable-access-log-for-endpoints"
_CACHED_TOKENS = "--enable-prompt-tokens-details"
_ENCODER_CACHE = "--encoder-cache-size"
_SCHEDULING_POLICY = "--scheduling-policy"
_MEMORY_FRACTION = "--gpu-memory-utilization"
_OTHER_MEMORY_SIZES = ("--device-memory-utilization", "--kv-cache-memory-bytes")
_NO_CACHED_TOKENS = "--no-enable-prompt-tokens-details"
_STEP_TOKENS = "--max-num-batched-tokens"

_KEEP_WHOLE = "to keep one server whole, start it yourself and use limpet route"
_INDEPENDENT = f"each engine is an independent server on this machine; {_KEEP_WHOLE}"
_LOOPBACK = "the router reaches each engine over HTTP on a loopback port"
_TLS = "the router ends TLS, and takes only --ssl-certfile and --ssl-keyfile"
_REFUSED = {
    **{name: _INDEPENDENT for name in _SHORT.values() if name.startswith("--data-parallel-")},
    **dict.fromkeys(("--nnodes", "--node-rank", "--master-addr", "--master-port"), _INDEPENDENT),
    "--enable-elastic-ep": _INDEPENDENT,
    **dict.fromkeys(("--uds", "--headless", "--grpc", "--grpc-port"), _LOOPBACK),
    **dict.fromkeys(("--ssl-ca-certs", "--ssl-cert-reqs", "--ssl-ciphers"), _TLS),
    "--enable-ssl-refresh": _TLS,
    "--api-server-count": "a second API process would split an engine's processor cache",
    "--device-ids": "choose the GPUs with CUDA_VISIBLE_DEVICES",
    "--engine": "it belongs to limpet route",
}
_READ_HERE = {
    *_SHORT.values(),
    *_NO_PREFIX_CACHE,
    *_REFUSED,
    *(_PROCESSOR_CACHE, _EXECUTOR, _MEDIA_LIMITS, _HUB_TOKEN, _SHARED_MEMORY, *_BY_GPU),
    *(_SHUTDOWN_TIMEOUT, _UNLOGGED_PATHS, _ENCODER_CACHE, _MEMORY_FRACTION, _STEP_TOKENS),
    *(_CACHED_TOKENS, _NO_CACHED_TOKENS, _SCHEDULING_POLICY, *_OTHER_MEMORY_SIZES),
}


# This is at least twice vLLM's default. The memory comes out of the KV cache, so more could keep a
# model that barely fits from starting. At 32 KiB a token, as in Qwen3-VL-8B, it is already 1 GiB.
_ENCODER_CACHE_TOKENS = 32_768


@dataclass
class VllmFlags:
    """The arguments for each `vllm serve`, and what Limpet must know of them."""

    arguments: list[str] = field(default_factory=list)
    hub_token: str | None = field(default=None, repr=False)
    last_given: dict[str, Flag] = field(default_factory=dict, repr=False)  # by its full name

    @property
    def gpus_per_engine(self) -> int:
        return math.prod(_size(flag) for flag in map(self.last_given.get, _GPU_FACTORS) if flag)

    def own_arguments(self, engine: str, number: int, engines: int) -> Iterator[str]:
        """Yields one engine's own values for the flags that must differ between engines."""
        if flag := self.last_given.get(_SHARED_MEMORY):
            yield from (_SHARED_MEMORY, f"{''.join(flag.values)}-{engine}")
        each = self.gpus_per_engine
        for name in filter(self.last_given.__contains__, _BY_GPU):
            if len(items := _items(self.last_given[name])) < engines * each:
                raise SettingsError(f"{name} needs an item for each of {engines * each} GPUs")
            yield from (name, *items[number * each : (number + 1) * each])

    def warn_of_losses(self, engines: int) -> None:
        """Warns of flags that are allowed but waste a cache or memory."""
        turned_off = [self.last_given.get(name) for name in _NO_PREFIX_CACHE]
        with suppress(KeyError, IndexError, ValueError):  # vLLM will name a bad value
            if float(self.last_given[_PROCESSOR_CACHE].values[0]) == 0:
                turned_off.append(self.last_given[_PROCESSOR_CACHE])
        for flag in filter(None, turned_off):
            log.warning("%s turns off a cache that routing by image relies on", flag.spelling)
        if engines > 1 and (name := _SHORT["-ep"]) in self.last_given:
            log.warning("Despite %s, each engine holds every expert; %s", name, _KEEP_WHOLE)


def read_vllm_flags(flags: Iterable[Flag], own_flags: Collection[str]) -> VllmFlags:
    """Raises SettingsError for a flag that cannot work, or that abbreviates one of `own_flags`."""
    result = VllmFlags()
    for flag in flags:
        name = _full_name(flag, own_flags)
        _check_allowed(name, flag)
        result.last_given[name] = flag
        if name == _HUB_TOKEN and flag.values:
            result.hub_token = flag.values[0]
        elif name == _MEDIA_LIMITS and len(flag.values) == 1 and not flag.is_dotted:
            result.arguments += _limits_as_json(flag)
        elif name == "--log-level":  # Limpet takes any case, but vLLM only upper case
            result.arguments += [flag.spelling, *map(str.upper, flag.values)]
        elif name not in (_SHARED_MEMORY, *_BY_GPU):
            result.arguments += flag.words
    return result


def default_flags(
    vllm: VllmInstall,
    flags: VllmFlags,
    variables: Mapping[str, str],
    shares: Sequence[Share],
    router: RouterSettings,
) -> list[str]:
    """Returns the flags to add, without any that the user has set or that this vLLM lacks."""
    defaults = {
        _SHUTDOWN_TIMEOUT: str(math.ceil(router.shutdown_grace)),
        _UNLOGGED_PATHS: f"{router.health_path},/v1/models,/metrics",
        _SCHEDULING_POLICY: "priority",  # Equal priorities still go in order of arrival.
    }
    if _NO_CACHED_TOKENS not in flags.last_given:
        defaults[_CACHED_TOKENS] = ""  # Without it, a reply's usage leaves out the cached tokens.
    if not _may_have_larger_steps(flags):
        defaults[_ENCODER_CACHE] = str(_ENCODER_CACHE_TOKENS)
    if vllm.runs_on_cpu(variables) and not _has_memory_size(flags, variables):
        defaults[_MEMORY_FRACTION] = f"{cpu_memory_fraction(shares, flags.gpus_per_engine):.2g}"
    return [
        f"{name}={value}" if value else name
        for name, value in defaults.items()
        if name not in flags.last_given and vllm.has_flag(name)
    ]


def _may_have_larger_steps(flags: VllmFlags) -> bool:
    """Whether vLLM's default encoder cache, which holds one step's tokens, may exceed Limpet's."""
    if not (flag := flags.last_given.get(_STEP_TOKENS)):
        return False
    tokens = "".join(flag.values)
    return not tokens.isdecimal() or int(tokens) > _ENCODER_CACHE_TOKENS


def _has_memory_size(flags: VllmFlags, variables: Mapping[str, str]) -> bool:
    is_in_flags = any(name in flags.last_given for name in _OTHER_MEMORY_SIZES)
    return is_in_flags or bool(variables.get("VLLM_CPU_KVCACHE_SPACE"))


def _full_name(flag: Flag, own_flags: Collection[str]) -> str:
    """Expands a flag's name as vLLM does, which accepts any unique prefix, and `-n2` for `-n 2`."""
    name = re.sub(r"^(-[nr])\d+$", r"\1", flag.name)
    # --numa-bind is a flag of its own, although it looks like the start of --numa-bind-nodes.
    names = {*_READ_HERE, *_SHORT, *own_flags, "--numa-bind"}
    matches = [name] if name in names else [full for full in names if full.startswith(name)]
    if len(matches) > 1 or any(full in own_flags for full in matches):
        raise SettingsError(f"write {flag.spelling} in full: {' or '.join(sorted(matches))}")
    return _SHORT.get(matches[0], matches[0]) if matches else name


def _check_allowed(name: str, flag: Flag) -> None:
    reason = _REFUSED.get(name)
    if name.startswith("--data-parallel-"):
        reason = _INDEPENDENT
    elif name == _EXECUTOR and {"ray", "external_launcher"}.intersection(flag.values):
        reason = f"that executor places workers by itself; {_KEEP_WHOLE}"
    if reason:
        raise SettingsError(f"{flag.spelling} cannot be used here: {reason}")


def _items(flag: Flag) -> list[str]:
    """vLLM takes a list as words, or as JSON."""
    with suppress(ValueError):
        if isinstance(items := json.loads(" ".join(flag.values)), list):
            return list(map(str, items))
    return flag.values


def _size(flag: Flag) -> int:
    with suppress(IndexError, ValueError):
        if (size := int(flag.values[0])) >= 1:
            return size
    raise SettingsError(f"{flag.spelling}: must be a whole number, 1 or more")


def _limits_as_json(flag: Flag) -> list[str]:
    """vLLM once took `image=1,video=1`, and now takes only JSON."""
    [text] = flag.values
    if text.lstrip().startswith("{"):
        return flag.words
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    if not all(kind.strip() and count.strip().isdecimal() for kind, _, count in pairs):
        raise SettingsError(f'{_MEDIA_LIMITS}: must look like image=1,video=1 or {{"image": 1}}')
    limits = {kind.strip().lower(): int(count) for kind, _, count in pairs}
    return [flag.spelling, json.dumps(limits)]
