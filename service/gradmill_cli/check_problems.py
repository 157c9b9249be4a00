"""The problems of `gradmill check`: one for each distribution, with a known exact gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmill_engine import Answer, Question
from gradmill_protocol.wire.tensors import Array

_RNG = np.random.default_rng(0)


class Problem:
    """The reward is the sum of each variable's value times its worth.

    `slope_of_mean` takes the logits to the derivative of each variable's mean. A problem that
    `exact` can list needs none.
    """

    def __init__(
        self,
        name: str,
        logits: Array,
        variables: int,
        slope_of_mean: Callable[[Array], Array] | None = None,
        **options: Any,
    ) -> None:
        self.name, self.options = name, options
        self.logits, self.slope_of_mean = logits, slope_of_mean
        self.worth = _RNG.uniform(0.5, 1.5, variables) * (-1) ** np.arange(variables)

    def request(self, copies: int, **fields: Any) -> dict[str, Any]:
        # With gradients, `auto` would skip its surrogate, which nothing else checks.
        is_named = fields.get("estimator", "auto") != "auto"
        return {
            "logits": np.repeat(self.logits[None], copies, 0),
            "distribution": {"name": self.name, **self.options},
            "batched": True,
            "reward": {"deterministic": True, "differentiable": is_named},
            "seed": 0,
        } | fields

    def answer(self, question: Question) -> Answer:
        if question.samples is not None:
            return Answer(question.samples @ self.worth)
        points, slopes = question.points, self.worth
        assert points is not None
        if points.ndim == 3:
            # A categorical variable's value is the index of its category.
            slopes = np.outer(self.worth, np.arange(points.shape[2]))
        rewards = points.reshape(len(points), -1) @ slopes.ravel()
        return Answer(rewards, np.broadcast_to(slopes, points.shape))


def _logits(*shape: int) -> Array:
    return _RNG.uniform(-1, 1, shape)


def _slope_of_mean_tanh(logits: Array) -> Array:
    """By Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(200)
    shifts = np.exp(logits[:, 1:]) * nodes
    slopes = weights / weights.sum() * (1 - np.tanh(logits[:, :1] + shifts) ** 2)
    return np.stack([slopes.sum(1), (slopes * shifts).sum(1)], 1)


_PARTS = [
    {"name": "categorical", "sizes": [3, 4]},
    {"name": "binomial", "total_count": 5, "count": 2},
]

PROBLEMS = (
    Problem("categorical", _logits(5, 3), 5),
    Problem("bernoulli", _logits(8), 8),
    Problem("ranking", _logits(7), 3, k=3),
    Problem("subset", _logits(10), 10, k=4),
    Problem("binomial", _logits(3), 3, total_count=6),
    Problem("mixed", _logits(9), 4, parts=_PARTS),
    Problem("poisson", _logits(3), 3, np.exp),
    Problem("geometric", _logits(3), 3, lambda logits: -np.exp(-logits)),
    Problem("negative_binomial", _logits(3), 3, lambda logits: 2 * np.exp(logits), total_count=2),
    Problem("normal", _logits(3, 2), 3, lambda logits: np.ones_like(logits) * [1, 0]),
    Problem("gamma", _logits(3, 2), 3, lambda logits: np.exp(-np.diff(logits)) * [1, -1]),
    Problem("tanh_normal", _logits(3, 2), 3, _slope_of_mean_tanh),
    # The mean is the sigmoid of the logits' difference.
    Problem("beta", _logits(3, 2), 3, lambda x: [1, -1] / (2 + 2 * np.cosh(np.diff(x)))),
)
# Samplers that approximate go wrong at large rates.
LARGE_COUNTS = Problem("poisson", np.log([3000.0, 5000.0]), 2, np.exp)
