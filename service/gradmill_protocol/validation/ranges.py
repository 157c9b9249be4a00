"""The parameters of count and real variables whose samples a caller can be sent faithfully."""

import math

import numpy as np

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array, first_place
from gradmill_protocol.work.layout import COUNTS, REALS, Layout, Policy

# Counts travel as int32, and their tails must stay far below its end.
_LOG_LARGEST_MEAN_COUNT = math.log(1e7)
# By the bytes of a float. Squared samples and scores must stay inside its range.
_LARGEST_LOG_SCALE = {4: 20.0, 8: 100.0}
# Below these, gamma samples underflow often enough to matter; above, they round to their mean.
_LOG_CONCENTRATIONS = {4: (-2.0, 18.0), 8: (-4.0, 30.0)}
# A normal's standard deviation must span this many floats near its mean.
_LEAST_SPACINGS = 100


def check_samples_fit(policy: Policy, shape: tuple[int, ...]) -> None:
    """`shape` is that of the logits as they were sent."""
    layout, dtype = policy.layout, policy.logits.dtype
    if layout.distribution not in COUNTS + REALS or layout.distribution == "binomial":
        return
    tempered = policy.logits.astype(np.float64).reshape(shape) / policy.temperature
    low, high = _bounds(layout, tempered, dtype)
    if (faults := (tempered < low) | (tempered > high)).any():
        least, most = (np.broadcast_to(end, shape)[faults][0] for end in (low, high))
        wider = layout.distribution in REALS and dtype == np.float32
        raise InvalidRequest(
            f"{first_place('logits', faults)} / temperature is {tempered[faults][0]:g}, but here "
            f"{layout.distribution} samples can be represented only from {least:.4g} to "
            f"{most:.4g}. Clamp it{', or send the logits as float64' if wider else ''}."
        )


def _bounds(
    layout: Layout, tempered: Array, dtype: np.dtype[np.floating]
) -> tuple[float | Array, float | Array]:
    name, scale = layout.distribution, _LARGEST_LOG_SCALE[dtype.itemsize]
    if name == "geometric":
        return -_LOG_LARGEST_MEAN_COUNT, math.inf
    if name in COUNTS:
        return -math.inf, _LOG_LARGEST_MEAN_COUNT - math.log(max(layout.total_count or 1.0, 1.0))
    if name == "gamma":
        least, most = _LOG_CONCENTRATIONS[dtype.itemsize]
        return np.array([least, -scale]), np.array([most, scale])
    high = np.array([math.exp(scale), scale])
    low = np.broadcast_to(-high, tempered.shape).copy()
    narrowest = np.abs(tempered[..., 0]) * (_LEAST_SPACINGS * float(np.finfo(dtype).eps))
    low[..., 1] = np.log(np.maximum(narrowest, math.exp(-scale)))
    return low, high
