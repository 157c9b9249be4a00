"""Estimators whose draws are negatively correlated, such as a pair made from u and 1 - u."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.distributions.inverse_cdf import invert_cdf
from gradmill_engine.estimators.parts.rows import by_replicate, leave_one_out
from gradmill_engine.interface import Context, Feedback, Findings, Rows
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import SampleMean


def ask_arm(context: Context, noise: Noise) -> Rows:
    uniform = noise.uniform(context.distribution.layout.variables)
    pairs = _draw_pairs(context.bits, uniform).flatten(1, 2)
    return Rows(pairs, 0.5 / context.plan.replicates, memo={"uniform": uniform})


def tell_arm(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """ARM: one antithetic pair for all the bits (Yin and Zhou 2018, arXiv:1807.11143).

        x = [u > 1 - p],  y = [u < p],  g = (f(x) - f(y)) (u - 1/2)

    Bias: none. `disarm` averages u out of it, so it is never worse.
    Cost: 2 evaluations a replicate.
    Shapes: logits [B, D], rows [B, 2R, D].

    >>> bit = {"logits": [0.0], "distribution": "bernoulli", "table": [[0, 4]]}
    >>> client.estimate(**bit, estimator="arm", samples=4096).gradient.round()
    array([1.])
    """
    gaps = feedback.rewards[:, 0::2] - feedback.rewards[:, 1::2]
    gradients = gaps[..., None] * (rows.memo["uniform"] - 0.5)
    # Every entry, however saturated its bit, gets up to half of any gap.
    largest = {"sensitivity": torch.full_like(context.bits.probs, 0.5)}
    return Findings(SampleMean.of(gradients, largest=largest))


def ask_disarm(context: Context, noise: Noise) -> Rows:
    distribution = context.choices
    uniform = noise.uniform(*distribution.layout.engine_shape)
    if isinstance(distribution, Bernoulli):
        pairs = _draw_pairs(distribution, uniform)
    else:
        order, probs, left = _sticks(distribution)
        stops = torch.stack([uniform, 1 - uniform], 2) < (probs / left)[:, :, None]
        stops[..., -1] = True
        first = stops.view(torch.uint8).argmax(-1, keepdim=True)
        pairs = order[:, :, None].expand_as(stops).gather(4, first)[..., 0]
    return Rows(pairs.flatten(1, 2), 0.5 / context.plan.replicates)


def tell_disarm(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """DisARM: ARM with its uniforms averaged out (Dong, Mnih and Tucker 2020, arXiv:2006.10680; for
    categorical variables, their stick-breaking coupling of 2021, arXiv:2106.08056).

        g = δ (x - y) σ(|θ|),  δ = (f(x) - f(y)) / 2,  for an antithetic pair x and y

    A categorical variable is a chain of such bits, rarest category first: bit n stops at category
    n, with probability q = p_n / Σ_{j≥n} p_j. A bit that both draws reach gets the term above, and
    one that only x reaches gets δ (bit - q).

    Bias: none.
    Cost: 2 evaluations a replicate.
    Shapes: logits [B, D] or [B, D, K], rows [B, 2R, D].

    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator="disarm", samples=4096)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    pairs, rewards = by_replicate(context, rows.samples), by_replicate(context, feedback.rewards)
    distribution = context.choices
    if isinstance(distribution, Bernoulli):
        gradients = _pair_gradients(distribution, pairs, rewards)
    else:
        gradients = _stick_gradients(distribution, pairs, rewards)
    return Findings(SampleMean.of(gradients))


def _sticks(categorical: Categorical) -> tuple[Tensor, Tensor, Tensor]:
    """[B, 1, D, K] each: the categories, rarest first; their masses; and the mass from each on."""
    probs = categorical.probs.gather(2, categorical.by_probability)[:, None]
    return categorical.by_probability.flip(2)[:, None], probs.flip(3), probs.cumsum(3).flip(3)


def _stick_gradients(categorical: Categorical, pairs: Tensor, rewards: Tensor) -> Tensor:
    order, probs, left = _sticks(categorical)
    bits = torch.arange(order.shape[-1], device=order.device)
    places = torch.empty_like(order).scatter_(3, order, bits.expand_as(order))[:, 0]
    x, y = categorical.lookup(places, pairs)[..., None].unbind(2)
    stopping = probs / left
    flips = (bits == x).double() - (bits == y).double()
    alone = flips - stopping * ((bits <= x).double() - (bits <= y).double())
    # In this order no bit but the last, which is certain, has q over 1/2.
    terms = torch.where(bits <= torch.minimum(x, y), flips * (1 - stopping), alone)
    terms[..., -1] = 0.0
    passed_on = pad((terms[..., :-1] / left[..., 1:]).cumsum(3), (1, 0))
    gradients = (terms - probs * passed_on).gather(3, places[:, None].expand_as(terms))
    return gradients * ((rewards[..., 0] - rewards[..., 1]) / 2)[..., None, None]


def ask_arms(context: Context, noise: Noise) -> Rows:
    bernoulli = context.bits
    k = context.plan.rows
    waits = noise.exponential(k, bernoulli.layout.variables)
    total = waits.sum(2, keepdim=True)
    # The copula's uniform is (1 - wait / total)^(k - 1); the root is taken of m instead.
    edge = torch.minimum(bernoulli.probs, bernoulli.complements).pow(1 / (k - 1))
    rare = total - waits < total * edge[:, None, None]
    samples = (rare.flatten(1, 2) != (bernoulli.logits > 0)[:, None]).double()
    return Rows(samples, 1 / (k * context.plan.replicates))


