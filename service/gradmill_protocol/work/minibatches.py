"""The seeds from which a `per_example` reward chooses each problem's minibatch."""

import numpy as np

from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate, Tables


def minibatch_seeds(estimate: Estimate) -> Array | None:
    """[problems]. They follow from the request alone, so every call and resume gets the same."""
    if isinstance(estimate.reward, Tables) or not estimate.reward.per_example:
        return None
    step = estimate.state.step if estimate.state else 0
    sequence = np.random.SeedSequence(estimate.seed, spawn_key=(step,))
    # 31 bits suit the seed argument of every language and library.
    return (sequence.generate_state(estimate.policy.problems) >> 1).astype(np.int32)
