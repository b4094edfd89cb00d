"""Joins the gauges of a model's servers into one `/metrics`, for a trainer that paces itself."""

import re
from collections import defaultdict
from collections.abc import Iterable

from .broadcast import Result

# Parsing all of each server's thousand lines would hold up requests, so this picks out a few.
_SAMPLE = re.compile(
    r"\n(vllm:(?:num_requests_running|num_requests_waiting|kv_cache_usage_perc"
    r"|num_preemptions_total|cache_config_info))\{(.+)"
)


def joined_metrics(results: Iterable[Result]) -> bytes:
    """Adds a `server` label to each sample. A server that did not answer is left out."""
    lines = defaultdict[str, list[str]](list)
    for result in results:
        server = result.server.name.replace("\\", r"\\").replace('"', r"\"")
        for name, rest in () if result.error else _SAMPLE.findall(f"\n{result.body}"):
            lines[name].append(f'{name}{{server="{server}",{rest}\n')
    return "".join(line for family in lines.values() for line in family).encode()
