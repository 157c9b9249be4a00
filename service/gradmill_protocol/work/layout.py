"""A problem's distribution, and the shapes of its logits and samples, as sent and in the engine."""

import math
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from gradmill_protocol.wire.tensors import Array


@dataclass
class Family:
    """What is true of a distribution, so that code asks for a property and not for a name."""

    values: Literal["index", "bit", "count", "real", "mixed"]
    """What a variable's value is. Only indices are int64 in the engine; the rest are float64."""
    coupled: bool = False
    """The variables compete for one list of items, so they are not independent."""
    maskable: bool = False
    """`action_mask`, or a logit of -inf, can forbid a category or an item."""
    positive: bool = False
    squash: Literal["tanh", "sigmoid"] | None = None
    """What takes the engine's unbounded sample to the value that a caller sees."""
    has_entropy: bool = True
    """In closed form."""
    has_kl: bool = True
    """In closed form."""

    def __post_init__(self) -> None:
        self.is_index = self.values == "index"
        self.is_bit = self.values == "bit"
        self.is_count = self.values == "count"
        self.is_real = self.values == "real"
        """Each variable then has two logits."""
        self.is_choice = (self.is_index or self.is_bit) and not self.coupled
        """Independent variables with a few values each: what tables and surrogates serve."""
        self.has_category_axis = self.is_index and not self.coupled
        """Each variable has its own row of logits, one for each category."""
        self.is_subset = self.is_bit and self.coupled
        self.is_coin = self.is_bit and not self.coupled
        self.sent_as_integers = self.values not in ("real", "mixed")


FAMILIES = {
    "categorical": Family("index", maskable=True),
    "bernoulli": Family("bit"),
    "ranking": Family("index", coupled=True, maskable=True, has_entropy=False, has_kl=False),
    "subset": Family("bit", coupled=True, maskable=True),
    "poisson": Family("count", has_entropy=False),
    "geometric": Family("count"),
    "binomial": Family("count", has_entropy=False),
    "negative_binomial": Family("count", has_entropy=False),
    "normal": Family("real"),
    "gamma": Family("real", positive=True),
    "tanh_normal": Family("real", squash="tanh", has_entropy=False),
    "beta": Family("real", positive=True, squash="sigmoid"),
    # A mixed problem's other properties come from its parts.
    "mixed": Family("mixed"),
}
DISTRIBUTIONS = tuple(FAMILIES)
CHOICES = tuple(name for name, family in FAMILIES.items() if family.is_choice)
COUNTS = tuple(name for name, family in FAMILIES.items() if family.is_count)
REALS = tuple(name for name, family in FAMILIES.items() if family.is_real)

# A category this far below its variable's best has a probability under 1e-304, so it counts as
# forbidden: a logit of -1e9 masks as -Infinity does, and no callback is asked about it.
NEGLIGIBLE_GAP = 700.0


class Part(NamedTuple):
    """Variables of one distribution, and where they lie in their problem."""

    layout: "Layout"
    sent: slice
    """In the flattened logits as the caller sends them."""
    logits: slice
    """In the engine's flattened logits, which may hold padding."""
    variables: slice
    """In a sample."""


