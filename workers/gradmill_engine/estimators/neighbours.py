"""Estimators that evaluate a draw and its neighbours, which each differ from it in one variable."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions import Bernoulli, Categorical
from gradmill_engine.estimators import pathwise
from gradmill_engine.estimators.parts.rows import by_replicate, weigh_first_row
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, Rows
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import SampleMean
from gradmill_protocol.work.estimates import Estimate

# A category is rare below 1/32 of the likeliest, which keeps |w| under 32.
_RARE_GAP = math.log(32)


def ask_ram(context: Context, noise: Noise) -> Rows:
    distribution = context.choices
    categorical = distribution.categorical
    draws = categorical.sample(noise)
    _, replicates, variables = draws.shape
    moved, targets, live = (
        part[:, None].expand(-1, replicates, -1)
        for part in _moves_off_the_mode(categorical, context.plan.rows - 1)
    )
    # A draw that is already at a move's target moves to the mode instead. So does padding, whose
    # target may lie outside a table.
    mode = categorical.mode[:, None].expand_as(draws)
    targets = torch.where(
        live & (draws.gather(2, moved) != targets), targets, mode.gather(2, moved)
    )
    samples = draws[:, :, None].repeat(1, 1, context.plan.rows, 1)
    samples[:, :, 1:].scatter_(3, moved[..., None], targets[..., None])
    entries = moved * categorical.probs.shape[-1] + targets
    # Averaging each variable's local expectation estimates the expected reward too.
    moved_probs = categorical.probs.flatten(1).gather(1, entries.flatten(1)).view_as(entries) * live
    staying = categorical.lookup(categorical.probs, draws).sum(2, keepdim=True)
    weights = torch.cat([staying, moved_probs], 2) / (variables * context.plan.replicates)
    return Rows(
        distribution.as_samples(samples.flatten(1, 2)),
        weights.flatten(1),
        live=pad(live, (1, 0), value=True).flatten(1),
        memo={"entries": entries},
    )


def tell_ram(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """RAM, or local expectation (Tokui and Sato 2017; Titsias and Lázaro-Gredilla 2015).

        g_d = J(p_d) F_d,  F_dk = f(x with variable d set to k),  J(p) v = p (v - ⟨p, v⟩)

    Bias: none, and no variance either for a reward that is a sum over the variables.
    Cost: the draw and each of its allowed neighbours, so 1 + D (K - 1) evaluations a replicate.
    Shapes: logits [B, D] or [B, D, K], rows [B, (1 + D (K - 1)) R, D].

    >>> client.estimate([0, 0, 0], table=[0, 3, 15], estimator="ram").gradient.round(9)
    array([-2., -1.,  3.])
    """
    distribution = context.choices
    categorical = distribution.categorical
    gains = _gains(context, rows, feedback)
    slopes = gains.new_zeros(*gains.shape[:2], categorical.probs[0].numel())
    slopes = slopes.scatter_add_(2, rows.memo["entries"], gains)
    gradients = categorical.through_mean(slopes.unflatten(2, categorical.probs.shape[1:]))
    largest = {"sensitivity": distribution.unseen_mass}
    return Findings(SampleMean.of(distribution.from_categorical(gradients), largest=largest))


def _moves_off_the_mode(categorical: Categorical, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each problem's (variable, category) pairs, padded to [B, count], and which are real."""
    movable = categorical.allowed.scatter(2, categorical.mode[..., None], False).flatten(1)
    live, entries = movable.sort(dim=1, descending=True, stable=True)
    categories = categorical.allowed.shape[-1]
    return entries[:, :count] // categories, entries[:, :count] % categories, live[:, :count]


def ask_go(context: Context, noise: Noise) -> Rows:
    distribution = context.distribution
    draws = distribution.sample(noise)
    if isinstance(distribution, Categorical):
        stepped = _Chain(distribution).step(draws)
    else:
        top = 1 if isinstance(distribution, Bernoulli) else context.counts.top
        stepped = (draws + 1).clamp_(max=top)
    samples = draws[:, :, None].repeat(1, 1, context.plan.rows, 1)
    samples.diagonal(-1, 2, 3).copy_(stepped)
    live = pad(stepped != draws, (1, 0), value=True).flatten(1)
    return Rows(samples.flatten(1, 2), weigh_first_row(context, samples), live=live)


