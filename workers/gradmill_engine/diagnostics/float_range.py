"""A figure that the reply's floats cannot hold must never reach a caller looking like a result."""

from typing import Any

import numpy as np

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate, Tables

LARGEST = {4: float(np.finfo(np.float32).max), 8: float(np.finfo(np.float64).max)}
# Error bars are often a millionth of the rewards. Below these sizes they would underflow: in
# float32 when the reply is written, and in float64 as soon as they are squared.
SMALLEST_REWARD = {4: 1e-32, 8: 1e-148}
_SMALLEST_FLOAT32 = float(np.finfo(np.float32).tiny)


def too_large(floats: str) -> InvalidRequest:
    wider = "" if floats == "float64" else ", or send the logits as float64"
    return InvalidRequest(
        f"The gradient or its variance is too large for {floats}. Scale the rewards down, or "
        f"raise `temperature`{wider}.",
        code="overflow",
    )


def refuse_tiny_rewards(estimate: Estimate, largest_reward: float) -> None:
    dtype = estimate.policy.logits.dtype
    smallest = SMALLEST_REWARD[dtype.itemsize]
    if largest_reward < smallest and isinstance(estimate.reward, Tables):
        # A closed form shows only the expected reward, which may be tiny for an ordinary table.
        largest_reward = max(float(np.abs(each.tables).max()) for each in estimate.reward.groups)
    if 0 < largest_reward < smallest:
        wider = "" if dtype.itemsize == 8 else ", or send the logits as float64"
        raise InvalidRequest(
            f"No reward is larger than {largest_reward:.1g}, which is too small for a gradient "
            f"and its error in {dtype.name}. Scale the rewards up{wider}.",
            code="underflow",
        )


def narrow_variance(variance: Array, dtype: np.dtype[Any]) -> Array:
    """A square can underflow where the gradient does not. It then stays in float64."""
    lost = dtype.itemsize == 4 and np.count_nonzero((variance > 0) & (variance < _SMALLEST_FLOAT32))
    return variance if lost else variance.astype(dtype)
