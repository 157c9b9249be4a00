"""The catalog: what each estimator serves, needs and costs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradmill_protocol import costs
from gradmill_protocol.fields import Model
from gradmill_protocol.layout import CHOICES, DISTRIBUTIONS, Policy
from gradmill_protocol.options import NoOptions, ReinforceOptions


@dataclass(frozen=True)
class Entry:
    name: str
    paper: str | None
    distributions: tuple[str, ...]
    cost: Callable[[Policy, costs.Options], costs.Cost]
    options: type[Model] = NoOptions
    unbiased: bool = True
    needs_gradients: tuple[str, ...] = ()
    """The distributions for which the reward must be differentiable."""
    needs_deterministic: bool = False
    enumerates: bool = False
    """A budget that covers the support of a deterministic reward is always enough."""
    without_replacement: bool = False
    """A problem's rows are all chosen at once, so `max_distinct_samples` applies."""
    other_objective: bool = False
    """Its target is not the expected reward, so it cannot be held against the exact gradient."""

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "unbiased": self.unbiased,
            "needs_gradients": list(self.needs_gradients),
            "distributions": list(self.distributions),
            "options": self.options().model_dump(),
            "paper": self.paper,
        }


_ENTRIES = (
    Entry("auto", None, DISTRIBUTIONS, costs.two_or_more_draws, enumerates=True),
    Entry("exact", None, CHOICES, costs.one_draw, needs_deterministic=True, enumerates=True),
    Entry(
        "reinforce",
        "Williams 1992, Simple statistical gradient-following algorithms",
        DISTRIBUTIONS,
        costs.one_draw,
        ReinforceOptions,
    ),
    Entry(
        "rloo",
        "Kool, van Hoof and Welling 2019, Buy 4 REINFORCE samples, get a baseline for free!",
        DISTRIBUTIONS,
        costs.two_or_more_draws,
    ),
    Entry(
        "disarm",
        "Dong, Mnih and Tucker 2020, arXiv:2006.10680",
        ("bernoulli",),
        costs.antithetic_pair,
    ),
    Entry("ram", "Tokui and Sato 2017", CHOICES, costs.every_neighbour),
)

CATALOG = {entry.name: entry for entry in _ENTRIES}
ESTIMATOR_OPTIONS = {entry.name: entry.options for entry in _ENTRIES}


def describe_catalog() -> dict[str, Any]:
    """The reply of GET /v1/estimators."""
    return {"estimators": [entry.describe() for entry in _ENTRIES]}
