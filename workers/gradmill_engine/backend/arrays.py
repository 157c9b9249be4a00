"""Operations on arrays that may be numpy's or torch's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.devices import to_host
from gradmill_protocol.wire.tensors import Array

T = TypeVar("T")
BackendArray: TypeAlias = Array | Any
"""A numpy array or a tensor, whichever the run's `Backend` uses. It is type-checked as numpy's, and
the tests on a pretend GPU check that code keeps to what the two have in common."""

# It keeps a divisor or the argument of a logarithm above 0, and is lost beside any real value.
TINY = 1e-300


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


def add_at(target: BackendArray, indices: BackendArray, values: BackendArray) -> None:
    """Add values to a contiguous target, at flat indices of their shape, which may repeat."""
    target, indices, values = target.reshape(-1), indices.reshape(-1), values.reshape(-1)
    if isinstance(target, Tensor):
        target.index_add_(0, as_tensor(indices), as_tensor(values).to(target.dtype))
    else:
        np.add.at(target, indices, values.astype(target.dtype, copy=False))
