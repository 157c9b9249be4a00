"""Evaluated rows together with their policy, in the form that is fastest for their variables."""

from torch import Tensor

from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.surrogates.designs.base import Design
from gradmill_engine.surrogates.designs.bits import BitDesign
from gradmill_engine.surrogates.designs.categories import CategoryDesign

__all__ = ["Design", "open_design"]


def open_design(policy: Bernoulli | Categorical, samples: Tensor, *, neighbours: bool) -> Design:
    """`samples` [B, N, D] may be of any dtype. `neighbours` is whether a prior has that part."""
    if isinstance(policy, Bernoulli):
        return BitDesign.of(policy, samples, neighbours)
    return CategoryDesign.of(policy, samples, neighbours)
