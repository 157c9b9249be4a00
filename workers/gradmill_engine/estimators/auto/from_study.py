"""A study's rows as the past of `auto`'s surrogate, and with `samples` of 0 as all that it has."""

from dataclasses import replace

import torch

from gradmill_engine.backend.devices import to_device
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, Rows, Summary
from gradmill_engine.randomness import Noise
from gradmill_engine.surrogates.fit import expectation_from_past, past_of
from gradmill_engine.surrogates.past import Past
from gradmill_protocol.work.plans import BlockShape, EstimationPlan, Plan, Recipe

_RECIPE: Recipe = {"method": "surrogate", "draws": "tilted", "surrogate": "kernel"}
NO_DRAWS = EstimationPlan(_RECIPE, Plan(1, 0, 1), BlockShape(1, 1))


def stored_past(context: Context) -> Past:
    study, policy = context.study, context.choices
    assert study is not None and study.samples is not None and study.rewards is not None
    problems = len(policy.logits)
    samples = policy.as_samples(to_device(study.samples, policy.device).long())
    rewards = to_device(study.rewards, policy.device)
    return past_of(policy, samples.expand(problems, -1, -1), rewards.expand(problems, -1))


def without_draws(estimator: Estimator) -> Estimator:
    """`estimator` is that of `NO_DRAWS`, whose learner carries a `state` through."""
    return replace(estimator, ask=_ask, tell=_tell, label="study")


def _ask(context: Context, noise: Noise) -> Rows:
    unused = torch.zeros(1, 1, dtype=torch.bool)
    variables = context.distribution.layout.variables
    return Rows(unused[..., None].expand(1, 1, variables).long(), 0.0, live=unused)


def _tell(context: Context, rows: Rows, feedback: Feedback) -> Findings:
    """The surrogate's mean and its gradient. No draw corrects them or shows their error."""
    if context.choices.layout.categories == 1:
        # There is one outcome, and so nothing to fit.
        assert context.study is not None and context.study.rewards is not None
        value = to_device(context.study.rewards, context.choices.device)
        gradient = torch.zeros_like(context.choices.logits)
    else:
        value, gradient = expectation_from_past(context.choices, past := stored_past(context))
        value = value.clamp(past.rewards.amin(1), past.rewards.amax(1))
    return Findings(Summary(gradient, None, expected_reward=value, biased=True))
