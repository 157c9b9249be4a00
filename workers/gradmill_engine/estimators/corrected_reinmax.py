"""ReinMax, with its bias measured by one evaluated flip and taken off.

ReinMax is the trapezoid rule for the change in f across a flip, so its bias is that rule's error.
A flip changes one variable from category j to k, and weighs w = p_j p_k / (p_j + p_k), which for a
bit is p (1 - p). With δ its change in the one-hot point, the gradient is E Σ w δ (f(x + δ) - f(x)).
With γ = ∇f, a draw x, and y = x + δ one of its flips, picked in proportion to weights of sum Z:

    C = ReinMax(x) + Z δ (f(y) - f(x) - ⟨γ(x) + γ(y), δ⟩ / 2)

Only one flip's error is multiplied by Z, and that error is 0 for a quadratic. But where γ misleads,
C is far worse than an estimate V from values alone: RLOO on a replicate's draws or, with one draw,
Z δ (f(y) - f(x)). So with C₁ the same correction of the first-order rule,

    g = V + a (C - K - V) + b (C₁ - C) + c K

K has mean 0. It is what curvature along single variables, as in Σ x², adds to ReinMax: the mean
score times ⟨γ(y) - γ(x), δ⟩ / 4, as the problem's other flips measure it. A replicate's gains are
fitted by least squares to the others in its block of noise, from any of the request's problems, and
to those that a `state` remembers. With none, they are 0. `details` gives a as `gain`.

Bias: none, whatever γ is, since a replicate has no say in its own gains.
Cost: 4 evaluations a replicate, with their gradients, of which one is the flip. A budget of 2 to 7
is one replicate.
Shapes: logits [B, *E], one-hot points [B, R x rows, *E], with each replicate's flip last.

>>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator="corrected_reinmax")
>>> reply.gradient.round()
array([-2., -1.,  3.])
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import TINY
from gradmill_engine.distributions import Bernoulli, Categorical, Choices
from gradmill_engine.distributions.base import per_entry, per_row
from gradmill_engine.distributions.inverse_cdf import invert_cdf
from gradmill_engine.estimators.parts.rows import by_replicate, leave_one_out
from gradmill_engine.interface import (
    Context,
    Estimator,
    Feedback,
    Findings,
    Learner,
    Rows,
    Summary,
    Tensors,
)
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import SampleMean
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import Plan

# Larger replicates have a little less variance, but leave fewer for the gains and the error bar.
_ROWS = 4
# An entry that is due this many flips gets none 2% of the time. Past that, its allowance fades.
_ENOUGH_FLIPS = 4
# Three gains need few replicates, and a short memory follows a reward that changes.
_REMEMBERED = 64
# This share of its terms' squared length is part of a replicate's scale, so none can rule the fit.
_OWN_SHARE = 0.03
# The ridge is this over the cube of the number of other replicates. A few may mislead by chance.
_RIDGE = 8.0
# A replicate's own products are subtracted from a sum. This much more ridge drowns the rounding.
_LEAST_RIDGE = 1e-9


def plan(estimate: Estimate) -> Plan:
    replicates = max(1, estimate.samples // _ROWS)
    rows = estimate.samples // replicates
    return Plan(replicates, rows, rows * estimate.policy.layout.parameters)


def ask(context: Context, noise: Noise) -> Rows:
    distribution, draws = context.choices, context.plan.rows - 1
    samples = _flips_of(distribution).draw(noise, draws).flatten(1, 2)
    points = distribution.corners(distribution.as_samples(samples))
    weights = points.new_full(points.shape[:2], 1 / (draws * context.plan.replicates))
    # A flipped row does not follow the policy.
    weights[:, draws :: draws + 1] = 0.0
    return Rows(samples, weights, points, memo={"blocks": noise.block_numbers()})


def tell(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    flips = _flips_of(context.choices)
    points, slopes = by_replicate(context, rows.points), by_replicate(context, feedback.gradients)
    rewards = by_replicate(context, feedback.rewards)
    # Across each replicate's flip: the rise in f, and two rules for it.
    step, rise = points[:, :, -1] - points[:, :, 0], rewards[..., -1] - rewards[..., 0]
    tangent, far_tangent = ((step * slopes[:, :, row]).flatten(2).sum(2) for row in (0, -1))
    trapezoid = (tangent + far_tangent) / 2

    sums = flips.sum_over(points[:, :, :-1], slopes[:, :, :-1], rewards[..., :-1])
    flip = per_entry(sums.total_weight, step) * step
    values = per_entry(rise, flip) * flip if sums.rloo is None else sums.rloo
    second = sums.reinmax.addcmul(per_entry(rise - trapezoid, flip), flip)
    first = sums.first_order.addcmul(per_entry(rise - tangent, flip), flip)
    own, others = _curvatures((trapezoid - tangent) / 2, rows.memo["blocks"])
    # The gains of other replicates are fitted to these terms, which must not depend on those.
    curved = per_entry(own, flip) * sums.score
    terms = torch.stack([second - curved - values, first - second, curved, values], 2).flatten(3)
    # About the squared length of `values`, if the slopes are right.
    sizes = sums.first_order.flatten(2).square().sum(2) * terms.shape[3]
    gains, lessons = _fit_gains(context, terms, sizes, rows.memo["blocks"])
    gradients = values + (gains[:, :, None] @ terms[:, :, :-1]).view_as(values)
    a, _, c = gains.unbind(2)
    gradients.addcmul_(per_entry((c - a) * (others - own), flip), sums.score)

    extremes = torch.stack([each.amax((1, 2)) for each in (rewards, -rewards)])
    mean = SampleMean.of(
        gradients,
        details={"gain": a.mean(1), "values": values.mean(1)},
        largest={"extremes": extremes},
        finish=partial(_allow_for_unflipped, context),
    )
    return Findings(mean, lessons)


def _curvatures(measured: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """[B, R] each: by a replicate's own flip, and the mean by its problem's other flips in its
    block. Both are 0 where there are no others."""
    groups = blocks + torch.arange(len(blocks), device=blocks.device)[:, None]
    total, count = (
        _sum_of_others(each.flatten(), groups.flatten()).view_as(each)
        for each in (measured, torch.ones_like(measured))
    )
    return measured * (count > 0), total / count.clamp(min=1)


def _allow_for_unflipped(context: Context, summary: Summary, extremes: Tensor) -> Summary:
    """`extremes` [2, B] are the largest reward, and the largest negated reward."""
    count, values = summary.degrees + 1, summary.details.pop("values")
    summary.unseen_draws = draws = count * (context.plan.rows - 1)
    if summary.variance is None and not context.seeded:
        return summary
    # A seeded problem's interval rests on all its seeds' groups. There are about this many.
    seeds = max(4, context.samples // 4) if context.seeded else 1
    mass = context.distribution.unseen_mass
    reach = per_entry(extremes.sum(0) / 2, mass)
    # An entry that was never flipped keeps ReinMax's bias, which no variance shows. V has none,
    # so the gap to V and V's own error bound it. Both are halved, since t doubles them.
    bias = (values - summary.gradient).abs_() + reach * (mass / (seeds * draws)).sqrt_()
    due = seeds * count * mass / per_entry(mass.flatten(1).sum(1), mass)
    unflipped = (_ENOUGH_FLIPS / due).clamp_(max=1).square_() * bias / 2
    share = mass.new_full((len(mass),), 1 / (seeds * draws))
    as_reward = (unflipped / context.distribution.unseen_score(share)).nan_to_num_()
    return replace(summary, unseen_reward=as_reward.hypot(reach))


def _fit_gains(
    context: Context, terms: Tensor, sizes: Tensor, blocks: Tensor
) -> tuple[Tensor, Tensors]:
    """Gains [B, R, 3] and lessons, for `terms` [B, R, 4, P]: the controls, then the estimate.

    Each replicate counts on its own scale, `sizes` [B, R], and one of size 0 does not count.
    """
    products = (terms @ terms.mT).flatten(0, 1)
    sizes, blocks = sizes.flatten(), blocks.flatten()
    scales = sizes + _OWN_SHARE * products.diagonal(0, 1, 2).sum(1)
    counted = (sizes > 0) & scales.isfinite()
    products = torch.where(counted[:, None, None], products / scales[:, None, None], 0.0)
    own = {"products": products, "replicates": counted.double()}
    others, count = (_sum_of_others(own[name], blocks) + context.learned[name] for name in own)
    gram = others[:, :-1, :-1]
    ridge = gram.diagonal(0, 1, 2) * (_RIDGE / count.clamp(min=1) ** 3)[:, None] + _LEAST_RIDGE
    gains = torch.linalg.solve_ex(gram + ridge.diag_embed(), -others[:, :-1, -1:])[0]
    return gains.view(*terms.shape[:2], -1), {name: each.sum(0) for name, each in own.items()}


def _sum_of_others(values: Tensor, groups: Tensor) -> Tensor:
    """For each of `values` [N, ...], the sum of the rest of its group. `groups` [N] is sorted."""
    # Dropped rows may leave gaps in the groups' numbers.
    places = torch.searchsorted(groups, groups)
    return torch.zeros_like(values).index_add_(0, places, values)[places] - values


def _initial(estimate: Estimate) -> Tensors:
    return {"products": torch.zeros(4, 4).double(), "replicates": torch.zeros(()).double()}


def _learn(learned: Tensors, lessons: Tensors, estimate: Estimate) -> Tensors:
    kept = _REMEMBERED / (learned["replicates"] + lessons["replicates"]).clamp(min=_REMEMBERED)
    return {name: kept * (learned[name] + lessons[name]) for name in learned}


def _is_sound(learned: Mapping[str, Array]) -> bool:
    products = learned["products"]
    bounded = np.abs(products).max() <= 2 * _REMEMBERED / _OWN_SHARE
    return bool(bounded and np.linalg.eigvalsh(products + products.T).min() > -_LEAST_RIDGE)


class _FlipSums(NamedTuple):
    """Over all flips of a replicate's M draws, whose points and slopes γ are [B, R, M, *E]."""

    total_weight: Tensor
    """[B, R or 1]: Σ w, for the first draw."""
    first_order: Tensor
    """[B, R, *E], like the next three, and a mean over the draws: Σ w δ ⟨γ, δ⟩."""
    reinmax: Tensor
    score: Tensor
    rloo: Tensor | None
    """None for a single draw."""


