"""Copies from the host that do not wait for the steps in flight."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | list, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Through pinned memory, since a copy from any other would wait."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def send(values: np.ndarray, target: Tensor) -> None:
    """As `to_device`, into the start of a buffer that graphs read."""
    host = torch.from_numpy(values)
    target[: len(host)].copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)