def tell_arms(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """ARMS: RLOO on `k` mutually antithetic draws (Dimitriev and Zhou 2021, arXiv:2105.14141).

        g = (1 - m) / (1 - c / m) · Σ_i (f_i - mean f) (x_i - p) / (k - 1)

    Here m = σ(-|θ|) is the chance of a bit's rarer value, and c = max(0, 2 m^(1/(k-1)) - 1)^(k-1)
    the chance that two draws of the Dirichlet copula both take it. c / m is formed without
    dividing, since an ε beside m would bias every bit whose m is near ε.

    Bias: none.
    Cost: `k` evaluations a replicate.
    Shapes: logits [B, D], rows [B, kR, D].

    >>> bit = {"logits": [0.0], "distribution": "bernoulli", "table": [[0, 4]]}
    >>> client.estimate(**bit, estimator={"name": "arms", "k": 8}, samples=4096).gradient.round()
    array([1.])
    """
    bernoulli = context.bits
    others = context.plan.rows - 1
    rarer = torch.minimum(bernoulli.probs, bernoulli.complements)
    rare_again = (2 - rarer.pow(-1 / others)).clamp_(min=0).pow_(others)
    off_mode = by_replicate(context, rows.samples) - bernoulli.mode[:, None, None]
    gradients = leave_one_out(by_replicate(context, feedback.rewards), off_mode)
    correction = (1 - rarer) / (1 - rare_again)
    return Findings(SampleMean.of(gradients * correction[:, None]))


def ask_ugc(context: Context, noise: Noise) -> Rows:
    bernoulli = context.bits
    pairs = _draw_pairs(bernoulli, noise.uniform(bernoulli.layout.variables))
    certain = _nearly_certain(bernoulli)
    flipping, pairing = certain.any(1, keepdim=True), ~certain.all(1, keepdim=True)
    picks = invert_cdf((certain | ~flipping).double()[:, None], noise.uniform(1))
    flipped = pairs[:, :, 0].scatter(2, picks, 1 - pairs[:, :, 0].gather(2, picks))
    samples = torch.cat([pairs, flipped[:, :, None]], 2).flatten(1, 2)
    share = pairing.double() / 2
    weights = torch.cat([1 - share, share, torch.zeros_like(share)], 1) / context.plan.replicates
    live = torch.cat([torch.ones_like(pairing), pairing, flipping], 1)
    return Rows(
        samples, weights.repeat(1, context.replicates), live=live.repeat(1, context.replicates)
    )


def tell_ugc(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """UGC: DisARM, but a single flip for the nearly certain bits (Kunes et al. 2022,
    arXiv:2208.06124).

        g_j = n p (1 - p) (f(x with bit j on) - f(x with bit j off))

    for one j, picked from the n bits with min(p, 1 - p) < 1 / (2D). At that level the two
    estimators have the same second moment for a reward of that bit alone. The paper picks j from
    all D bits and draws x afresh; picking from the n and reusing DisARM's x wastes less.

    Bias: none.
    Cost: 3 evaluations a replicate, or 2 when all the bits are of one kind.
    Shapes: logits [B, D], rows [B, 3R, D].

    >>> bit = {"logits": [3.0], "distribution": "bernoulli", "table": [[0, 4]]}
    >>> client.estimate(**bit, estimator="ugc").gradient.round(4)
    array([0.1807])
    """
    bernoulli = context.bits
    samples, rewards = by_replicate(context, rows.samples), by_replicate(context, feedback.rewards)
    certain = _nearly_certain(bernoulli)
    slopes = (rewards[..., 2] - rewards[..., 0])[..., None] * (samples[:, :, 2] - samples[:, :, 0])
    scale = bernoulli.probs * bernoulli.complements * certain.sum(1, keepdim=True)
    paired = _pair_gradients(bernoulli, samples, rewards)
    gradients = torch.where(certain[:, None], slopes * scale[:, None], paired)
    return Findings(SampleMean.of(gradients))


def _nearly_certain(bernoulli: Bernoulli) -> Tensor:
    # Compared as logits, which every device rounds alike: `tell` must find the same bits.
    return bernoulli.logits.abs() > math.log(2 * bernoulli.layout.variables - 1)


def _draw_pairs(bernoulli: Bernoulli, uniform: Tensor) -> Tensor:
    """[B, R, 2, D], from uniforms [B, R, D]."""
    pair = [uniform > bernoulli.complements[:, None], uniform < bernoulli.probs[:, None]]
    return torch.stack(pair, 2).double()


def _pair_gradients(bernoulli: Bernoulli, samples: Tensor, rewards: Tensor) -> Tensor:
    """[B, R, D], from the first two rows of samples [B, R, M, D] and rewards [B, R, M]."""
    gaps = rewards[:, :, 0] - rewards[:, :, 1]
    scale = bernoulli.logits.abs().sigmoid()[:, None] / 2
    return gaps[..., None] * (samples[:, :, 0] - samples[:, :, 1]) * scale