@dataclass(frozen=True, slots=True)
class _BitFlips:
    """A replicate's draws are a Latin hypercube: each bit's uniforms lie one in each M-th."""

    bits: Bernoulli

    def draw(self, noise: Noise, draws: int) -> Tensor:
        """[B, R, M + 1, D] in uint8: the draws, and then the first with one bit flipped."""
        bits, variables = self.bits, self.bits.layout.variables
        keys = noise.uniform(draws, variables)
        if draws > 1:
            ranks = sum(keys > keys[:, :, other, None] for other in range(draws))
            keys = noise.uniform(draws, variables).add_(ranks).div_(draws)
        samples = (keys < per_row(bits.rare, 2)).byte() ^ per_row(bits.mode_byte, 2)
        picks, possible = _pick(bits.unseen_mass[:, None], noise.uniform(1))
        flipped = samples[:, :, 0].gather(2, picks) ^ possible.byte()
        return torch.cat([samples, samples[:, :, 0].scatter(2, picks, flipped)[:, :, None]], 2)

    def sum_over(self, points: Tensor, slopes: Tensor, rewards: Tensor) -> _FlipSums:
        weights, draws, rloo = self.bits.unseen_mass[:, None], points.shape[2], None
        scores = self.bits.score(points)
        if draws > 1:
            # This factor undoes the bias of dependent draws exactly. With two, RLOO is then DisARM.
            part = (draws * self.bits.rare[:, None]).frac()
            lost = part * (1 - part) / (draws * draws * weights).clamp(min=TINY)
            rloo = leave_one_out(rewards, scores) * ((draws - 1) / draws / (1 - lost))
        score, reinmax = scores.mean(2), scores.abs().mul_(slopes).mean(2) / 2
        return _FlipSums(weights.sum(2), weights * slopes.mean(2), reinmax, score, rloo)


