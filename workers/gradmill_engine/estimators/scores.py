"""Score function estimators on independent draws. They differ in their baselines."""

import math
from dataclasses import replace

import torch
from torch.nn.functional import pad

from gradmill_engine.estimators.parts.rows import by_replicate
from gradmill_engine.estimators.parts.training import LEAST_STEP
from gradmill_engine.interface import Context, Feedback, Findings, Learner, Rows, Tensors
from gradmill_engine.randomness import Noise
from gradmill_engine.reductions import Covariance, SampleMean
from gradmill_protocol.work.estimates import Estimate


def tell_reinforce(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """REINFORCE, the score function estimator (Williams 1992).

        g = (f(x) - b) score(x)

    b is `baseline` or, with `state`, a moving average of the rewards of earlier requests, which all
    the problems of a batch share.

    Bias: none, since b is fixed before the draw.
    Cost: 1 evaluation a replicate.
    Shapes: any logits, rows [B, R, D].

    >>> estimator = {"name": "reinforce", "baseline": 6}
    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator=estimator, samples=4096)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    assert rows.samples is not None
    weights = feedback.rewards - context.learned["baseline"]
    mean = SampleMean.of_scores(context.distribution, rows.samples[:, :, None], weights[..., None])
    lessons = {"reward": (feedback.rewards * rows.weights).sum()}
    return Findings(mean.with_baseline(feedback.rewards, weights), lessons)


def _initial(estimate: Estimate) -> Tensors:
    return {"baseline": torch.tensor(estimate.options["baseline"], dtype=torch.float64)}


def _learn(learned: Tensors, lessons: Tensors, estimate: Estimate) -> Tensors:
    assert estimate.state is not None
    # A plain mean at first, so that the starting value is forgotten after one request.
    step = max(LEAST_STEP, 1 / (estimate.state.step + 1))
    reward = lessons["reward"] / estimate.policy.problems
    return {"baseline": learned["baseline"].lerp(reward, step)}


MOVING_BASELINE = Learner(_initial, _learn)


def ask_rloo(context: Context, noise: Noise) -> Rows:
    return Rows(context.distribution.sample_compactly(noise, 1), 1 / context.plan.replicates)


def tell_rloo(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """RLOO: REINFORCE with a leave-one-out baseline (Kool, van Hoof and Welling 2019).

        g = Σ_i (f_i - mean f) score(x_i) / (n - 1)

    All n draws share one baseline. That makes the terms dependent, so the variance is a jackknife:
    on a fair coin it is twice the truth, the safe side.

    Bias: none.
    Cost: 1 evaluation a draw. An estimate needs 2, and an error bar 3.
    Shapes: any logits, rows [B, R, D].

    >>> reply = client.estimate([0, 0, 0], table=[0, 3, 15], estimator="rloo", samples=4096)
    >>> reply.gradient.round()
    array([-2., -1.,  3.])
    """
    assert rows.samples is not None
    distribution = context.distribution
    samples = rows.samples.long() if distribution.layout.family.is_index else rows.samples
    return Findings(Covariance.of(distribution, samples, feedback.rewards, whole=context.whole))


def tell_rloo_at_points(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    return tell_rloo(context, replace(rows, samples=rows.points), feedback)


def tell_vimco(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """VIMCO: the gradient of a multi-sample bound, not of E[f] (Mnih and Rezende 2016).

    Rewards are log-weights, and the objective is E[log mean exp f] over groups of `k` draws.

        g = Σ_i (L - L_i) score(x_i),  L = logsumexp f

    L_i is L with f_i replaced by the mean of the others. Where f holds -log p(x), that term's own
    derivative is the caller's to add. `details.objective` estimates the bound.

    Bias: none for that objective.
    Cost: `k` evaluations a replicate.
    Shapes: any logits, rows [B, kR, D], group by group.

    >>> estimator = {"name": "vimco", "k": 2}
    >>> reply = client.estimate([0, 0], table=[0, 8], estimator=estimator, samples=4096)
    >>> round(reply.diagnostics.details["objective"]), round(reply.expected_reward)
    (6, 4)
    """
    k, rewards = context.plan.rows, by_replicate(context, feedback.rewards)
    best = rewards.amax(2, keepdim=True)
    logs = rewards - best
    # Sums from each end leave one row out without subtracting it, which could cancel to nothing.
    before = pad(logs.logcumsumexp(2)[..., :-1], (1, 0), value=-torch.inf)
    after = pad(logs.flip(2).logcumsumexp(2).flip(2)[..., 1:], (0, 1), value=-torch.inf)
    others = torch.logaddexp(before, after)
    stand_in = (logs.sum(2, keepdim=True) - logs) / (k - 1)
    signals = torch.logaddexp(others, logs) - torch.logaddexp(others, stand_in)
    samples = by_replicate(context, rows.samples)
    details = {"objective": (best[..., 0] + logs.logsumexp(2)).mean(1) - math.log(k)}
    return Findings(SampleMean.of_scores(context.distribution, samples, signals, details=details))
