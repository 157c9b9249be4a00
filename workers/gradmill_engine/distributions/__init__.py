"""Batched distributions, by the name that requests use."""

import torch

from gradmill_engine.devices import to_device
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.distributions.bernoulli import Bernoulli
from gradmill_engine.distributions.categorical import Categorical
from gradmill_protocol.layout import Policy

__all__ = ["Bernoulli", "Categorical", "Distribution", "open_distribution"]

DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
}


def open_distribution(policy: Policy, problems: slice, device: torch.device) -> Distribution:
    logits = to_device(policy.logits[problems], device)
    return DISTRIBUTIONS[policy.layout.distribution](logits, policy.layout, policy.temperature)
