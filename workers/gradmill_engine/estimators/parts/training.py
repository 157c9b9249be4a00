"""Control variates that are trained between requests.

Each learned estimator is g = g₀ + Σ_n gain_n h_n, where g₀ is unbiased and every h_n has a mean of
0, so that no state, however stale, can bias it. The gains come from least squares on recent
requests. Weights inside h, if there are any, follow RMSprop on the squared length of g.

Rewards are centred and scaled by moving averages, and each request's lessons are divided by the
recent squared length of g₀, so training is the same at any offset and scale of the reward.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import TINY
from gradmill_engine.distributions.base import per_entry
from gradmill_engine.interface import Context, Findings, Learner, Tensors
from gradmill_engine.reductions import SampleMean
from gradmill_protocol.catalog.options import LARGEST_TAU, SMALLEST_TAU
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import Layout

InitialWeights: TypeAlias = Callable[[Layout], Tensor]
Control: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From τ and the other weights to h [B, R, *E], and to the surrogate's values [B, R]."""

# A moving average remembers about ten requests, which follows a reward that rises in training.
LEAST_STEP = 0.1
_JUMP_DEVIATIONS = 5
_ENOUGH_TO_SEE_A_JUMP = 8
# The least squares remember about this many replicates, but from 5 to 100 requests.
_REMEMBERED = 500
# Weights are of order 1. A request with fewer replicates than a full batch moves them less.
_LEARNING_RATE = 0.05
_FULL_BATCH = 64
# The rate falls, so that the weights jitter less, but not to 0, since the policy keeps moving.
_BATCHES_TO_HALVE = 60
_SETTLED = 0.4
_SQUARES_STEP = 0.02
# Its square must fit a float32.
_STEEPEST = 1e15


def learner(
    gains: Sequence[float],
    weights: InitialWeights | None = None,
    gain_range: tuple[float, float] = (-math.inf, math.inf),
) -> Learner:
    return Learner(partial(_initial, gains, weights), partial(_learn, gain_range))


def temperature(weights: Tensor) -> Tensor:
    return weights[0].double().exp().clamp(SMALLEST_TAU, LARGEST_TAU)


def apply_gains(context: Context, rewards: Tensor, plain: Tensor, terms: Tensor) -> Findings:
    """From g₀ [B, R, *E] and h [n, B, R, *E]. `rewards` are those of plain draws."""
    learned = context.learned
    gradients = plain + (per_entry(learned["gains"], terms) * terms).sum(0)
    details = {}
    if len(terms) == 1:
        details["gain"] = learned["gains"].expand(len(plain))
    if "weights" in learned and context.distribution.layout.family.is_choice:
        details["tau"] = temperature(learned["weights"]).expand(len(plain))
    findings = Findings(SampleMean.of(gradients, details=details))
    if context.learning:
        offsets, flat = rewards - learned["centre"], terms.flatten(1)
        replicates = plain.shape[0] * plain.shape[1]
        findings.lessons = {
            "count": plain.new_full((), replicates),
            "offset": offsets.mean() * replicates,
            "offset_square": offsets.square().mean() * replicates,
            "power": plain.square().sum(),
            "gram": flat @ flat.T,
            "cross": flat @ plain.flatten(),
        }
    return findings


def apply_control(
    context: Context,
    rewards: Tensor,
    scores: Tensor,
    control: Control,
    trained_gain: Tensor | float,
) -> Findings:
    """For g₀ = (f - moving average) score, and one h, whose weights are trained at that gain."""
    learned = context.learned
    offsets = rewards - learned["centre"]
    plain = per_entry(offsets, scores) * scores
    weights = learned["weights"].double().requires_grad_(context.learning)
    with torch.set_grad_enabled(context.learning):
        term, levels = control(temperature(weights), weights[1:])
    multipliers = offsets - learned["gains"] * (levels.detach() - learned["level"])
    findings = apply_gains(context, rewards, plain, term.detach()[None])
    assert isinstance(findings.moments, SampleMean)
    findings.moments = findings.moments.with_baseline(rewards, multipliers)
    if context.learning:
        pull = (plain + trained_gain * term.detach()) * trained_gain
        findings.lessons["slope"] = torch.autograd.grad(term, weights, pull)[0]
        findings.lessons["level"] = levels.detach().sum()
    return findings


