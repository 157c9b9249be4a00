"""Drawing categories by inverting a float64 CDF. In float32, long tails are never drawn."""

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import backend_for
from gradmill_engine.backend.devices import to_host
from gradmill_engine.randomness import Noise
from gradmill_protocol.wire.tensors import Array

# Up to here, comparing each draw with every edge is faster than a binary search.
_FEW_CATEGORIES = 32
_MANY_DRAWS = 1024


def draw_categories(masses: Tensor, noise: Noise, rows: int) -> Tensor:
    """For masses [B, D, K], `rows` draws in each replicate: int64 [B, R x rows, D]."""
    _, variables, categories = masses.shape
    if 1 < categories <= _FEW_CATEGORIES:
        cumulative = masses.cumsum(-1)
        draws = noise.count_edges_passed(cumulative[..., :-1] / cumulative[..., -1:], rows)
        # Each variable's draws lie together in memory, as gathers and scatters want them.
        return draws.mT.to(torch.int64, memory_format=torch.contiguous_format).mT
    return invert_cdf(masses, noise.uniform(rows, variables).flatten(1, 2))


def invert_cdf(masses: Tensor, levels: Tensor) -> Tensor:
    """The category at each of levels [B, N, D] in [0, 1). One of mass 0 is never returned."""
    cumulative, levels = masses.cumsum(-1), levels.mT
    if backend_for(masses.device).on_host and levels.numel() >= _MANY_DRAWS:
        return torch.from_numpy(_bisect(to_host(cumulative), to_host(levels))).mT
    targets = (levels * cumulative[..., -1:]).contiguous()
    return torch.searchsorted(cumulative, targets, right=True).mT


def _bisect(cumulative: Array, levels: Array) -> Array:
    """All the searches in step. One at a time, they spend most of it on mispredicted branches.

    With `searchsorted`, an HTTP call on 64 problems x 1,000 categories x 1,024 samples takes about
    1.4 times as long (`python -m benchmarks.speed draws`).
    """
    remaining, edges = cumulative.shape[-1], cumulative.reshape(-1)
    targets = np.multiply(levels, cumulative[..., -1:], order="C")
    starts = np.arange(0, edges.size, remaining).repeat(targets.shape[-1])
    found, flat = starts.copy(), targets.reshape(-1)
    # The last edge is the total, which no target reaches.
    while half := remaining // 2:
        found += (edges[half - 1 :].take(found) <= flat) * half
        remaining -= half
    return (found - starts).reshape(targets.shape)
