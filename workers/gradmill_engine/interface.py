"""What an estimator is: `ask` chooses the rows that need a reward, and `tell` uses the rewards.

Shapes: B problems, R replicates in this chunk, N rows of each problem, D variables, K categories,
and E for `Layout.engine_shape`. Floats are float64. Gradients are taken with respect to the
tempered logits; the results are divided by the temperature.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from torch import Tensor

from gradmill_engine.backend.arrays import map_arrays
from gradmill_engine.distributions import Bernoulli, Choices, Counts, Distribution
from gradmill_engine.randomness import Noise
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate, StudyUse
from gradmill_protocol.work.plans import Plan as Plan
from gradmill_protocol.work.plans import Recipe
from gradmill_protocol.work.terms import Terms

Tensors: TypeAlias = dict[str, Tensor]


def plan_from_catalog(estimate: Estimate, name: str | None = None) -> Plan:
    spec = CATALOG[name or estimate.estimator]
    cost = spec.cost(estimate.policy, estimate.options)
    return Plan(
        cost.replicates(estimate.samples),
        cost.rows,
        cost.elements,
        cost.shared_rows,
        not spec.without_replacement,
    )


@dataclass(slots=True)
class Context:
    """One chunk of a request. `ask` and `tell` get equal contexts, perhaps on other machines."""

    distribution: Distribution
    """One of those in the catalog spec, for this chunk's B problems."""
    options: Mapping[str, Any]
    plan: Plan
    problems: Array
    """[B]: their numbers in the estimation."""
    first_replicate: int
    replicates: int
    """R."""
    samples: int
    deterministic: bool
    learned: Tensors
    """What was learned before this request, or the learner's initial values."""
    learning: bool
    """Whether the request has a `state`, so that lessons are wanted."""
    remembered: Tensors
    """[B, ...] each, from the estimator's `look_up`."""
    study: StudyUse | None = None
    seeded: bool = False
    """Each problem is then one seed's group of rows."""
    terms: Terms | None = None

    @property
    def whole(self) -> bool:
        """Whether the chunk holds all the replicates of its problems."""
        return self.replicates == self.plan.replicates

    def mapped(self, change: Callable[..., Any], *others: Self) -> Self:
        """For `map_arrays`: only these fields have an entry for each problem."""
        own = ((each.distribution, each.problems, each.remembered) for each in (self, *others))
        distribution, problems, remembered = map_arrays(change, *own)
        return replace(self, distribution=distribution, problems=problems, remembered=remembered)

    # These narrow the type of `distribution`, for an estimator that serves only one kind.
    @property
    def choices(self) -> Choices:
        assert isinstance(self.distribution, Choices)
        return self.distribution

    @property
    def bits(self) -> Bernoulli:
        assert isinstance(self.distribution, Bernoulli)
        return self.distribution

    @property
    def counts(self) -> Counts:
        assert isinstance(self.distribution, Counts)
        return self.distribution


@dataclass(slots=True)
class Rows:
    """Replicate by replicate, after any shared rows."""

    samples: Tensor | None
    """[B, N, D]. Beside `points`, the discrete draws (any number), which the status counts."""
    weights: Tensor | float
    """[B, N], or one for all. Over all chunks, weight x reward sums to the expected reward."""
    points: Tensor | None = None
    """When gradients are due: [B, N, D, K] for categorical variables, and otherwise [B, N, D]."""
    live: Tensor | None = None
    """[B, N]. Rows that are not live must weigh 0; they go unevaluated, and earn 0."""
    memo: Tensors = field(default_factory=dict)
    """Whatever else `tell` needs. Detached, because it may be stored."""
    distinct: bool = False
    """No two live rows of a problem are equal, so repeats need not be looked for."""


@dataclass(slots=True)
class Feedback:
    rewards: Tensor
    """[B, N]."""
    gradients: Tensor | None = None
    """Shaped like the points."""
    minibatch_shifts: Tensor | None = None
    """[B, N, G], with `per_example`. The accumulator uses these, and estimators need not."""
    terms: Tensor | None = None
    """[B, N, T], which add up to `rewards`. They are NaN for a row that failed."""


class LeftOut(NamedTuple):
    """What crediting by terms left out of a gradient. The first three are [B, *E]."""

    change: Tensor
    """Added to the gradient, it gives that of the whole reward."""
    null_variance: Tensor
    """Of `change`, if the scopes are true."""
    whole_variance: Tensor
    """Of the gradient with `change` added."""
    doubted: Tensor
    """[B]: the credit rests on more than the caller's scopes, or is known to be wrong."""


