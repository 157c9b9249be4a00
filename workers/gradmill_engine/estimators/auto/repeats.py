"""Finding the rows of a problem that repeat an earlier one."""

from functools import lru_cache

import torch
from torch import Tensor


def hash_rows(samples: Tensor) -> Tensor:
    """[B, N] for rows of int64, or of bits in float64. Two different rows of D variables collide
    with a chance of about D / 2^53."""
    multipliers = _multipliers(samples.shape[2], samples.dtype, samples.device)
    if samples.is_floating_point():
        return (samples @ multipliers).long()
    return (samples * multipliers).sum(2)


def first_occurrences(hashes: Tensor) -> Tensor:
    """[B, N]: whether no earlier row has the same hash."""
    ordered, order = hashes.sort(dim=1, stable=True)
    is_new = ordered[:, 1:] != ordered[:, :-1]
    return torch.ones_like(hashes, dtype=torch.bool).scatter_(1, order[:, 1:], is_new)


@lru_cache(maxsize=8)
def _multipliers(variables: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As floats they sum to under 2^53, so that a sum is exact in any order."""
    end = 2**53 // variables if dtype.is_floating_point else 2**62
    fixed = torch.Generator().manual_seed(1)
    return torch.randint(end, (variables,), generator=fixed).to(device, dtype)
