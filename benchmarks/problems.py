"""Synthetic problems with exact gradients.

    problem = make("nk30", "mid", seed=0)
    problem.logits        [D] for bits, [D, K] for categorical variables
    problem.reward(x)     integer rows [..., D] to rewards [...]
    problem.gradient()    the exact gradient of problem.value(), the expected reward

`gradient` and `value` also take other logits, with any leading axes. In the regime `flat` the
variables are close to uniform; `mid`, `peaked` and `extreme` give a random category of each about
85%, 98% and 99.99% of the mass. A lone categorical variable has Gaussian logits instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from benchmarks.landscapes import Floats, Integers, Landscape, Quadratic, Quorum, Tables, Waves

CORE = ("nk30", "cos40", "sparse12x4", "chain20x8")
MODE_LOG_ODDS = {"flat": 0.0, "mid": 1.75, "peaked": 4.0, "extreme": 9.0}
LONE_VARIABLE_SCALE = {"flat": 0.3, "mid": 1.5, "peaked": 3.0, "extreme": 8.0}
JITTER = 0.3


@dataclass(frozen=True)
class Problem:
    name: str
    logits: Floats
    landscape: Landscape

    @property
    def distribution(self) -> str:
        return "bernoulli" if self.logits.ndim == 1 else "categorical"

    def reward(self, x: ArrayLike) -> Floats:
        return self.landscape.reward(np.asarray(x, dtype=np.int64))

    def probabilities(self, logits: ArrayLike | None = None) -> Floats:
        """`[..., D, K]`; a bit has the two categories 0 and 1."""
        scores = np.asarray(self.logits if logits is None else logits, dtype=np.float64)
        if self.distribution == "bernoulli":
            scores = scores[..., None] * np.arange(2)
        return np.asarray(np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True)))

    def value(self, logits: ArrayLike | None = None) -> Floats:
        p = self.probabilities(logits)
        return np.asarray((p * self.landscape.conditional(p))[..., 0, :].sum(-1))[()]

    def gradient(self, logits: ArrayLike | None = None) -> Floats:
        p = self.probabilities(logits)
        given = self.landscape.conditional(p)
        # Measured from the mode, so that its entry is not a difference of near-equal numbers.
        given = given - np.take_along_axis(given, p.argmax(-1, keepdims=True), -1)
        gradient = p * (given - (p * given).sum(-1, keepdims=True))
        return np.asarray(gradient[..., 1] if self.distribution == "bernoulli" else gradient)


def _squared_distance(rng: Generator, bits: int, target: float) -> Landscape:
    """The mean of (bit − target)², which is additive and nearly constant."""
    return Quadratic(np.full(bits, (1 - 2 * target) / bits), np.zeros((bits, bits)), target**2)


def _spin_glass(rng: Generator, offset: float) -> Landscape:
    """Gaussian fields and couplings of about equal variance on 50 spins of ±1."""
    upper = np.triu(rng.normal(scale=0.2, size=(50, 50)), 1)
    coupling = upper + upper.T
    return Quadratic(2 * (rng.normal(size=50) - coupling.sum(1)), 4 * coupling, offset)


def _max_cut(rng: Generator) -> Landscape:
    """Edges cut in a graph of 50 nodes, each pair joined with probability 0.2."""
    upper = np.triu(rng.random((50, 50)) < 0.2, 1)
    adjacency = (upper | upper.T).astype(np.float64)
    return Quadratic(adjacency.sum(1), -2 * adjacency)


def _gaussian_tables(rng: Generator, scopes: list[tuple[int, ...]], categories: int) -> Landscape:
    return Tables(scopes, [rng.normal(size=[categories] * len(scope)) for scope in scopes])


def _chain(rng: Generator) -> Landscape:
    """A table for each of 20 variables and for each pair of neighbours."""
    return _gaussian_tables(rng, [(d,) for d in range(20)] + [(d, d + 1) for d in range(19)], 8)


def _nk(rng: Generator) -> Landscape:
    """For each of 30 bits, a table over it and three others."""
    others = [rng.choice(np.delete(np.arange(30), d), 3, replace=False) for d in range(30)]
    return _gaussian_tables(rng, [(d, *map(int, rest)) for d, rest in enumerate(others)], 2)


def _waves(rng: Generator) -> Landscape:
    amplitudes = rng.normal(size=16) * np.exp(2j * np.pi * rng.random(16))
    return Waves(rng.normal(scale=0.4, size=(16, 40)), amplitudes)


# Variables, categories, and how to draw an instance of the reward.
_RECIPES: dict[str, tuple[int, int, Callable[[Generator], Landscape]]] = {
    "toy499": (1, 2, partial(_squared_distance, bits=1, target=0.499)),
    "toy45": (1, 2, partial(_squared_distance, bits=1, target=0.45)),
    "toy499x200": (200, 2, partial(_squared_distance, bits=200, target=0.499)),
    "arsm30": (1, 30, lambda rng: Tables([(0,)], [np.arange(1, 31) / 900], 0.5)),
    "cat1000": (1, 1000, partial(_gaussian_tables, scopes=[(0,)], categories=1000)),
    "quad50": (50, 2, partial(_spin_glass, offset=0.0)),
    "quad50_offset": (50, 2, partial(_spin_glass, offset=1000.0)),
    "maxcut50": (50, 2, _max_cut),
    "chain20x8": (20, 8, _chain),
    "nk30": (30, 2, _nk),
    "cos40": (40, 2, _waves),
    "sparse12x4": (12, 4, lambda rng: Quorum(rng.integers(4, size=12), 7)),
}
NAMES = tuple(_RECIPES)


def _mode(rng: Generator, landscape: Landscape, variables: int, categories: int) -> Integers:
    if isinstance(landscape, Quorum):  # One match short of being paid.
        return (landscape.target + (np.arange(variables) >= landscape.needed - 1)) % categories
    return rng.integers(categories, size=variables)


def make(name: str, regime: str = "flat", seed: int = 0) -> Problem:
    """Instance number `seed`. Its reward is the same in every regime."""
    variables, categories, draw = _RECIPES[name]
    rng = np.random.default_rng([seed, *name.removesuffix("_offset").encode()])
    landscape = draw(rng)
    logits = rng.normal(size=(variables, categories))
    if variables == 1 and categories > 2:
        return Problem(name, LONE_VARIABLE_SCALE[regime] * logits, landscape)
    is_mode = np.arange(categories) == _mode(rng, landscape, variables, categories)[:, None]
    lead = 0.0 if regime == "flat" else MODE_LOG_ODDS[regime] + np.log(categories - 1)
    if categories == 2:
        return Problem(
            name, JITTER * logits[:, 1] + np.where(is_mode[:, 1], lead, -lead), landscape
        )
    return Problem(name, JITTER * logits + lead * is_mode, landscape)