class Layout(Struct, frozen=True, dict=True, omit_defaults=True):
    """One problem's distribution and shape: a list of `parts`, of which most problems have one.

    The engine sees D variables in a row. Its logits are [D, K] for categorical variables (padded
    to the largest size), [K] for a ranking or a subset, [D, 2] for reals, and otherwise
    [D]. Those of a mixed problem are its parts', flattened and end to end. Samples are always [D]:
    a ranking has a variable for each of its k places, and a subset one for each item.
    """

    distribution: str
    shape: tuple[int, ...]
    sizes: tuple[int, ...] | None = None
    k: int | None = None
    total_count: float | None = None
    members: tuple["Layout", ...] = ()
    """The layouts that a mixed problem is made of. Read them through `parts`."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.distribution]

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        # A copy, or the layout would refer to itself and wait for the garbage collector.
        return _end_to_end(self.members or (copy(self),))

    @property
    def discrete(self) -> bool:
        """Whether two draws can be equal."""
        return not any(layout.family.is_real for layout in self.members or (self,))

    @property
    def finite(self) -> bool:
        """Whether the outcomes can be listed."""
        counts = (layout for layout in self.members or (self,) if layout.family.is_count)
        return self.discrete and all(layout.largest_count < math.inf for layout in counts)

    @property
    def has_entropy(self) -> bool:
        return all(layout.family.has_entropy for layout in self.members or (self,))

    @property
    def has_kl(self) -> bool:
        return all(layout.family.has_kl for layout in self.members or (self,))

    @property
    def sample_shape(self) -> tuple[int, ...]:
        family = self.family
        if self.members:
            return (self.parts[-1].variables.stop,)
        if self.k is not None and family.is_index:
            return (self.k,)
        if self.sizes is not None:
            return (*self.shape[:-1], len(self.sizes))
        return self.shape[:-1] if family.has_category_axis or family.is_real else self.shape

    @property
    def point_shape(self) -> tuple[int, ...]:
        return self.shape if self.family.has_category_axis else self.sample_shape

    @cached_property
    def variables(self) -> int:
        return math.prod(self.sample_shape)

    @cached_property
    def categories(self) -> int:
        """K: the most values that an index or a bit can take."""
        if self.family.is_bit:
            return 2
        return max(self.sizes) if self.sizes else self.shape[-1]

    @property
    def engine_shape(self) -> tuple[int, ...]:
        if self.members:
            return (self.parts[-1].logits.stop,)
        if self.family.has_category_axis:
            return (self.variables, self.categories)
        return (self.variables, 2) if self.family.is_real else (math.prod(self.shape),)

    @cached_property
    def parameters(self) -> int:
        return math.prod(self.engine_shape)

    @property
    def row_size(self) -> int:
        """Numbers that drawing and scoring one sample takes."""
        if self.members:
            return sum(member.row_size for member in self.members)
        return self.parameters if self.family.coupled else self.variables

    @property
    def working_size(self) -> int:
        """Numbers that one problem's distribution holds, however many rows are drawn."""
        if self.members:
            return sum(member.working_size for member in self.members)
        return self.parameters * (self.subset_picks if self.family.is_subset else 1)

    @property
    def subset_picks(self) -> int:
        """A subset is described by its items, or by those left out and a spare, if fewer."""
        assert self.k is not None
        return min(self.k, self.parameters + 1 - self.k)

    @property
    def largest_count(self) -> float:
        """Of a count variable. Only a binomial's `total_count` is a bound."""
        bounded = self.distribution == "binomial" and self.total_count
        return bounded or math.inf

    def size_of(self, variable: int) -> int:
        """The number of values of one categorical or Bernoulli variable."""
        return self.sizes[variable % len(self.sizes)] if self.sizes else self.categories

    def to_engine(self, array: Array, padding: float) -> Array:
        """Reshape [N, *shape] to [N, *engine_shape]."""
        if self.members:
            pieces = (
                part.layout.to_engine(array[:, part.sent].reshape(-1, *part.layout.shape), padding)
                for part in self.parts
            )
            return np.concatenate([piece.reshape(len(array), -1) for piece in pieces], axis=1)
        if self.sizes is not None:
            padded_shape = (*array.shape[:-1], len(self.sizes), self.categories)
            padded = np.full(padded_shape, padding, array.dtype)
            padded[..., self._unpadded()] = array
            array = padded
        return array.reshape(len(array), *self.engine_shape)

    def from_engine(self, array: Array) -> Array:
        """Reshape [N, *engine_shape] to [N, *shape]."""
        if self.members:
            pieces = (part.layout.from_engine(array[:, part.logits]) for part in self.parts)
            return np.concatenate([piece.reshape(len(array), -1) for piece in pieces], axis=1)
        if self.sizes is not None:
            array = array.reshape(-1, len(self.sizes), self.categories)[:, self._unpadded()]
        return array.reshape(-1, *self.shape)

    def _unpadded(self) -> Array:
        return np.arange(self.categories) < np.array(self.sizes)[:, None]


