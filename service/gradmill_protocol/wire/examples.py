"""Rewards with one column for each example, when they arrive in several answers.

An answer in which every row is null cannot know the number of examples. It has one column, and is
widened when it meets the others.
"""

from collections.abc import Sequence

import numpy as np

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array


def equally_wide(rewards: Sequence[Array]) -> list[Array]:
    """Raises InvalidRequest if they differ in their number of examples."""
    widths = sorted({each.shape[1] for each in rewards if each.ndim == 2})
    if not widths:
        return list(rewards)
    if len(widths := [width for width in widths if width > 1] or widths) > 1:
        raise InvalidRequest(
            f"Some rows have rewards for {widths[0]} examples and others for {widths[-1]}. Score "
            "all of a problem's rows on the one minibatch that its `minibatch_seeds` entry gives."
        )
    columns = (each if each.ndim == 2 else each[:, None] for each in rewards)
    return [np.repeat(each, widths[0], 1) if each.shape[1] == 1 else each for each in columns]
