"""Bookkeeping written once for numpy and for torch.

On a few thousand numbers, a torch call costs several times what numpy's does, and such calls are
most of a small request. So on a CPU that arithmetic runs on numpy views of the tensors. On a GPU
it stays in torch, where nothing waits for the device.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.devices import CPU

Light: TypeAlias = Any
"""A numpy array or a tensor. Use operators, and only functions that both libraries have."""

# The tests empty this, to take the GPU's path without a GPU.
NUMPY_DEVICES = {CPU}


def light(tensor: Tensor) -> Light:
    return tensor.numpy(force=tensor.requires_grad) if tensor.device in NUMPY_DEVICES else tensor


def empty(shape: tuple[int, ...], dtype: str, device: torch.device) -> Light:
    if device in NUMPY_DEVICES:
        return np.empty(shape, dtype)
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


def as_tensor(array: Light) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def library_of(array: Light) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def flat_indices(indices: Light, size: int) -> Light:
    """Turn indices [..., N] into a last axis of `size` into ones into the flattened whole."""
    leading = indices.shape[:-1]
    starts = library_of(indices).arange(0, math.prod(leading) * size, size, device=indices.device)
    return indices + starts.reshape(*leading, 1)


def add_at(target: Light, indices: Light, values: Light) -> None:
    """Add values to a contiguous target, at flat indices of their shape, which may repeat."""
    target, indices, values = target.reshape(-1), indices.reshape(-1), values.reshape(-1)
    if isinstance(target, Tensor):
        target.index_add_(0, indices, values.to(target.dtype))
    else:
        np.add.at(target, indices, values.astype(target.dtype, copy=False))