@dataclass(slots=True)
class Summary:
    """The finished estimate for B problems."""

    gradient: Tensor
    """[B, *E]."""
    variance: Tensor | None
    """Of each entry of the gradient; None when there is no error bar, or no error."""
    degrees: int = 0
    """Of freedom of that variance."""
    categories: Tensor | None = None
    """If given, the two above are sparse: entry [b, d, i] is that of category [b, d, i]. Where
    a category is listed again, they are 0."""
    exact: Tensor | bool = False
    """[B], or one for all."""
    biased: Tensor | bool = False
    """Likewise: this estimate is, although the estimator's usually are not."""
    unseen_draws: Tensor | float | None = None
    """[B]. The interval allows for one more draw among this many; by default, the replicates."""
    unseen_reward: Tensor | None = None
    """[B] or [B, *E]. How far off that draw's reward may be; by default, the most that was seen."""
    sensitivity: Tensor | None = None
    """[B, *E]. What multiplies that reward in its replicate's gradient, where no score does."""
    allowance: Tensor | None = None
    """[B, *E]. A variance for what was not drawn, in place of the one that those three give."""
    minibatch_variance: Tensor | None = None
    """[B], with `per_example`: the part of all entries' variance that is due to the minibatch."""
    expected_reward: Tensor | None = None
    """[B], where there is a better estimate than the weighted sum."""
    expected_reward_variance: Tensor | None = None
    """[B]. By default, it comes from the spread of the replicates' weighted sums."""
    expected_reward_allowance: Tensor | None = None
    """[B]. By default, it is for a few more draws, each as far off as any that was seen."""
    left_out: LeftOut | None = None
    details: Tensors = field(default_factory=dict)
    """[B] each, for the reply's `details`."""

    def summarise(self) -> Self:
        return self


class Moments(Protocol):
    """What a chunk found, in a form that merges with the other chunks of its problems."""

    def merge(self, later: Self) -> Self: ...

    def summarise(self) -> Summary: ...


@dataclass(slots=True)
class Findings:
    moments: Moments | Summary
    """A method whose plan is not divisible may give its summary at once."""
    lessons: Tensors = field(default_factory=dict)
    """For the learner. Those with the same name are summed over chunks."""


@dataclass(frozen=True)
class Learner:
    """Trains between requests, so that each is estimated with what was fixed before its draws."""

    initial: Callable[[Estimate], Tensors]
    """On the CPU. A `state` must match these in names, dtypes and shapes; an axis of 0 is free."""
    learn: Callable[[Tensors, Tensors, Estimate], Tensors]
    """From what was learned and this request's lessons, to what is learned now."""
    is_sound: Callable[[Mapping[str, Array]], bool] = lambda learned: True
    """Whether a `state` holds values that it could have learned. A checksum is no signature."""


@dataclass(frozen=True)
class Pooling:
    """For an estimator that takes all of a problem's rows at once: how to change their number."""

    extend: Callable[[Context, Noise, Rows], Rows]
    """The given rows followed by new ones, `Context.samples` in all, weighted as one draw."""
    subset: Callable[[Context, Rows, Tensor], Rows]
    """The rows at places [B, n], weighted as if the others had been lost at random."""
    refit: Callable[["Estimator"], "Estimator"]
    """The estimator that was chosen for more `samples`, changed to go on with these draws."""
    independent: bool
    """Whether rows are drawn independently, so that a lost one leaves no doubt."""
    least_rows: int
    anchors: Callable[[Rows], Tensor] | None = None
    """[B, N] marks rows that no others can stand in for. At least one of them must be left."""


@dataclass(frozen=True)
class Estimator:
    ask: Callable[[Context, Noise], Rows]
    tell: Callable[[Context, Rows, Feedback], Findings]
    plan: Callable[[Estimate], Plan] = plan_from_catalog
    learner: Learner | None = None
    reported_as: str | None = None
    """The reply's `estimator`, when that is not the one requested."""
    label: str | None = None
    """The reply's `details.method`, for an estimator that has several."""
    recipe: Recipe | None = None
    """Set where tuning constants made the choice. It is stored, so the choice is made once."""
    enumerates: bool = False
    """Its replicates are the outcomes themselves, not independent draws."""
    pooling: Pooling | None = None
    takes_bytes: bool = False
    """Its samples may be uint8, in which small choices are stored, so they need no widening."""
    look_up: Callable[[Tensors, list[str]], Tensors] | None = None
    """For an estimator that learns about each problem apart: what it has learned under these
    labels. Its lessons are [B, ...] too, so requests with a `state` each can be fused."""
    variant: Callable[[Context, Rows | None], Hashable] = lambda context, rows: None
    """What `ask`, or given its rows `tell`, decides for all of a chunk's problems at once. Chunks
    are joined only if they agree on it, so that none changes another's result."""


Chooser: TypeAlias = Callable[[Estimate], Estimator]
"""Picks a method from the request, never from the rewards that it is about to see."""
