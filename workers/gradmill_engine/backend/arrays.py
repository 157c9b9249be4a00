"""Arrays that may be numpy's or torch's, and the one choice between the two.

On a few thousand numbers, a torch call costs several times what numpy's does, and such calls are
most of a small request. So on a CPU that bookkeeping runs on numpy views of the tensors. On a GPU
it stays in torch, where nothing waits for the device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.devices import CPU, to_device, to_host
from gradmill_protocol.wire.tensors import Array

T = TypeVar("T")
BackendArray: TypeAlias = Array | Any
"""A numpy array or a tensor, whichever the run's `Backend` uses. It is type-checked as numpy's, and
the tests on a pretend GPU check that code keeps to what the two have in common."""

# It keeps a divisor or the argument of a logarithm above 0, and is lost beside any real value.
TINY = 1e-300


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


def as_tensor(array: BackendArray) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def as_numpy(array: BackendArray) -> Array:
    """On the host, which makes a GPU's caller wait."""
    return to_host(array) if isinstance(array, Tensor) else array


def map_arrays(change: Callable[..., Any], *values: T) -> T:
    """Apply `change` to the corresponding arrays or tensors in dataclasses, lists and dicts of one
    structure, and in whatever has a method `mapped`. Anything else is taken from the first."""
    first, *others = every = cast(Any, values)
    if isinstance(first, Tensor | np.ndarray):
        first = change(*every)
    elif hasattr(first, "mapped"):
        first = first.mapped(change, *others)
    elif isinstance(first, dict):
        first = {key: map_arrays(change, *(each[key] for each in every)) for key in first}
    elif names := getattr(first, "__match_args__", None):
        first = type(first)(*(map_arrays(change, *(getattr(v, n) for v in every)) for n in names))
    elif isinstance(first, list | tuple):
        first = type(first)(map(partial(map_arrays, change), *every))
    return cast(T, first)


def joined(values: Sequence[T]) -> T:
    """The problems of all, for values whose arrays have the problems as their first axis."""

    def concatenate(*arrays: Any) -> Any:
        return torch.cat(arrays) if isinstance(arrays[0], Tensor) else np.concatenate(arrays)

    return values[0] if len(values) == 1 else map_arrays(concatenate, *values)


def selected(value: T, problems: Array | slice) -> T:
    return map_arrays(lambda array: array[problems], value)


def sort_rows(array: BackendArray) -> BackendArray:
    return array.sort().values if isinstance(array, Tensor) else np.sort(array)


def dot_rows(first: BackendArray, second: BackendArray) -> BackendArray:
    """[B]: the sum of products over all axes but the first, with no temporary array."""
    rows = len(first)
    return (first.reshape(rows, 1, -1) @ second.reshape(rows, -1, 1))[:, 0, 0]


def squares_by_column(matrices: BackendArray) -> BackendArray:
    """The sum of squares down each column. On the host it takes no temporary array."""
    if isinstance(matrices, Tensor):
        return (matrices * matrices).sum(-2)
    return cast(BackendArray, np.einsum("...ij,...ij->...j", matrices, matrices))


def add_at(target: BackendArray, indices: BackendArray, values: BackendArray) -> None:
    """Add values to a contiguous target, at flat indices of their shape, which may repeat."""
    target, indices, values = target.reshape(-1), indices.reshape(-1), values.reshape(-1)
    if isinstance(target, Tensor):
        target.index_add_(0, as_tensor(indices), as_tensor(values).to(target.dtype))
    else:
        np.add.at(target, indices, values.astype(target.dtype, copy=False))
