"""The clipped objective of one minibatch, with its gradient.

Schulman et al. (2017), "Proximal Policy Optimization Algorithms", equation 7, with an exact
entropy bonus and an exact KL penalty.
"""

import numpy as np
import torch

from gradmill_engine.backend.devices import to_host
from gradmill_engine.distributions import open_distribution
from gradmill_engine.rollouts.advantages import defined, normalized, weigh
from gradmill_engine.rollouts.policies import StepChunk, checked, chunks_of, gradient_as_sent
from gradmill_engine.rollouts.scan import Pieces
from gradmill_protocol.validation.ppo import name_step
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.rollouts import Ppo

_FIGURES = ("objective", "log_prob", "clip_fraction", "approx_kl", "entropy", "kl")


def ppo_reply(ppo: Ppo, device: torch.device) -> Pieces[dict[str, object]]:
    policy = ppo.played.policy
    live = np.ones(policy.problems, bool) if ppo.live is None else ppo.live
    count = max(1, int(live.sum()))
    advantages = ppo.advantages.astype(np.float64)
    if ppo.normalize:
        advantages = normalized(advantages[None], live[None])[0]
    gradient = np.empty(policy.logits.shape, policy.logits.dtype)
    figures = {name: np.full(policy.problems, np.nan) for name in _FIGURES}
    for chunk in chunks_of(ppo.played, device):
        slopes, found = _of_chunk(ppo, chunk, advantages[chunk.steps], live[chunk.steps])
        gradient[chunk.steps] = to_host(slopes / (count * policy.temperature))
        for name, values in found.items():
            figures[name][chunk.steps] = np.where(live[chunk.steps], values, 0.0)
        yield
    gradient[~live] = 0
    log_probs = checked(figures.pop("log_prob"), gradient.dtype, "log-probability", name_step)
    terms = checked(figures.pop("objective") / count, np.float64, "objective", name_step)
    return {
        "gradient": gradient_as_sent(ppo.played, gradient, name_step),
        "objective": float(terms.sum()),
        "log_probs": log_probs,
        "diagnostics": {name: defined(values.sum() / count) for name, values in figures.items()},
    }


def _of_chunk(
    ppo: Ppo, chunk: StepChunk, advantages: Array, live: Array
) -> tuple[torch.Tensor, dict[str, Array]]:
    """Each step's gradient with respect to its tempered logits, and its figures."""
    log_probs, distribution = chunk.log_probs(), chunk.distribution
    log_ratios = np.zeros_like(log_probs)
    if ppo.old_log_probs is not None:
        log_ratios = np.where(live, log_probs - ppo.old_log_probs[chunk.steps], 0.0)
    ratios = np.exp(log_ratios)
    plain = weigh(advantages, ratios)
    bounded = ratios.clip(1 - ppo.clip, 1 + (ppo.clip if ppo.clip_high is None else ppo.clip_high))
    clipped = advantages * bounded
    slopes = chunk.weighted_score(np.where(plain <= clipped, plain, 0.0))
    figures = {
        "objective": np.minimum(plain, clipped),
        "log_prob": log_probs,
        "clip_fraction": ratios != bounded,
        "approx_kl": np.expm1(log_ratios) - log_ratios,
    }
    terms = []
    if distribution.layout.has_entropy:
        terms.append(("entropy", distribution.entropy(), ppo.entropy))
    if ppo.reference is not None:
        reference = open_distribution(ppo.reference, chunk.steps, distribution.device)
        terms.append(("kl", distribution.kl(reference), -ppo.kl))
    for name, term, coefficient in terms:
        figures[name] = to_host(term.value)
        if coefficient:
            figures["objective"] += coefficient * figures[name]
            slopes = slopes + coefficient * term.gradient
    return slopes, figures
