"""Laying out rows by replicate, and reading them back."""

import torch
from torch import Tensor

from gradmill_engine.interface import Context, Rows
from gradmill_engine.randomness import Noise


def draw_groups(context: Context, noise: Noise) -> Rows:
    """Independent draws, as many in each replicate as the plan has rows."""
    plan = context.plan
    return Rows(context.distribution.sample(noise, plan.rows), 1 / (plan.rows * plan.replicates))


def draw_corners(context: Context, noise: Noise) -> Rows:
    """Independent draws, as points at which the reward's gradient is due."""
    rows = draw_groups(context, noise)
    assert rows.samples is not None
    rows.points = context.choices.corners(rows.samples)
    return rows


def by_replicate(context: Context, rows: Tensor | None) -> Tensor:
    """[B, N, ...] as [B, R, rows of a replicate, ...]."""
    assert rows is not None
    return torch.unflatten(rows, 1, (context.replicates, -1))


def weigh_first_row(context: Context, like: Tensor) -> Tensor:
    """Weights for replicates [B, R, M, ...] in which only the first row is a plain draw."""
    weights = torch.zeros(like.shape[:3], dtype=torch.float64, device=like.device)
    weights[:, :, 0] = 1 / context.plan.replicates
    return weights.flatten(1)


def leave_one_out(rewards: Tensor, scores: Tensor) -> Tensor:
    """RLOO within each group: [B, R, D], from rewards [B, R, k] and scores [B, R, k, D]."""
    # Taking off one reward first makes equal rewards cancel exactly.
    rewards = rewards - rewards[..., :1]
    centred = rewards - rewards.mean(2, keepdim=True)
    return (centred[:, :, None] @ scores)[:, :, 0] / (rewards.shape[2] - 1)
