"""LAX, RELAX and REBAR: learned control variates c, differentiated along the noise behind a draw.

In LAX and RELAX, c is a linear function plus one small hidden layer, and never calls the reward.
Its size is bounded, since its weights travel with every request: large problems get fewer hidden
units, then none, and at last features share their linear weights.
"""

import math

import torch
from torch import Tensor

from gradmill_engine.distributions import Reals
from gradmill_engine.distributions.base import per_entry
from gradmill_engine.estimators.parts.rows import by_replicate, draw_groups, weigh_first_row
from gradmill_engine.estimators.parts.training import apply_control, learner, temperature
from gradmill_engine.interface import Context, Feedback, Findings, Rows
from gradmill_engine.randomness import Noise
from gradmill_protocol.catalog.costs import HIDDEN_UNITS
from gradmill_protocol.work.layout import Layout

_MOST_LINEAR_WEIGHTS = 2**13
_MOST_HIDDEN_WEIGHTS = 2**11


def ask_lax(context: Context, noise: Noise) -> Rows:
    if isinstance(context.distribution, Reals):
        return draw_groups(context, noise)
    keys = context.choices.draw_keys(noise)
    return Rows(context.choices.harden(keys), 1 / context.plan.replicates, memo={"keys": keys})


def tell_lax(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """LAX, and DLAX for discrete variables: a learned surrogate c, whose pathwise gradient makes up
    for taking it off the reward (Grathwohl et al. 2017, arXiv:1711.00123).

        g = (f(x) - b) score(x) - c(z) score(z) + ∂c(z)/∂θ

    For real variables z is x, and c is a small network of the standardised score. For discrete ones
    z are the keys whose argmax is x, and c is that of `relax`, which does better with it. With
    `state`, c, τ and the baseline b are trained to lower the variance. c starts at 0, so without
    `state` it takes none off.

    Bias: none, since what was learned is fixed before the draw.
    Cost: 1 evaluation a replicate.
    Shapes: logits [B, *E], rows [B, R, D].

    >>> request = {"logits": [3.0, 0.0], "distribution": "normal", "state": RunState()}
    >>> request |= {"reward": lambda z: z**2, "estimator": "lax"}
    >>> variances = [client.estimate(**request).diagnostics.variance for _ in range(30)]
    >>> variances[-1] < variances[0] / 4
    True
    """
    assert rows.samples is not None
    distribution, learned, samples = context.distribution, context.learned, rows.samples
    scores = distribution.score(samples)

    def control(tau: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(distribution, Reals):
            inner_scores = scores
            values, paths = _at_reals(distribution, weights, samples, scores)
        else:
            inner_scores = context.choices.score_of_keys(rows.memo["keys"])
            values, paths = _at_keys(context, weights, rows.memo["keys"], tau)
        levels = values * learned["spread"]
        centred = per_entry(levels - learned["level"], scores)
        return paths * learned["spread"] - centred * inner_scores, levels

    return apply_control(context, feedback.rewards, scores, control, 1.0)


def _at_reals(
    reals: Reals, weights: Tensor, samples: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """c and ∂c/∂θ. The parameters that standardise its input are constants of c."""
    scale = reals.score_scale[:, None] * math.sqrt(reals.layout.parameters)
    values, slopes = _network(weights, (scores / scale).flatten(2))
    # These two are multiplied first: near 0, one is huge for a gamma sample and the other tiny.
    moves = reals.score_slope(samples)[..., None] * reals.velocity(samples)[..., None, :]
    return values, torch.sum((slopes.view_as(scores) / scale)[..., None] * moves, -2)


def ask_relax(context: Context, noise: Noise) -> Rows:
    """Draws, with their own keys and with fresh keys that give the same."""
    keys = context.choices.draw_keys(noise)
    samples = context.choices.harden(keys)
    given, sensitivity = context.choices.keys_given(samples, noise, 1)
    memo = {"keys": torch.stack([keys, given[:, :, 0]], 2), "sensitivity": sensitivity[:, :, 0]}
    return Rows(samples, 1 / context.plan.replicates, memo=memo)


def tell_relax(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """RELAX: a learned surrogate c of the keys behind a draw (Grathwohl et al. 2017,
    arXiv:1711.00123).

        g = (f(x) - b - c(z̃)) score(x) + ∂c(z)/∂θ - ∂c(z̃)/∂θ

    x is the argmax of the keys z, and z̃ are fresh keys with the same argmax. Here c is a small
    network of softmax(z / τ) that never calls the reward, so values are enough. With `state`, c, τ
    and the baseline b are trained to lower the variance. c starts at 0, so without `state` it takes
    none off.

    Bias: none, since what was learned is fixed before the draw.
    Cost: 1 evaluation a replicate.
    Shapes: logits [B, *E], rows [B, R, D], keys [B, R, 2, *E].

    >>> request = {"logits": [0, 0, 0], "table": [0, 3, 15], "state": RunState()}
    >>> request |= {"estimator": "relax"}
    >>> variances = [client.estimate(**request).diagnostics.variance for _ in range(30)]
    >>> variances[-1] < variances[0] / 2
    True
    """
    assert rows.samples is not None
    scores, learned = context.distribution.score(rows.samples), context.learned

    def control(tau: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        keys = rows.memo["keys"].flatten(1, 2)
        values, slopes = (
            by_replicate(context, part * learned["spread"])
            for part in _at_keys(context, weights, keys, tau)
        )
        levels = values[:, :, 1]
        return _coupled(context, rows, scores, levels - learned["level"], slopes), levels

    return apply_control(context, feedback.rewards, scores, control, 1.0)


def ask_rebar(context: Context, noise: Noise) -> Rows:
    rows = ask_relax(context, noise)
    assert rows.samples is not None
    soft = context.choices.soften(rows.memo["keys"] / temperature(context.learned["weights"]))
    points = torch.cat([context.choices.corners(rows.samples)[:, :, None], soft], 2)
    rows.weights, rows.points = weigh_first_row(context, points), points.flatten(1, 2)
    return rows


def tell_rebar(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """REBAR: the relaxed reward as the surrogate of `relax` (Tucker et al. 2017, arXiv:1703.07370).

        g = (f(x) - b - c(z̃)) score(x) + ∂c(z)/∂θ - ∂c(z̃)/∂θ,  c(z) = η f(softmax(z / τ))

    η starts at 1, and τ at `tau`. With `state`, both are trained to lower the variance, as is the
    baseline b; `details` gives η as `gain`. The paper's derivative by τ needs the reward's Hessian,
    which no callback sends, so here the reward counts as linear around each point. That can only
    make τ a little less good.

    Bias: none, since what was learned is fixed before the draw.
    Cost: 3 evaluations a replicate. The gradients of the two relaxed ones are used.
    Shapes: logits [B, *E], points [B, 3R, *E]: the draw, then z and z̃ softened.

    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator="rebar", samples=8192)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    assert rows.samples is not None
    learned = context.learned
    scores = context.distribution.score(rows.samples)
    rewards = by_replicate(context, feedback.rewards)
    slopes = by_replicate(context, feedback.gradients)[:, :, 1:]

    def control(tau: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        soft = context.choices.soften(rows.memo["keys"] * tau.reciprocal())
        # This is 0, and carries the derivative of the relaxed reward by τ.
        moved = ((soft - soft.detach()) * slopes)[:, :, 1].flatten(2).sum(2)
        levels = rewards[:, :, 2] - learned["level"] + moved
        by_keys = context.choices.pull_back(soft, slopes) / tau
        return _coupled(context, rows, scores, levels, by_keys), rewards[:, :, 2]

    return apply_control(context, rewards[:, :, 0], scores, control, learned["gains"][0])


def _coupled(
    context: Context, rows: Rows, scores: Tensor, levels: Tensor, slopes: Tensor
) -> Tensor:
    """∂c(z)/∂θ - ∂c(z̃)/∂θ - c(z̃) score, whose mean is 0 for any c. `levels` [B, R] is c(z̃), and
    `slopes` [B, R, 2, *E] is the derivative of c by each of the coupled keys."""
    paths = slopes[:, :, 0] - slopes[:, :, 1] * rows.memo["sensitivity"]
    return context.choices.through_normalising(paths) - per_entry(levels, scores) * scores


def _network(weights: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The value at features [..., P], whose length is about 1, and the slope there."""
    count = features.shape[-1]
    linear, outer, biases, inner = weights.split(_sizes(count))
    linear, inner = linear.repeat(-(-count // len(linear)))[:count], inner.view(len(outer), count)
    outer = outer / HIDDEN_UNITS**0.5
    hidden = torch.tanh(features @ inner.T + biases)
    values = features @ linear + (hidden - biases.tanh()) @ outer
    return values, linear + ((1 - hidden.square()) * outer) @ inner


def _at_keys(context: Context, weights: Tensor, keys: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """The value at softmax(keys / τ) and its slope by the keys, for keys [B, N, *E]."""
    distribution = context.choices
    points = distribution.soften(keys * tau.reciprocal())
    # A reward's spread and this length shrink together as a policy grows certain, so weights that
    # were right stay right. The 1 is for relaxed points, which stray even then.
    length = (distribution.unseen_mass.flatten(1).sum(1) + 1).sqrt()[:, None, None]
    values, slopes = _network(weights, (points - distribution.probs[:, None]).flatten(2) / length)
    return values, distribution.pull_back(points, (slopes / (length * tau)).view_as(points))


def _sizes(features: int) -> list[int]:
    units = min(HIDDEN_UNITS, _MOST_HIDDEN_WEIGHTS // features)
    return [min(features, _MOST_LINEAR_WEIGHTS), units, units, units * features]


def _initial_weights(layout: Layout) -> Tensor:
    """The output starts at 0. The hidden layer is the same random one in every run."""
    linear, outer, biases, inner = _sizes(layout.parameters)
    hidden = torch.randn(biases + inner, generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.zeros(linear + outer), hidden * math.sqrt(0.5)])


# With a gain of at most 1, a surrogate that does harm is turned down while it goes on training.
NETWORK = learner([1.0], _initial_weights, gain_range=(0.0, 1.0))
GAIN_AND_TAU = learner([1.0], lambda _: torch.zeros(0))
