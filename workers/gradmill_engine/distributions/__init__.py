"""Batched distributions, by the name that requests use."""

import torch

from gradmill_engine.backend.devices import to_device
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.distributions.bernoulli import Bernoulli
from gradmill_engine.distributions.bounded import Beta, TanhNormal
from gradmill_engine.distributions.categorical import Categorical
from gradmill_engine.distributions.counts import (
    Binomial,
    Counts,
    Geometric,
    NegativeBinomial,
    Poisson,
)
from gradmill_engine.distributions.mixed import Mixed
from gradmill_engine.distributions.ranking import Ranking
from gradmill_engine.distributions.reals import Gamma, Normal, Reals
from gradmill_engine.distributions.subset import Subset
from gradmill_protocol.work.layout import Policy

__all__ = ["Bernoulli", "Categorical", "Counts", "Distribution", "Mixed", "Reals", "Subset"]

Choices = Bernoulli | Categorical

DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "ranking": Ranking,
    "subset": Subset,
    "poisson": Poisson,
    "geometric": Geometric,
    "binomial": Binomial,
    "negative_binomial": NegativeBinomial,
    "normal": Normal,
    "gamma": Gamma,
    "tanh_normal": TanhNormal,
    "beta": Beta,
}


def open_distribution(policy: Policy, problems: slice, device: torch.device) -> Distribution:
    logits = to_device(policy.logits[problems], device)
    layout, temperature = policy.layout, policy.temperature
    parts = [
        DISTRIBUTIONS[part.layout.distribution](
            logits[:, part.logits].unflatten(1, part.layout.engine_shape)
            if layout.members
            else logits,
            part.layout,
            temperature,
        )
        for part in layout.parts
    ]
    return Mixed(logits, layout, temperature, parts) if layout.members else parts[0]
