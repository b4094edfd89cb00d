"""Runs as the Python of the `vllm` command starts: prints what is installed there, and exits.

That Python may lack Limpet and may be older than Limpet's, so this file stands alone.
"""

import json
import os
from importlib import import_module, metadata
from importlib.util import find_spec


def _count_amd_gpus() -> int:
    """Asks the library that vLLM asks, which takes no memory on the cards."""
    try:
        amdsmi = import_module("amdsmi")
        amdsmi.amdsmi_init()
        return len(amdsmi.amdsmi_get_processor_handles())
    except Exception:  # vLLM also rules out ROCm if the library, driver or card is missing.
        return 0


if __name__ == "sitecustomize" and (spec := find_spec("vllm")) and spec.origin:
    found = {
        "folder": os.path.dirname(spec.origin),
        "version": metadata.version("vllm"),
        "has_platform_plugin": bool(metadata.entry_points(group="vllm.platform_plugins")),
        "amd_gpus": _count_amd_gpus(),
    }
    print(json.dumps(found), flush=True)
    os._exit(0)
