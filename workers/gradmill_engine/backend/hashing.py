"""Telling rows of whole numbers apart by one number each."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import Backend, BackendArray, as_tensor


def hash_rows(samples: Tensor, backend: Backend, *, bits: bool = False) -> BackendArray:
    """int64 [B, N], for samples [B, N, D]. Only hashes of samples of one dtype can be compared.

    Two different rows collide with a chance of at most 2^-33 if they are bytes, 2^-40 if those
    bytes are bits, and D / 2^53 if they are `bits` in float64.
    """
    problems, rows, variables = samples.shape
    if bits and samples.is_floating_point():
        multipliers = _multipliers(variables, samples.device, torch.float64).expand(problems, 1, -1)
        return backend.view(torch.bmm(multipliers, samples.mT)[:, 0].long())
    values = backend.view(samples)
    if variables == 1:
        return backend.astype(values[..., 0], "int64")
    if samples.dtype == torch.uint8:
        # Four bytes at a time. With eight, a difference in the last would mostly overflow.
        padded = backend.zeros((problems, rows, variables + -variables % 4), "uint8")
        padded[..., :variables] = values
        values = padded.view(backend.xp.int32)
    else:
        values = backend.astype(values, "int64")
    factors = backend.view(_multipliers(values.shape[2], samples.device, torch.int64))
    # The product is modulo 2^64. A GPU has no matrix product of integers.
    if isinstance(values, Tensor):
        return (values * factors).sum(-1)
    return np.einsum("...d,d", values, factors)


def first_occurrences(hashes: BackendArray, backend: Backend) -> BackendArray:
    """[B, N]: whether no earlier row has the same hash."""
    ordered, order = map(backend.view, as_tensor(hashes).sort(dim=1, stable=True))
    repeats = backend.zeros(hashes.shape, "bool")
    repeats[backend.places(order[:, 1:])] = ordered[:, 1:] == ordered[:, :-1]
    return ~repeats


@lru_cache(maxsize=16)
def _multipliers(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """As floats they sum to under 2^53, so that a sum is exact in any order."""
    end = 2**53 // count if dtype.is_floating_point else 2**62
    fixed = torch.Generator().manual_seed(1)
    return torch.randint(end, (count,), generator=fixed).to(device, dtype)
