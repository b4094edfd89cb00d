"""Sends a step's small inputs to the device, without waiting for the work queued there."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(values: Sequence[float] | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def column(values: Sequence[float], like: Tensor) -> Tensor:
    """One value for each row of `like`, shaped to broadcast over it."""
    return upload(values, like.dtype, like.device).unsqueeze(1)


def row_index(rows: Sequence[int], of: Tensor) -> Tensor | slice:
    """Picks out `rows`, which ascend. The usual case, all of them, costs no copy."""
    return slice(None) if len(rows) == len(of) else upload(rows, torch.long, of.device)
