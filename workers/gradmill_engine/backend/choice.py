"""The one choice between numpy and torch. Everything that differs by device reads it from here.

On a few thousand numbers, a torch call costs several times what numpy's does, and such calls are
most of a small request. So on a CPU that bookkeeping runs on numpy views of the tensors. On a GPU
it stays in torch, where nothing waits for the device.
"""

import math
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import BackendArray
from gradmill_engine.backend.devices import CPU, to_device
from gradmill_protocol.wire.tensors import Array


@dataclass(frozen=True, slots=True)
class Backend:
    device: torch.device
    xp: ModuleType
    """numpy or torch, under the name that the array API standard gives an array library."""
    on_host: bool
    """Whether numpy can read the tensors, and looking at a value costs no wait for a device."""

    def at_once(self, count: int) -> int:
        """How many numbers to work on in one call, if `count` suit a CPU. A GPU needs few calls
        more than it needs a warm cache."""
        return count if self.on_host else 64 * count

    def view(self, tensor: Tensor) -> BackendArray:
        """The same memory, as an array of `xp`."""
        return tensor.numpy(force=tensor.requires_grad) if self.xp is np else tensor

    def from_host(self, array: Array) -> BackendArray:
        return array if self.xp is np else to_device(array, self.device)

    def empty(self, shape: tuple[int, ...], dtype: str = "float64") -> BackendArray:
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype), device=self._place)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float64") -> BackendArray:
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype), device=self._place)

    def full(self, shape: tuple[int, ...], value: float) -> BackendArray:
        return self.xp.full(shape, value, dtype=self.xp.float64, device=self._place)

    def arange(self, stop: int, step: int = 1, dtype: str = "int64") -> BackendArray:
        return self.xp.arange(0, stop, step, dtype=getattr(self.xp, dtype), device=self._place)

    def astype(self, array: BackendArray, dtype: str) -> BackendArray:
        return self.xp.asarray(array, dtype=getattr(self.xp, dtype))

    def finite_or(self, array: BackendArray, otherwise: float) -> BackendArray:
        return self.xp.where(self.xp.isfinite(array), array, otherwise)

    def places(self, rows: BackendArray) -> tuple[BackendArray, BackendArray]:
        """An index into a table [B, N, ...], from each problem's own `rows` [B] or [B, V]."""
        problems = self.arange(len(rows))
        return problems[:, None] if rows.ndim > 1 else problems, rows

    def pick(self, table: BackendArray, rows: BackendArray) -> BackendArray:
        return table[self.places(rows)]

    def flat_indices(self, indices: BackendArray, size: int) -> BackendArray:
        """Turn indices [..., N] into a last axis of `size` into ones into the flattened whole."""
        leading = indices.shape[:-1]
        return indices + self.arange(math.prod(leading) * size, size).reshape(*leading, 1)

    @property
    def _place(self) -> torch.device | None:
        return None if self.xp is np else self.device


CPU_BACKEND = Backend(CPU, np, on_host=True)


def backend_for(device: torch.device) -> Backend:
    return CPU_BACKEND if device == CPU else Backend(device, torch, on_host=False)
