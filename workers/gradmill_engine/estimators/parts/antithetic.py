"""Pairs of Bernoulli draws that are made from u and 1 - u."""

import torch
from torch import Tensor

from gradmill_engine.distributions import Bernoulli


def draw_pairs(bernoulli: Bernoulli, uniform: Tensor) -> Tensor:
    """[B, R, 2, D], from uniforms [B, R, D]."""
    pair = [uniform > bernoulli.complements[:, None], uniform < bernoulli.probs[:, None]]
    return torch.stack(pair, 2).double()


def disarm_gradients(bernoulli: Bernoulli, samples: Tensor, rewards: Tensor) -> Tensor:
    """[B, R, D], from the first two rows of samples [B, R, M, D] and rewards [B, R, M]."""
    gaps = rewards[:, :, 0] - rewards[:, :, 1]
    scale = bernoulli.logits.abs().sigmoid()[:, None] / 2
    return gaps[..., None] * (samples[:, :, 0] - samples[:, :, 1]) * scale