def tell_go(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """The GO gradient (Cong et al. 2019, arXiv:1901.06020).

        g_d = w(x_d) (f(x with variable d one step up) - f(x)),  w = -(∂CDF/∂θ) / mass

    For normal and gamma variables the step becomes the reward's derivative, and GO is `pathwise`.

    Categories step in the order of their indices, which suits a reward that is smooth in the index.
    Unlike the paper, the rare ones are moved to the end, likeliest first. Left in place, one that
    is never drawn would carry a large share of the gradient, and no error bar would show it.

    Bias: none.
    Cost: up to 1 + D evaluations a replicate; 1, with its gradient, for normal and gamma variables.
    Shapes: logits [B, D] or [B, D, K], rows [B, (1 + D) R, D].

    >>> counts = {"logits": [0.0, 1.0], "distribution": "poisson"}
    >>> client.estimate(**counts, reward=lambda x: x.sum(1), estimator="go").gradient.round(3)
    array([1.   , 2.718])
    """
    distribution = context.distribution
    draws = by_replicate(context, rows.samples)[:, :, 0]
    gains = _gains(context, rows, feedback)
    if isinstance(distribution, Categorical):
        chain = _Chain(distribution)
        # One more draw can move the mean by the largest w, where a score is at most 1.
        largest = {"unseen_draws": context.plan.replicates / chain.largest_flow()}
        return Findings(SampleMean.of(gains[..., None] * chain.flow(draws), largest=largest))
    # A variable that is nearly always at its top may never be stepped, and all its mass go unseen.
    unstepped = distribution.unseen_mass * context.plan.replicates
    if isinstance(distribution, Bernoulli):
        largest = {"sensitivity": unstepped.minimum(distribution.probs)}
        return Findings(SampleMean.of(gains * distribution.probs[:, None], largest=largest))
    flow = context.counts.flow(draws)
    largest = {
        "unseen_reward": pathwise.UNSEEN_STEEPNESS * gains.abs().amax((1, 2)),
        "sensitivity": torch.maximum(flow.abs().amax(1), unstepped.clamp_(max=1)),
    }
    return Findings(SampleMean.of(gains * flow, largest=largest))


def choose_go(estimate: Estimate) -> Estimator:
    return (
        pathwise.ESTIMATOR if estimate.policy.layout.family.is_real else Estimator(ask_go, tell_go)
    )


def _gains(context: Context, rows: Rows, feedback: Feedback) -> Tensor:
    """[B, R, neighbours]: each one's reward less that of its draw, or 0 if it is not live."""
    rewards = by_replicate(context, feedback.rewards)
    return (rewards[..., 1:] - rewards[..., :1]) * by_replicate(context, rows.live)[..., 1:]


class _Chain:
    """Each variable's categories in the order of their steps. Tensors are [B, D, K]."""

    def __init__(self, categorical: Categorical) -> None:
        self.categorical, keys = categorical, categorical.logits.clamp(max=-_RARE_GAP)
        self.order = order = keys.argsort(dim=2, descending=True, stable=True)
        steps = torch.arange(order.shape[2], device=order.device).expand_as(order)
        self.places = torch.empty_like(order).scatter_(2, order, steps)
        probs = categorical.probs.gather(2, order)
        # By category: the mass up to and including it, and the mass after it, over its own.
        self.up_to, self.beyond = (
            torch.where(probs > 0, mass / probs, 0.0).gather(2, self.places)
            for mass in (probs.cumsum(2), pad(probs[..., 1:].flip(2).cumsum(2).flip(2), (0, 1)))
        )

    def step(self, draws: Tensor) -> Tensor:
        last = self.categorical.allowed.sum(2, keepdim=True) - 1
        following = self.order.gather(2, torch.minimum(self.places + 1, last))
        return self.categorical.lookup(following, draws)

    def flow(self, draws: Tensor) -> Tensor:
        """w for each logit: [B, R, D, K]."""
        place, up_to, beyond = (
            self.categorical.lookup(table, draws)[..., None]
            for table in (self.places, self.up_to, self.beyond)
        )
        passed = self.places[:, None] <= place
        return self.categorical.probs[:, None] * torch.where(passed, -beyond, up_to)

    def largest_flow(self) -> Tensor:
        """[B]: a bound on |w| that is at least 1."""
        likeliest = self.categorical.probs.amax(2)
        return (self.beyond.amax(2) * likeliest).amax(1).clamp_(min=1)