def _initial(gains: Sequence[float], weights: InitialWeights | None, estimate: Estimate) -> Tensors:
    zeros = partial(torch.zeros, dtype=torch.float64)
    learned = {name: zeros(()) for name in ("centre", "spread", "power", "updates", "remembered")}
    learned["gains"] = torch.tensor(gains, dtype=torch.float64)
    learned |= {"gram": zeros(len(gains), len(gains)), "cross": zeros(len(gains))}
    if weights is not None:
        # float32 halves what crosses the wire at each step.
        log_tau = torch.tensor([math.log(estimate.options["tau"])])
        start = torch.cat([log_tau, weights(estimate.policy.layout)]).float()
        learned |= {"level": zeros(()), "weights": start, "squares": torch.zeros_like(start)}
    return learned


def _learn(
    gain_range: tuple[float, float], learned: Tensors, lessons: Tensors, estimate: Estimate
) -> Tensors:
    assert estimate.state is not None
    count = float(lessons["count"])
    means = {name: lesson / count for name, lesson in lessons.items()}
    jumped = count >= _ENOUGH_TO_SEE_A_JUMP and _has_jumped(learned, means)
    step = 1.0 if jumped else max(LEAST_STEP, 1 / (estimate.state.step + 1))
    shift = step * means["offset"]
    variance = (means["offset_square"] - shift * (2 * means["offset"] - shift)).clamp(min=0)
    now = learned | {
        "centre": learned["centre"] + shift,
        "spread": learned["spread"].square().lerp(variance, step).sqrt(),
    }
    if "level" in learned:
        now["level"] = learned["level"].lerp(means["level"], step)
    # Until the rewards have been centred, the lessons are about their offset and nothing else.
    if jumped or not learned["spread"] > 0:
        return now
    now["updates"] = learned["updates"] + 1
    now["power"] = learned["power"].lerp(means["power"], (1 / now["updates"]).clamp(min=LEAST_STEP))
    scaled = {name: mean / now["power"].clamp(min=TINY) for name, mean in means.items()}
    now |= _refit(learned, scaled, count)
    now["gains"] = now["gains"].clamp(*gain_range)
    if "weights" in learned:
        now |= _descend(now, scaled["slope"], count)
    return now


def _has_jumped(learned: Tensors, means: Tensors) -> bool:
    """Whether the rewards lie so far from the average that it had better start again."""
    distance = means["offset"].square()
    variance = torch.maximum(learned["spread"].square(), means["offset_square"] - distance)
    return bool(distance > _JUMP_DEVIATIONS**2 * variance)


def _refit(learned: Tensors, means: Tensors, count: float) -> Tensors:
    kept = min(0.99, max(0.8, 1 - count / _REMEMBERED))
    gram = kept * learned["gram"] + count * means["gram"]
    cross = kept * learned["cross"] + count * means["cross"]
    remembered = kept * learned["remembered"] + count
    sizes = gram.diagonal().clamp(min=TINY).sqrt()
    # A ridge that fades as replicates gather keeps the first few from being fitted exactly.
    ridge = torch.diag(torch.ones_like(cross) * (len(cross) / remembered + 1e-9))
    fitted = torch.linalg.solve_ex(gram / sizes / sizes[:, None] + ridge, -cross / sizes)[0] / sizes
    gains = torch.where(gram.diagonal() > TINY, fitted, learned["gains"])
    return {"gram": gram, "cross": cross, "remembered": remembered, "gains": gains}


def _descend(learned: Tensors, slope: Tensor, count: float) -> Tensors:
    # A plain mean at first, so that the early steps are not too long.
    step = (1 / learned["updates"]).clamp(min=_SQUARES_STEP)
    slope = slope.clamp(-_STEEPEST, _STEEPEST)
    squares = learned["squares"].double().lerp(slope.square(), step)
    batch = min(1, count / _FULL_BATCH)
    settling = (1 / (1 + learned["updates"] * batch / _BATCHES_TO_HALVE)).clamp(min=_SETTLED)
    rate = _LEARNING_RATE * math.sqrt(batch) * settling
    weights = learned["weights"] - rate * slope / (squares.sqrt() + 1e-12)
    weights[0] = temperature(weights).log()
    return {"weights": weights.float(), "squares": squares.float()}
