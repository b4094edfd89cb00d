"""Finds the `vllm` command, and learns its platform and its flags without importing vLLM."""

import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from limpet.tools.errors import CommandError

log = logging.getLogger(__name__)

_SITE_HOOK = Path(__file__).with_name("site_hook")
_DECLARES_FLAGS = ("engine/arg_utils.py", "entrypoints/**/cli_args.py")


@dataclass(frozen=True)
class VllmInstall:
    """The vLLM that a `vllm` command runs. The defaults mean that nothing is known about it."""

    folder: Path | None = None
    version: str = ""
    has_platform_plugin: bool = False
    amd_gpus: int = 0

    def runs_on_cpu(self, variables: Mapping[str, str]) -> bool:
        """Makes the same checks as vLLM does when it chooses its platform, in the same order."""
        if variables.get("VLLM_TARGET_DEVICE", "").lower() == "cpu":
            return True
        return not self.has_platform_plugin and ("cpu" in self.version or sys.platform == "darwin")

    def has_flag(self, name: str) -> bool:
        """vLLM declares a flag by its name, or as a field of a class that it turns into flags."""
        field = name.removeprefix("--").replace("-", "_")
        return f'"{name}"' in self._declarations or f"\n    {field}: " in self._declarations

    def takes_media_connectors(self) -> bool:
        return "MEDIA_CONNECTOR_REGISTRY" in self._source("multimodal/media/__init__.py")

    @cached_property
    def _declarations(self) -> str:
        return self._source(*_DECLARES_FLAGS)

    def _source(self, *patterns: str) -> str:
        if not self.folder:
            return ""
        files = (file for pattern in patterns for file in self.folder.glob(pattern))
        return "".join(file.read_text(encoding="utf-8") for file in files)


def find_vllm() -> str:
    if path := shutil.which("vllm") or shutil.which("vllm", path=sysconfig.get_path("scripts")):
        return path
    raise CommandError("vLLM is missing: no vllm command is on PATH. Run pip install vllm")


def inspect_vllm(command: str, variables: Mapping[str, str]) -> VllmInstall:
    """Runs the command with a `sitecustomize` module that answers before vLLM is imported.

    Importing vLLM takes many seconds. And only the command knows which Python it runs: it may be
    in another environment, or behind a shim.
    """
    path = os.pathsep.join(filter(None, [str(_SITE_HOOK), variables.get("PYTHONPATH")]))
    try:
        output = subprocess.check_output(
            [command, "--version"],
            env={**variables, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=60,
        )
        return TypeAdapter(VllmInstall).validate_json(output.strip().rpartition(b"\n")[2])
    except (OSError, subprocess.SubprocessError, ValueError):
        log.warning("Cannot tell which vLLM %s runs, so it gets only the flags you gave", command)
        return VllmInstall()
