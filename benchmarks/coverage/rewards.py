"""Awkward rewards, which fit any policy: each is a function of two weighted sums, t and u."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import softplus

Quantile = Callable[[int, float], float]
"""Of t (0) or u (1) under the policy, so that a rare event is as rare for every policy."""
Noise = Callable[[Generator, int], tuple[np.ndarray | float, np.ndarray | float]]
"""A factor of mean 1 and a term of mean 0, for that many evaluations."""


@dataclass(frozen=True)
class AwkwardReward:
    mean: Callable[[Tensor, Tensor, Quantile], Tensor]
    noise: Noise | None = None
    continuous: bool = True
    """Estimators that differentiate the reward need that."""


def _lognormal_factor(rng: Generator, rows: int) -> tuple[np.ndarray, float]:
    return rng.lognormal(-0.5, 1.0, rows), 0.0


def _rare_zero(rng: Generator, rows: int) -> tuple[np.ndarray, float]:
    return (rng.random(rows) > 0.005) / 0.995, 0.0


REWARDS = {
    "additive": AwkwardReward(lambda t, u, q: t),
    "pairwise": AwkwardReward(lambda t, u, q: t * u),
    "square": AwkwardReward(lambda t, u, q: -t.square()),
    "cap": AwkwardReward(lambda t, u, q: t.clamp(max=q(0, 0.99))),
    "penalty": AwkwardReward(lambda t, u, q: t - 4 * (u - q(1, 0.99)).clamp(0, 1)),
    "constraint": AwkwardReward(
        lambda t, u, q: torch.where(t < q(0, 0.996), t - q(0, 0.001), 0.0), continuous=False
    ),
    "rare_bonus": AwkwardReward(lambda t, u, q: t + 2.0 * (u > q(1, 0.995)), continuous=False),
    "success": AwkwardReward(lambda t, u, q: (t > q(0, 0.95)).double(), continuous=False),
    "skewed": AwkwardReward(lambda t, u, q: softplus(2 * t).square()),
    "rare_failure": AwkwardReward(lambda t, u, q: t + 3, _rare_zero),
    "noisy": AwkwardReward(lambda t, u, q: t, lambda rng, n: (1.0, rng.normal(0, 0.5, n))),
    "heavy_noise": AwkwardReward(lambda t, u, q: t, lambda rng, n: (1.0, rng.standard_t(3, n))),
    "skewed_noise": AwkwardReward(lambda t, u, q: softplus(t), _lognormal_factor),
}

# What no interval can allow for: until it is drawn, nothing hints at a reward this far out.
JACKPOT = AwkwardReward(lambda t, u, q: t + 1000.0 * (u > q(1, 0.999)), continuous=False)