def _end_to_end(layouts: tuple[Layout, ...]) -> tuple[Part, ...]:
    parts, starts = [], [0, 0, 0]
    for layout in layouts:
        lengths = (math.prod(layout.shape), layout.parameters, layout.variables)
        stops = [start + length for start, length in zip(starts, lengths, strict=True)]
        parts.append(Part(layout, *map(slice, starts, stops)))
        starts = stops
    return tuple(parts)


class Policy(Struct, dict=True):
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

    def part(self, part: Part) -> "Policy":
        """The same problems, with only the variables of one of `layout.parts`."""
        if not self.layout.members:
            return self
        logits = self.logits[:, part.logits].reshape(self.problems, *part.layout.engine_shape)
        return Policy(part.layout, logits, self.temperature)

    def allowed_counts(self) -> Array:
        """[problems, variables]: how many values each variable can take; inf when unbounded."""
        layout, family = self.layout, self.layout.family
        if layout.members:
            return np.concatenate([self.part(part).allowed_counts() for part in layout.parts], 1)
        if family.is_subset:
            return 1.0 + (self.possible() & ~self.certain())
        if family.is_index:
            counts: Array = np.count_nonzero(self.possible(), axis=-1).astype(np.float64)
            return counts[:, None] - np.arange(layout.variables) if family.coupled else counts
        count = 2.0 if family.is_bit else layout.largest_count + 1
        return np.broadcast_to(np.float64(count), (self.problems, layout.variables))

    def possible(self) -> Array:
        """Shaped like the logits: whether a category or an item can be drawn, or a bit be 1."""
        return self._lead_over(self.layout.k or 1) > -NEGLIGIBLE_GAP

    def certain(self) -> Array:
        """Shaped like the logits: whether a bit, or an item of a subset, is always 1."""
        return self._lead_over((self.layout.k or 0) + 1) >= NEGLIGIBLE_GAP

    @np.errstate(over="ignore")
    def supports(self) -> Array:
        """[problems]: how many outcomes each has; inf when unbounded, or past a float's range."""
        layout = self.layout
        if layout.family.is_subset:
            certain = self.certain().sum(-1)
            return _ways_to_choose(self.possible().sum(-1) - certain, layout.k - certain)
        if layout.members:
            factors = np.stack([self.part(part).supports() for part in layout.parts], axis=1)
        else:
            factors = self.allowed_counts()
        supports: Array = factors.prod(-1)
        return supports

    @cached_property
    def largest_support(self) -> float:
        return float(self.supports().max())

    @np.errstate(invalid="ignore", over="ignore")
    def _lead_over(self, rank: int) -> Array:
        """How far each tempered logit is above the `rank`-th largest of those it competes with."""
        family, logits = self.layout.family, self.logits
        rival: Array | float
        if family.has_category_axis:
            rival = logits.max(-1, keepdims=True)
        elif not family.coupled:
            rival = 0.0
        elif rank > logits.shape[-1]:
            rival = -np.inf
        else:
            rival = np.partition(logits, -rank, axis=-1)[:, -rank, None]
        lead: Array = np.subtract(logits, rival, dtype=float) / self.temperature
        return lead


def _ways_to_choose(items: Array, chosen: Array) -> Array:
    pairs, pair_of = np.unique(np.stack([items, chosen], axis=1), axis=0, return_inverse=True)
    ways = [math.comb(*pair) for pair in pairs.tolist()]
    return np.array([float(n) if n < 2**1023 else math.inf for n in ways])[pair_of.reshape(-1)]
