"""Chooses the device that a model runs on, and says why a GPU cannot be used."""

import logging
import os
import shutil
from pathlib import Path

import torch

from ..errors import StartupError, one_line

logger = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """`name` is cpu, cuda, cuda:N or auto. Only auto falls back to the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if (cause := _why_unusable(index)) is None:
        # cuDNN's attention plans anew for each length that it meets, which is at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return torch.device("cuda", index)
    if name != "auto":
        is_absent = index >= torch.cuda.device_count()
        raise StartupError(f"{'no such' if is_absent else 'cannot use'} device: {name} ({cause})")
    if _has_gpu():
        logger.warning(
            "This machine has an NVIDIA GPU, but the engine will run on the CPU: %s. "
            "With --device cuda it would stop here instead.",
            cause,
        )
    return torch.device("cpu")


def _why_unusable(index: int) -> str | None:
    """Runs a kernel, since torch also lists cards that its build has no code for."""
    if index >= (count := torch.cuda.device_count()) > 0:
        return f"CUDA devices visible: {count}"
    try:
        torch.ones(1, device=f"cuda:{index}").item()
    except (AssertionError, RuntimeError) as error:  # The first is from a build without CUDA.
        return one_line(error)
    return None


def _has_gpu() -> bool:
    """Whether a card is here and has not been hidden on purpose, whatever torch makes of it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(shutil.which("nvidia-smi")) or any(Path("/dev").glob("nvidia[0-9]*"))
