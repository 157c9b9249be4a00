"""How a problem's logits and samples are shaped: as the caller sends them, and in the engine."""

import math

import numpy as np
from msgspec import Struct

from gradmill_protocol.wire.tensors import Array

CHOICES = ("categorical", "bernoulli")
COUNTS = ("poisson", "geometric", "binomial", "negative_binomial")
REALS = ("normal", "gamma")
DISTRIBUTIONS = (*CHOICES, "ranking", *COUNTS, *REALS)

# A category this far below its variable's best has a probability under 1e-304, so it counts as
# forbidden: a logit of -1e9 masks as -Infinity does, and no callback is asked about it.
NEGLIGIBLE_GAP = 700.0


class Layout(Struct, frozen=True):
    """One problem's distribution and shape.

    The engine sees D variables in a row. Its logits are [D, K] for categorical variables (padded
    to the largest size), [K] for a ranking, [D, 2] for normal and gamma, and otherwise [D].
    Its samples are always [D]; a ranking counts each of its k places as a variable.
    """

    distribution: str
    shape: tuple[int, ...]
    sizes: tuple[int, ...] | None = None
    k: int | None = None
    total_count: float | None = None

    @property
    def sample_shape(self) -> tuple[int, ...]:
        if self.k is not None:
            return (self.k,)
        if self.sizes is not None:
            return (*self.shape[:-1], len(self.sizes))
        if self.distribution == "categorical" or self.distribution in REALS:
            return self.shape[:-1]
        return self.shape

    @property
    def point_shape(self) -> tuple[int, ...]:
        return self.shape if self.distribution == "categorical" else self.sample_shape

    @property
    def variables(self) -> int:
        return math.prod(self.sample_shape)

    @property
    def categories(self) -> int:
        """K, for categorical, Bernoulli and ranking variables."""
        if self.distribution == "bernoulli":
            return 2
        return max(self.sizes) if self.sizes else self.shape[-1]

    @property
    def engine_shape(self) -> tuple[int, ...]:
        if self.distribution == "categorical":
            return (self.variables, self.categories)
        if self.distribution in REALS:
            return (self.variables, 2)
        return (math.prod(self.shape),)

    @property
    def parameters(self) -> int:
        return math.prod(self.engine_shape)

    def size_of(self, variable: int) -> int:
        """The number of values of one categorical or Bernoulli variable."""
        return self.sizes[variable % len(self.sizes)] if self.sizes else self.categories

    def to_engine(self, array: Array, padding: float) -> Array:
        """Reshape [N, *shape] to [N, *engine_shape]."""
        if self.sizes is not None:
            padded_shape = (*array.shape[:-1], len(self.sizes), self.categories)
            padded = np.full(padded_shape, padding, array.dtype)
            padded[..., self._unpadded()] = array
            array = padded
        return array.reshape(len(array), *self.engine_shape)

    def from_engine(self, array: Array) -> Array:
        """Reshape [N, *engine_shape] to [N, *shape]."""
        if self.sizes is not None:
            array = array.reshape(-1, len(self.sizes), self.categories)[:, self._unpadded()]
        return array.reshape(-1, *self.shape)

    def _unpadded(self) -> Array:
        return np.arange(self.categories) < np.array(self.sizes)[:, None]


class Policy(Struct):
    """The distributions of a batch of problems.

    `logits` is [problems, *layout.engine_shape], before the temperature, with -inf for every
    forbidden or padded category. It is float32 only when the reply's floats are to be.
    """

    layout: Layout
    logits: np.ndarray
    temperature: float = 1.0

    @property
    def problems(self) -> int:
        return len(self.logits)

    def allowed_counts(self) -> Array:
        """[problems, variables]: how many values each variable can take; inf when unbounded."""
        layout = self.layout
        if layout.k is not None:
            items: Array = np.count_nonzero(self.logits > -np.inf, axis=-1)
            return items[:, None] - np.arange(layout.k, dtype=np.float64)
        if layout.distribution == "categorical":
            with np.errstate(invalid="ignore", over="ignore"):
                gaps = np.subtract(self.logits, self.logits.max(-1, keepdims=True), dtype=float)
                allowed = gaps / self.temperature > -NEGLIGIBLE_GAP
            counts: Array = np.count_nonzero(allowed, axis=-1).astype(np.float64)
            return counts
        count = 2.0 if layout.distribution == "bernoulli" else np.inf
        if layout.distribution == "binomial" and layout.total_count is not None:
            count = layout.total_count + 1
        return np.broadcast_to(np.float64(count), (self.problems, layout.variables))

    def largest_support(self) -> float:
        """The most outcomes that any of the problems has."""
        with np.errstate(over="ignore"):
            return float(self.allowed_counts().prod(-1).max())
