"""Validated episodes. These structs are stored: see `stored`."""

import numpy as np
from msgspec import Struct

from gradmill_protocol.work.layout import Policy


class Steps(Struct):
    """What was played. `policy` has one problem for each of episodes x steps, and `actions` is
    [episodes, steps, variables]. `behavior_log_probs` is [episodes, steps]. Padding is harmless."""

    policy: Policy
    actions: np.ndarray
    timed: bool
    behavior_log_probs: np.ndarray | None


class Rollouts(Struct, tag="rollouts"):
    """`rewards` is [episodes] or [episodes, steps] with 0 as padding, and `groups` counts from 0.
    `values` is [episodes, steps + 1], with 0 after the bootstrap."""

    rewards: np.ndarray
    lengths: np.ndarray | None
    groups: np.ndarray
    gamma: float
    baseline: str
    values: np.ndarray | None
    gae_lambda: float
    steps: Steps | None
    deadline_s: float
