"""`per_example`: error bars that include the choice of the minibatch."""

import numpy as np
import pytest

from gradmill_engine.estimation import schedule
from gradmill_engine.estimation.questions import shifts_of
from gradmill_protocol.wire.errors import InvalidRequest
from tests.support.engine import questions_of, reply_from

# Each example's reward is a sum over six bits, with coefficients of its own.
EXAMPLES = 0.3 + np.random.default_rng(0).normal(size=(500, 6))
GRADIENT, MEAN = EXAMPLES.mean(0) / 4, EXAMPLES.mean(0).sum() / 2


def request_for(copies, per_example=True, **fields):
    request = {"logits": np.zeros((copies, 6)), "distribution": "bernoulli", "batched": True}
    return request | {"reward": {"per_example": per_example}, "seed": 1} | fields


def on_minibatches(request, size=8, examples=EXAMPLES):
    estimate, questions = questions_of(request)
    seeds = range(estimate.policy.problems)
    batches = np.array([np.random.default_rng(seed).choice(examples, size) for seed in seeds])
    answered = []
    for question in questions:
        rewards = np.einsum("nd,ned->ne", question.samples, batches[question.problems])
        answered.append((question, rewards if estimate.reward.per_example else rewards.mean(1)))
    return reply_from(estimate, answered)


def coverage(reply, truth=GRADIENT):
    return (np.abs(reply["gradient"] - truth) <= reply["diagnostics"]["interval"]).mean()


@pytest.mark.parametrize(
    ("name", "samples", "copies"),
    [("auto", 256, 30), ("rloo", 256, 200), ("rloo", 4096, 50)],
)
def test_a_minibatch_of_eight_is_covered_only_with_per_example(name, samples, copies):
    honest, blind = (
        on_minibatches(request_for(copies, each, estimator=name, samples=samples))
        for each in (True, False)
    )
    np.testing.assert_allclose(honest["gradient"], blind["gradient"], atol=1e-6)
    assert coverage(honest) >= 0.9 and coverage(blind) < 0.8
    widths = honest["diagnostics"]["expected_reward_interval"]
    assert (np.abs(honest["expected_reward"] - MEAN) <= widths).mean() >= 0.8


def test_with_many_rows_the_error_of_auto_is_that_of_the_minibatch():
    reply = on_minibatches(request_for(1, samples=4096))
    gradients = np.random.default_rng(0).choice(EXAMPLES, 8) / 4
    expected = gradients.std(0, ddof=1) / 8**0.5
    np.testing.assert_allclose(reply["diagnostics"]["stderr"][0], expected, rtol=0.01)
    assert coverage(reply) >= 0.9


@pytest.mark.parametrize(("name", "samples"), [("auto", 64), ("rloo", 1024)])
def test_a_variable_that_matters_to_few_examples_is_covered(name, samples):
    """Four minibatches in ten hold no example that a given bit matters to."""
    examples = 1.0 * (np.random.default_rng(1).random((500, 6)) < 0.1)
    reply = on_minibatches(request_for(60, estimator=name, samples=samples), examples=examples)
    truth = examples.mean(0) / 4
    assert coverage(reply, truth) >= 0.9
    ideal = 1.96 * np.sqrt(np.square(reply["gradient"] - truth).mean())
    assert np.median(reply["diagnostics"]["interval"]) < 2 * ideal


@pytest.mark.parametrize(("name", "size"), [("rloo", 30), ("disarm", 5), ("reinforce", 12)])
def test_the_variance_is_the_true_one_across_chunks(name, size, monkeypatch):
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", 4096)
    reply = on_minibatches(request_for(120, estimator=name, samples=1000), size)
    true = np.square(reply["gradient"] - GRADIENT).sum(1).mean()
    assert 0.8 < reply["diagnostics"]["variance"].mean() / true < 1.3


@pytest.mark.parametrize("examples", [2, 8, 13, 100])
def test_squared_shifts_sum_to_the_variance_of_the_mean(examples):
    rewards = np.random.default_rng(0).normal(5, 3, (20_000, examples))
    assert np.square(shifts_of(rewards)).sum(1).mean() == pytest.approx(9 / examples, rel=0.05)


def test_minibatch_seeds_differ_by_problem_seed_and_step():
    def seeds(**fields):
        return questions_of(request_for(3, samples=8, **fields))[0].minibatch_seeds().tolist()

    state = on_minibatches(request_for(3, samples=8, state="new"))["state"]
    assert seeds() == seeds()
    assert len({*seeds(), *seeds(seed=2), *seeds(state=state)}) == 9


def test_an_estimator_that_needs_gradients_is_refused():
    request = request_for(1, estimator="muprop")
    request["reward"]["differentiable"] = True
    with pytest.raises(InvalidRequest, match=r"per_example.*would work: auto"):
        questions_of(request)
