"""How much a policy still explores."""

import math

import numpy as np

from gradmill_engine.backend.devices import CPU
from gradmill_engine.distributions import open_distribution
from gradmill_engine.randomness import Block, Chunk, Noise
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.layout import NEGLIGIBLE_GAP, Policy

# A larger batch is judged by evenly spaced problems, which hold about this many numbers.
_MOST_VALUES = 2**16
_MOST_DRAWS = 512
_NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2


def exploration_of(policy: Policy, problems: Array) -> dict[str, float]:
    """Over those problems: `entropy` for each variable, the discrete variables' `entropy_share` of
    the most that they could have, and the reals' `spread`: that of a normal with their entropy."""
    count = max(1, _MOST_VALUES // policy.layout.working_size)
    if len(problems) > count:
        problems = problems[np.linspace(0, len(problems) - 1, count).astype(int)]
    policy = Policy(policy.layout, policy.logits[problems], policy.temperature)
    discrete, most, real, reals = 0.0, list[float](), 0.0, 0
    for part in map(policy.part, policy.layout.parts):
        entropy, limit = (_of_choices if part.layout.family.is_choice else _of_others)(part)
        if part.layout.discrete:
            discrete, most = discrete + entropy, [*most, limit]
        else:
            real, reals = real + entropy, reals + part.layout.variables
    figures = {"entropy": (discrete + real) / policy.layout.variables}
    if most:
        figures["entropy_share"] = discrete / (sum(most) or math.inf)
    if reals:
        figures["spread"] = np.exp(real / reals - _NORMAL_ENTROPY)
    return figures


def _of_choices(policy: Policy) -> tuple[float, float]:
    """A problem's mean entropy, and the most that it could be. The distribution's own `entropy`,
    which is in torch and finds a gradient too, would add 5% to a small step."""
    gaps, is_bit = policy.logits / np.float64(policy.temperature), policy.layout.family.is_bit
    gaps = np.stack([gaps, np.zeros_like(gaps)], -1) if is_bit else gaps
    gaps = np.maximum(gaps - gaps.max(-1, keepdims=True), -NEGLIGIBLE_GAP)
    masses, allowed = np.exp(gaps), (is_bit | (gaps > -NEGLIGIBLE_GAP)).sum(-1)
    totals = masses.sum(-1)
    entropy = np.log(totals) - (masses * gaps).sum(-1) / totals
    return entropy.sum() / policy.problems, np.log(allowed).sum() / policy.problems


def _of_others(policy: Policy) -> tuple[float, float]:
    """Without a closed form, the entropy is measured on fixed draws. An unbounded variable has no
    most, and is measured against one bit."""
    layout, problems = policy.layout, slice(0, policy.problems)
    distribution = open_distribution(policy, problems, CPU)
    if layout.has_entropy:
        entropy = distribution.entropy().value
    else:
        draws = min(_MOST_DRAWS, 1 + _MOST_VALUES // policy.logits.size)
        noise = Noise(Chunk(problems, 0, 1, [Block(0, 0, problems, 1)]), 0, CPU)
        entropy = -distribution.log_prob(distribution.sample(noise, draws))
    most = np.log(np.nan_to_num(policy.allowed_counts(), posinf=2)).sum(1)
    if layout.family.is_subset:
        most = np.minimum(most, np.log(policy.supports()))
    return float(entropy.mean()), most.mean()
