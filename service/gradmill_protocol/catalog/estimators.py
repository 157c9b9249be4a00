"""The catalog: what each estimator serves, needs and costs."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from gradmill_protocol.catalog import costs
from gradmill_protocol.catalog.options import (
    GroupOptions,
    GumbelRaoOptions,
    NoOptions,
    ReinforceOptions,
    RelaxationOptions,
    SharesOptions,
)
from gradmill_protocol.wire.fields import Model
from gradmill_protocol.work.layout import CHOICES, COUNTS, DISTRIBUTIONS, REALS, Policy


@dataclass(frozen=True)
class EstimatorSpec:
    name: str
    paper: str | None
    distributions: tuple[str, ...]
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
    learns: bool = False
    """It lowers its variance over a run that carries `state`."""

    def cost(self, policy: Policy, options: costs.Options) -> costs.Cost:
        return costs.cost_of(self.name, policy, options)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "unbiased": self.unbiased,
            "needs_gradients": list(self.needs_gradients),
            "distributions": list(self.distributions),
            "options": self.options().model_dump(),
            "paper": self.paper,
        }


_BITS = ("bernoulli",)
_ENUMERABLE = (*CHOICES, "ranking", "subset", "binomial", "mixed")
_SWAPS_PAPER = "Yin, Yue and Zhou 2019"
_SURROGATE_PAPER = "Grathwohl et al. 2017, arXiv:1711.00123"
_GUMBEL_PAPER = "Jang, Gu and Poole 2016, arXiv:1611.01144"

# What the entries of a family have in common.
_listing = partial(EstimatorSpec, needs_deterministic=True, enumerates=True)
_searching = partial(_listing, options=SharesOptions, without_replacement=True)
_grouped = partial(EstimatorSpec, options=GroupOptions)
_learned = partial(EstimatorSpec, options=RelaxationOptions, learns=True)
_learned_on_bits = partial(_grouped, needs_gradients=_BITS, learns=True)
_biased = partial(EstimatorSpec, options=RelaxationOptions, unbiased=False, needs_gradients=CHOICES)

_SPECS = (
    EstimatorSpec("auto", None, DISTRIBUTIONS, enumerates=True, learns=True),
    _listing("exact", None, _ENUMERABLE),
    EstimatorSpec("reinforce", "Williams 1992", DISTRIBUTIONS, ReinforceOptions, learns=True),
    EstimatorSpec("rloo", "Kool, van Hoof and Welling 2019", DISTRIBUTIONS),
    EstimatorSpec("arm", "Yin and Zhou 2018, arXiv:1807.11143", _BITS),
    EstimatorSpec("disarm", "Dong, Mnih and Tucker 2020, arXiv:2006.10680", CHOICES),
    _grouped("arms", "Dimitriev and Zhou 2021, arXiv:2105.14141", _BITS),
    EstimatorSpec("ugc", "Kunes et al. 2022, arXiv:2208.06124", _BITS),
    EstimatorSpec("ar", _SWAPS_PAPER, CHOICES),
    EstimatorSpec("ars", _SWAPS_PAPER, CHOICES),
    EstimatorSpec("arsm", _SWAPS_PAPER, CHOICES),
    EstimatorSpec("ram", "Tokui and Sato 2017", CHOICES),
    EstimatorSpec(
        "go", "Cong et al. 2019, arXiv:1901.06020", CHOICES + COUNTS + REALS, needs_gradients=REALS
    ),
    _searching("sum_and_sample", "Liu et al. 2019", CHOICES + COUNTS),
    _searching("unordered_set", "Kool, van Hoof and Welling 2020, arXiv:2002.06043", CHOICES),
    _grouped("vimco", "Mnih and Rezende 2016", DISTRIBUTIONS, unbiased=False, other_objective=True),
    _learned("lax", _SURROGATE_PAPER, CHOICES + REALS),
    _learned("relax", _SURROGATE_PAPER, CHOICES),
    _learned("rebar", "Tucker et al. 2017, arXiv:1703.07370", CHOICES, needs_gradients=CHOICES),
    EstimatorSpec("muprop", "Gu et al. 2015", CHOICES, needs_gradients=CHOICES),
    _learned_on_bits("double_cv", "Titsias and Shi 2022, arXiv:2111.05300", _BITS),
    _learned_on_bits("rodeo", "Shi et al. 2022, arXiv:2202.09497", _BITS),
    EstimatorSpec("corrected_reinmax", None, CHOICES, needs_gradients=CHOICES, learns=True),
    _biased("gumbel_softmax", _GUMBEL_PAPER, CHOICES + COUNTS, needs_gradients=CHOICES + COUNTS),
    _biased("st_gumbel", _GUMBEL_PAPER, CHOICES),
    _biased(
        "gumbel_rao",
        "Paulus, Maddison and Krause 2020, arXiv:2010.04838",
        CHOICES,
        options=GumbelRaoOptions,
    ),
    _biased("straight_through", "Bengio, Léonard and Courville 2013", CHOICES, options=NoOptions),
    _biased("reinmax", "Liu et al. 2023, arXiv:2304.08612", CHOICES),
    EstimatorSpec(
        "pathwise", "Kingma and Welling 2013, arXiv:1312.6114", REALS, needs_gradients=REALS
    ),
)

CATALOG = {spec.name: spec for spec in _SPECS}
ESTIMATOR_OPTIONS = {spec.name: spec.options for spec in _SPECS}


def describe_catalog() -> dict[str, Any]:
    """The reply of GET /v1/estimators."""
    return {"estimators": [spec.describe() for spec in _SPECS]}
