"""AR, ARS and ARSM (Yin, Yue and Zhou 2019): Dirichlet draws, and swaps of two of them.

Categories are taken by rank, likeliest first, so that each variable's allowed ones lead. A variable
with fewer than a swap needs sits that swap out.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.estimators.parts.rows import by_replicate
from gradmill_engine.interface import Context, Feedback, Findings, Rows
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import SampleMean


class _Ranks:
    """Each variable's first `width` ranks. `order` and `allowed` are [B, 1, D, width]."""

    def __init__(self, context: Context, width: int) -> None:
        self.categorical = context.choices.categorical
        order = self.categorical.by_probability[..., :width]
        self.order = order[:, None]
        self.allowed = self.categorical.allowed.gather(2, order)[:, None]

    @property
    def sizes(self) -> Tensor:
        return self.allowed.sum(-1, keepdim=True, dtype=torch.float64)


def ask_ar(context: Context, noise: Noise) -> Rows:
    ranks = _Ranks(context, context.distribution.layout.categories)
    no_swaps = torch.empty(2, 0, dtype=torch.int64, device=ranks.order.device)
    return _ask_with_swaps(context, noise, ranks, no_swaps)


def tell_ar(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """AR, augment-REINFORCE.

        ρ ~ Dirichlet(1, ..., 1),  x = argmin (log ρ - θ),  g_c = f(x) (1 - K ρ_c)

    K counts a variable's allowed categories. It is the ground that `ars` and `arsm` build on; alone
    it has no baseline, and more variance than `reinforce`.

    Bias: none.
    Cost: 1 evaluation a replicate.
    Shapes: logits [B, D] or [B, D, K], rows [B, R, D].

    >>> client.estimate([0, 0, 0], table=[0, 3, 15], estimator="ar", samples=16384).gradient.round()
    array([-2., -1.,  3.])
    """
    ranks = _Ranks(context, context.distribution.layout.categories)
    terms = feedback.rewards[..., None, None] * (1 - ranks.sizes * rows.memo["shares"])
    # Every entry, however rare its category, gets the whole reward times an exponential draw.
    allowed = context.choices.from_categorical(ranks.categorical.allowed * (ranks.sizes[:, 0] > 1))
    largest = {"unseen_reward": feedback.rewards.abs().amax(1), "sensitivity": allowed.double()}
    return Findings(SampleMean.of(_gradients(context, ranks, terms), largest=largest))


def ask_ars(context: Context, noise: Noise) -> Rows:
    others = torch.arange(1, context.plan.rows, device=context.distribution.device)
    swaps = torch.stack([torch.zeros_like(others), others])
    return _ask_with_swaps(context, noise, _Ranks(context, context.plan.rows), swaps)


def tell_ars(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """ARS, augment-REINFORCE-swap.

        g_c = (F_cj - mean_c F_cj) (1 - K ρ_j)

    F_cj is the reward after ρ_c and ρ_j of `ar` have changed places in every variable. The paper
    picks the reference j at random; here it is each variable's likeliest category.

    Bias: none.
    Cost: K evaluations a replicate, for the most allowed categories of any variable. A
    deterministic callback is asked once for the many swaps that give the same outcome.
    Shapes: logits [B, D] or [B, D, K], rows [B, KR, D].

    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator="ars", samples=16384)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    ranks = _Ranks(context, context.plan.rows)
    factors = 1 - ranks.sizes * rows.memo["shares"][..., :1]
    terms = _gains(context, feedback)[:, :, None] * factors
    return Findings(SampleMean.of(_gradients(context, ranks, terms)))


def ask_arsm(context: Context, noise: Noise) -> Rows:
    return _ask_with_swaps(context, noise, *_every_swap(context))


def tell_arsm(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """ARSM, augment-REINFORCE-swap-merge: `ars` averaged over its references.

        g_c = Σ_j (F_cj - mean_c F_cj) (1 / K - ρ_j)

    Bias: none.
    Cost: 1 + K (K - 1) / 2 evaluations a replicate, for the most allowed categories of any
    variable. A deterministic callback is asked once for the many swaps that give the same outcome.
    Shapes: logits [B, D] or [B, D, K], rows [B, (1 + K (K - 1) / 2) R, D].

    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator="arsm", samples=16384)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    ranks, (low, high) = _every_swap(context)
    gains, width = _gains(context, feedback)[..., 1:], ranks.order.shape[-1]
    table = gains.new_zeros(*gains.shape[:2], width, width)
    table[:, :, low, high] = gains
    factors = (1 / ranks.sizes - rows.memo["shares"]) * ranks.allowed
    return Findings(SampleMean.of(_gradients(context, ranks, factors @ (table + table.mT))))


def _every_swap(context: Context) -> tuple[_Ranks, Tensor]:
    width = (1 + math.isqrt(8 * context.plan.rows - 7)) // 2
    swaps = torch.triu_indices(width, width, 1, device=context.distribution.device)
    return _Ranks(context, width), swaps


def _ask_with_swaps(context: Context, noise: Noise, ranks: _Ranks, swaps: Tensor) -> Rows:
    """For each replicate, the draw and then its outcome under each pair of ranks in `swaps`,
    [2, S] with the smaller first. Every one of them follows the policy."""
    logits = ranks.categorical.logits[:, None].gather(3, ranks.order)
    waits = noise.exponential(*ranks.order.shape[2:])
    log_waits = waits.log()
    # A swap moves two keys, so the best of the others is among the three best.
    best, holders = pad(log_waits - logits, (0, 2), value=torch.inf).topk(3, largest=False)
    low, high = swaps
    key, winner = best[..., 2:], holders[..., 2:]
    for place in (slice(1, 2), slice(0, 1)):
        stays = (holders[..., place] != low) & (holders[..., place] != high)
        key = torch.where(stays, best[..., place], key)
        winner = torch.where(stays, holders[..., place], winner)
    for rank, other in ((low, high), (high, low)):
        swapped = log_waits[..., other] - logits[..., rank]
        key, winner = torch.minimum(swapped, key), torch.where(swapped < key, rank, winner)
    possible, draw = ranks.allowed[..., high], holders[..., :1]
    winners = torch.cat([draw, torch.where(possible, winner, draw)], 3)
    samples = ranks.order.expand_as(waits).gather(3, winners).mT
    live = pad(possible.any(2), (1, 0), value=True).expand(samples.shape[:3])
    weights = live / (live.sum(2, keepdim=True, dtype=torch.float64) * context.plan.replicates)
    waits = waits.mul_(ranks.allowed)
    return Rows(
        context.choices.as_samples(samples.flatten(1, 2)),
        weights.flatten(1),
        live=live.flatten(1),
        memo={"shares": waits.div_(waits.sum(-1, keepdim=True))},
    )


def _gains(context: Context, feedback: Feedback) -> Tensor:
    """[B, R, rows]: each reward less that of its replicate's draw."""
    rewards = by_replicate(context, feedback.rewards)
    return rewards - rewards[..., :1]


def _gradients(context: Context, ranks: _Ranks, terms: Tensor) -> Tensor:
    """From terms [B, R, D, width]. Each variable's mean over its allowed ranks is taken off."""
    terms = terms * ranks.allowed
    terms = (terms - terms.sum(-1, keepdim=True) / ranks.sizes) * ranks.allowed
    gradients = terms.new_zeros(*terms.shape[:3], ranks.categorical.allowed.shape[-1])
    gradients.scatter_(3, ranks.order.expand_as(terms), terms)
    return context.choices.from_categorical(gradients)
