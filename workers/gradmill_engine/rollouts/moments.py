"""The mean and variance of advantages over their live steps, and normalising by those."""

import math

import numpy as np

from gradmill_engine.rollouts.groups import ROUNDING
from gradmill_engine.rollouts.scan import tiles_of
from gradmill_protocol.wire.tensors import Array


def moments_of(values: Array, counts: Array | None) -> tuple[float, float]:
    """The mean and the sample variance, which is NaN with fewer than two steps. `counts` says how
    many live steps each of `values` [N, T] stands for: by default 1."""
    total = values.size
    if counts is not None:
        total = int(np.count_nonzero(counts) if counts.dtype == bool else counts.sum())
    # Entries that are not live are 0 already.
    weighted = values if counts is None or counts.dtype == bool else values * counts
    mean, squares = float(weighted.sum(dtype=np.float64)) / max(total, 1), 0.0
    for tile in tiles_of(values):
        deviations = np.subtract(values[tile], mean, dtype=np.float64)
        counted = deviations if counts is None else deviations * counts[tile]
        squares += float(np.einsum("ij,ij->", deviations, counted))
    return mean, squares / (total - 1) if total > 1 else math.nan


def normalized(values: Array, counts: Array | None) -> Array:
    """Values that are all equal, but for rounding, become 0."""
    # Scaled first, so that no square underflows or overflows.
    values = np.divide(values, max(values.max(), -values.min()) or 1.0, dtype=np.float64)
    mean, variance = moments_of(values, counts)
    if not math.sqrt(variance) > ROUNDING / 4 * abs(mean):
        return np.zeros_like(values)
    values -= mean
    values /= math.sqrt(variance)
    if counts is not None:
        values *= counts != 0
    values += 0.0
    return values


def defined(figure: float) -> float | None:
    return float(figure) if math.isfinite(figure) else None
