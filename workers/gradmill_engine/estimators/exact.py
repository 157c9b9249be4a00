"""Enumeration of every allowed outcome.

    g = Σ_x p(x) (f(x) - f(mode)) score(x)

Outcomes are numbered with the mode first, and each counts as a replicate, so a large support runs
in chunks. A table needs no rows at all: `TableReward.solve` contracts it instead.

Bias: none, and no variance.
Cost: 1 evaluation for each allowed outcome.
Shapes: any logits, rows [B, R, D].

>>> client.estimate([0, 0, 0], table=[0, 3, 15], estimator="exact").gradient.round(9)
array([-2., -1.,  3.])
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gradmill_engine.distributions.base import per_entry
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, Plan, Rows, Summary
from gradmill_engine.randomness import Noise
from gradmill_protocol.catalog.workload import answers_in_closed_form, row_cost
from gradmill_protocol.work.estimates import Estimate


def covers_support(estimate: Estimate) -> bool:
    return estimate.reward.deterministic and estimate.policy.largest_support <= estimate.samples


def plan(estimate: Estimate) -> Plan:
    if answers_in_closed_form(estimate.estimator, estimate.reward):
        return Plan(1, 0, row_cost(estimate.reward, with_gradients=True))
    return Plan(int(estimate.policy.largest_support), 1, estimate.policy.layout.row_size)


def ask(context: Context, noise: Noise) -> Rows:
    distribution, first = context.distribution, context.first_replicate
    numbers = torch.arange(first, first + context.replicates, device=distribution.device)
    support = distribution.support[:, None]
    samples, probs = distribution.outcomes(numbers % support)
    live = numbers < support
    return Rows(samples, probs * live, live=live)


def tell(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    distribution = context.distribution
    assert rows.samples is not None and isinstance(rows.weights, Tensor)
    reference = feedback.rewards[:, 0]
    centred = rows.weights * (feedback.rewards - reference[:, None])
    gradient = distribution.weighted_score(rows.samples, centred)
    scores = distribution.weighted_score(rows.samples, rows.weights)
    return Findings(_PartialSum(reference, gradient, scores))


@dataclass(slots=True)
class _PartialSum:
    """Σ p (f - reference) score, and Σ p score, with which the reference can be changed."""

    reference: Tensor
    gradient: Tensor
    scores: Tensor

    def merge(self, later: Self) -> Self:
        shift = per_entry(later.reference - self.reference, later.scores)
        gradient = self.gradient + later.gradient + shift * later.scores
        return type(self)(self.reference, gradient, self.scores + later.scores)

    def summarise(self) -> Summary:
        return Summary(self.gradient, None, exact=True)


ESTIMATOR = Estimator(ask, tell, plan, enumerates=True)
