"""Unbiased estimators whose control variates are made from the reward's own gradients."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradmill_engine.estimators.parts.rows import by_replicate, leave_one_out
from gradmill_engine.estimators.parts.training import apply_gains, learner
from gradmill_engine.interface import Context, Feedback, Findings, Rows, Summary, Tensors
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import Covariance

_FUNCTIONS = 4


def ask_muprop(context: Context, noise: Noise) -> Rows:
    distribution = context.choices
    samples = distribution.sample(noise)
    points = torch.cat([distribution.probs[:, None], distribution.corners(samples)], 1)
    weights = points.new_full(points.shape[:2], 1 / context.plan.replicates)
    weights[:, 0] = 0.0
    return Rows(samples, weights, points)


def tell_muprop(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """MuProp: the reward's tangent plane at the mean, as a control variate (Gu et al. 2015).

        g = (r(y) - b) score(y) + J(p) ∇f(p),  r(y) = f(y) - f(p) - ⟨∇f(p), y - p⟩

    b is the mean of r at the other draws, as in `rloo`, or 0 if there are none. Without it, the
    reward's curvature would be an offset of every r.

    Bias: none, whatever the callback says at p.
    Cost: 1 evaluation a replicate, and 1 at p that they share. Only that one's gradient is used.
    Shapes: logits [B, *E], points [B, 1 + R, *E], with p first.

    >>> client.estimate([0, 0, 0], table=[0, 3, 15], estimator="muprop").gradient.round(9)
    array([-2., -1.,  3.])
    """
    assert rows.samples is not None and rows.points is not None and feedback.gradients is not None
    slope, offsets = feedback.gradients[:, :1], rows.points[:, 1:] - rows.points[:, :1]
    rises = (offsets.flatten(2) @ slope.flatten(2).mT)[..., 0]
    residuals = feedback.rewards[:, 1:] - feedback.rewards[:, :1] - rises
    tangent = context.choices.through_mean(slope)[:, 0]
    if context.plan.replicates == 1:
        alone = context.distribution.weighted_score(rows.samples, residuals)
        return Findings(Summary(alone + tangent, None))
    covariance = Covariance.of(context.distribution, rows.samples, residuals, whole=False)
    return Findings(replace(covariance, constant=tangent))


def tell_double_cv(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """Double control variates (Titsias and Shi 2022, arXiv:2111.05300).

        g = Σ_i (w_i - mean w) (x_i - p) / (k - 1) - α p (1 - p) mean ∇f
        w_i = f_i + α ⟨γ_i, x_i - p⟩

    γ_i is the mean gradient at the other draws of a group of `k`. α starts at 0, where this is RLOO
    within each group. With `state` it is fitted by least squares, not by the paper's gradient
    steps, and `details` gives it as `gain`.

    Bias: none, since α is fixed before the draw.
    Cost: `k` evaluations a replicate, with their gradients.
    Shapes: logits [B, D], points [B, kR, D].

    >>> bits = {"logits": [0.0] * 9, "distribution": "bernoulli", "table": [[0, 4]] * 9}
    >>> bits |= {"estimator": "double_cv", "state": RunState()}
    >>> [round(client.estimate(**bits).diagnostics.details["gain"]) for _ in range(3)]
    [0, 0, -1]
    """
    bernoulli = context.bits
    scores = bernoulli.score(by_replicate(context, rows.samples))
    rewards = by_replicate(context, feedback.rewards)
    slopes = by_replicate(context, feedback.gradients)
    others = (slopes.sum(2, keepdim=True) - slopes) / (context.plan.rows - 1)
    expected = (bernoulli.probs * bernoulli.complements)[:, None] * slopes.mean(2)
    term = leave_one_out((others * scores).sum(3), scores) - expected
    return apply_gains(context, rewards, leave_one_out(rewards, scores), term[None])


def tell_rodeo(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """RODEO: RLOO with control variates from a discrete Stein operator (Shi et al. 2022,
    arXiv:2202.09497).

        (A h)(x) = mean_d r_d (h(x with bit d flipped) - h(x)),  r_d = |x_d - p_d|
        g = mean_i [(f_i - mean_{j≠i} (f_j + (A h_j)(x_j))) score(x_i) + (A (h*_i score))(x_i)]

    h_i(x) is the mean, over the other draws j of a group of `k`, of H(f_j, ⟨∇f(x_j), x - x_j⟩), and
    h* likewise comes from H*. The paper trains networks for H and H*. Here each is a sum of four
    fixed functions, whose weights start at 0 and, with `state`, are fitted by least squares. That
    copes with the operator's factor of 1 / D, which gradient steps are slow to undo.

    Bias: none, since H and H* are fixed before the draw.
    Cost: `k` evaluations a replicate, with their gradients. Flipped points go through H only.
    Shapes: logits [B, D], points [B, kR, D].

    >>> bits = {"logits": [0.0] * 9, "distribution": "bernoulli", "table": [[0, 4]] * 9}
    >>> bits |= {"estimator": "rodeo", "state": RunState()}
    >>> variances = [client.estimate(**bits).diagnostics.variance for _ in range(9)]
    >>> variances[-1] < variances[0] / 2
    True
    """
    samples, rewards = by_replicate(context, rows.samples), by_replicate(context, feedback.rewards)
    slopes, scores = by_replicate(context, feedback.gradients), context.distribution.score(samples)
    k, variables = samples.shape[2:]
    # Axes i, j and d: the rise from draw j to draw i with bit d flipped, and last with none.
    rises = samples @ slopes.mT - (samples * slopes).sum(3)[:, :, None]
    steps = torch.nn.functional.pad((1 - 2 * samples)[:, :, :, None] * slopes[:, :, None], (0, 1))
    others = (1 - torch.eye(k, dtype=torch.float64, device=samples.device))[:, None] / (k - 1)
    terms = []
    for function in _basis(context.learned, steps.add_(rises[..., None]), rewards):
        h = (function * others.mT).sum(3)
        flipped, here = h[..., :-1], h[..., -1:]
        operated = (scores.abs() * (flipped - here)).mean(3, keepdim=True)
        in_baselines = (operated - operated.sum(2, keepdim=True)) / (k - 1)
        # The product rule: A (h score) = score (A h - h(flipped) / D).
        in_products = operated - flipped / variables
        terms += [(in_baselines * scores).mean(2), (in_products * scores).mean(2)]
    return apply_gains(context, rewards, leave_one_out(rewards, scores), torch.stack(terms))


def _basis(learned: Tensors, rises: Tensor, rewards: Tensor) -> Iterator[Tensor]:
    """All in the reward's units. The factors are bounded, so a stale scale does little harm."""
    spread = learned["spread"].clamp(min=1e-150)
    offsets = (rewards - learned["centre"])[:, :, None, :, None]
    yield rises
    yield offsets.expand_as(rises)
    yield rises * torch.tanh(rises / spread)
    yield rises * torch.tanh(offsets / spread)


ONE_GAIN = learner([0.0])
BASIS_GAINS = learner([0.0] * 2 * _FUNCTIONS)