@dataclass(frozen=True, slots=True)
class _CategoryFlips:
    """The draws are independent: a few strata would do little for many categories."""

    categorical: Categorical

    def draw(self, noise: Noise, draws: int) -> Tensor:
        """[B, R, M + 1, D]: the draws, and then the first with one variable changed."""
        categorical, categories = self.categorical, self.categorical.layout.categories
        samples = torch.unflatten(categorical.sample(noise, draws), 1, (-1, draws))
        first = samples[:, :, 0]
        weights = self._weights(categorical.corners(samples[:, :, :1]))
        picks, possible = _pick(weights.flatten(2), noise.uniform(1))
        variables = picks // categories
        flipped = torch.where(possible, picks % categories, first.gather(2, variables))
        return torch.cat([samples, first.scatter(2, variables, flipped)[:, :, None]], 2)

    def sum_over(self, points: Tensor, slopes: Tensor, rewards: Tensor) -> _FlipSums:
        probs, weights, rloo = per_row(self.categorical.probs, 2), self._weights(points), None
        scores = points - probs
        if points.shape[2] > 1:
            rloo = leave_one_out(rewards, scores.flatten(3)).view_as(points[:, :, 0])
        rises = slopes - _drawn_entry(points, slopes)
        first_order, reinmax = (_along_flips(w * rises, points) for w in (weights, probs / 2))
        return _FlipSums(weights[:, :, 0].sum((2, 3)), first_order, reinmax, scores.mean(2), rloo)

    def _weights(self, points: Tensor) -> Tensor:
        probs = per_row(self.categorical.probs, 2)
        drawn = _drawn_entry(points, probs)
        return (probs / (probs + drawn)).mul_(drawn).mul_(1 - points)


def _flips_of(choices: Choices) -> _BitFlips | _CategoryFlips:
    return _BitFlips(choices) if isinstance(choices, Bernoulli) else _CategoryFlips(choices)


def _pick(weights: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """For weights [B, R or 1, flips]: one flip [B, R, 1] each, and whether any was possible."""
    largest = weights.amax(2, keepdim=True)
    masses = torch.where(largest > 0, weights / largest, 1.0)
    picks = invert_cdf(masses, levels.view(len(levels), -1, masses.shape[1]))
    return picks.reshape(levels.shape), largest > 0


def _drawn_entry(points: Tensor, table: Tensor) -> Tensor:
    return (points * table).sum(-1, keepdim=True)


def _along_flips(amounts: Tensor, points: Tensor) -> Tensor:
    """The mean over the draws of Σ_k amounts_k (e_k - x)."""
    return amounts.addcmul_(points, amounts.sum(-1, keepdim=True), value=-1).mean(2)


ESTIMATOR = Estimator(ask, tell, plan, Learner(_initial, _learn, _is_sound), takes_bytes=True)
