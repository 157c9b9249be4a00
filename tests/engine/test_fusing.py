"""Asks and tells that are computed together: each gets what it would get alone."""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from gradmill_engine import Answer, fuse_key, start_estimation
from gradmill_engine.backend.devices import CPU
from gradmill_engine.estimators.auto import estimator as auto
from gradmill_protocol.validation import read_ask
from gradmill_protocol.work.state import read_state
from testbed.wire import on_the_wire
from tests.engine.conformance.checks import assert_same_reply
from tests.engine.conformance.pairs import budget, every_pair
from tests.support.engine import LIMITS, as_answer, asked_by

SHAPES = {"bernoulli": (12,), "categorical": (5, 4)}
# From flat to so peaked that a race ends in a beam search, and its fit is in float64.
SCALES = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 6.0, 9.0)


def ask_for(distribution, seed, scale, deterministic=True, problems=None, **fields):
    shape = SHAPES[distribution] if problems is None else (problems, *SHAPES[distribution])
    request = {"logits": scale * np.random.default_rng(seed).normal(size=shape), "seed": seed}
    request |= {"distribution": distribution, "batched": problems is not None, "samples": 16}
    request["reward"] = {"deterministic": deterministic} | fields.pop("reward", {})
    return read_ask(on_the_wire(request | fields), LIMITS).estimate


def answer(estimate, question):
    """Each caller has a reward of its own, on a scale of its own."""
    singles, pairs = np.random.default_rng(estimate.seed).normal(
        size=(2, question.samples.shape[1])
    )
    x, linear = question.samples, estimate.seed % 3 == 0
    rewards = x @ singles + (0 if linear else np.sin((x * np.roll(x, 1, 1)) @ pairs))
    return Answer(rewards * 10.0 ** (estimate.seed % 5 - 2))


def in_batches(keys):
    batches = defaultdict(list)
    for number, key in enumerate(keys):
        batches[key].append(number)
    assert None not in batches
    return list(batches.values())


def steps_together(estimates, answer=answer):
    """As a worker would: the questions, the replies, and the sizes of the tells' batches."""
    (keys, plans), questions, replies = zip(*map(fuse_key, estimates), strict=True), {}, {}
    for batch in in_batches(keys):
        asking = start_estimation([estimates[n] for n in batch], CPU, plan=plans[batch[0]])
        questions.update(zip(batch, asked_by(asking), strict=True))
    questions = [questions[n] for n in range(len(estimates))]
    # In another order, since a tell's neighbours need not be those of its ask.
    keys = [key for key, _ in map(fuse_key, estimates, plans, questions)]
    batches = [each[::-1] for each in in_batches(keys)]
    for batch in batches:
        telling = start_estimation([estimates[n] for n in batch], CPU, plan=plans[batch[0]])
        asked_by(telling, [(questions[n], answer(estimates[n], questions[n])) for n in batch])
        replies.update(zip(batch, telling.replies(), strict=True))
    return questions, [replies[n] for n in range(len(estimates))], list(map(len, batches))


def assert_as_alone(estimates, answer=answer):
    questions, replies, sizes = steps_together(estimates, answer)
    for estimate, question, reply in zip(estimates, questions, replies, strict=True):
        (own,), (alone,), _ = steps_together([estimate], answer)
        for name in ("problems", "samples", "points"):
            if (rows := getattr(own, name)) is not None:
                np.testing.assert_allclose(getattr(question, name), rows, 1e-12, 1e-12, strict=True)
        np.testing.assert_allclose(question.weights, own.weights, rtol=1e-9, atol=1e-12)
        assert (reply.keys(), reply["seed"]) == (alone.keys(), alone["seed"])
        assert reply["diagnostics"].keys() == alone["diagnostics"].keys()
        for name in ("status", "evaluations", "details", "missing"):
            np.testing.assert_equal(reply["diagnostics"].get(name), alone["diagnostics"].get(name))
        if estimate.estimator != "auto":
            assert_same_reply(reply, alone)
            continue
        # It fits in float32, whose rounding is far below the estimate's own error.
        interval = np.nan_to_num(np.asarray(alone["diagnostics"]["interval"]))
        tolerance = 1e-3 * interval.max() + 1e-6 * np.abs(alone["gradient"]).max()
        np.testing.assert_allclose(reply["gradient"], alone["gradient"], 0, tolerance)
        np.testing.assert_allclose(
            *(r["diagnostics"]["interval"] for r in (reply, alone)), 0, tolerance
        )
        if estimate.state:
            states = (
                read_state(r["state"], "auto", estimate.policy.layout) for r in (reply, alone)
            )
            mine, theirs = (state.learned for state in states)
            for name, array in theirs.items():
                np.testing.assert_allclose(mine[name], array, rtol=1e-2, atol=1e-3, err_msg=name)
    return replies, sizes


@pytest.mark.parametrize("distribution", SHAPES)
@pytest.mark.parametrize("name", ["auto", "rloo", "disarm"])
def test_fused_steps_are_the_unfused_ones(name, distribution):
    options = [{}, {"deterministic": False}, {"problems": 3}, {"temperature": 0.5}]
    estimates = [
        ask_for(distribution, seed, scale, estimator=name, **fields)
        for seed, (scale, fields) in enumerate(product(SCALES, options))
    ]
    assert max(assert_as_alone(estimates)[1]) >= 4


def test_gains_that_are_fitted_to_gradients_stay_within_their_request():
    def with_gradients(estimate, question):
        mixing = np.random.default_rng(estimate.seed).normal(size=12)
        angles = question.points @ mixing
        return Answer(np.sin(angles), np.outer(np.cos(angles), mixing))

    fields = {"problems": 3, "reward": {"differentiable": True}, "estimator": "corrected_reinmax"}
    estimates = [ask_for("bernoulli", seed, 0.5, **fields) for seed in range(3)]
    assert assert_as_alone(estimates, with_gradients)[1] == [3]


@every_pair
def test_every_estimator_fuses_to_no_effect_on_every_distribution(name, problem):
    fields = {"estimator": name, "samples": budget(name, problem, 16, 2)}
    other = replace(problem, logits=problem.logits * 0.5)
    requests = [
        each.with_function(copies, seed=seed, **fields)
        for seed, (each, copies) in enumerate([(problem, None), (other, 2), (problem, None)])
    ]
    estimates = [read_ask(on_the_wire(request), LIMITS).estimate for request in requests]
    if all(key for key, _ in map(fuse_key, estimates)):
        assert_as_alone(estimates, lambda _, question: as_answer(problem.answer(question)))


def test_callers_whose_logits_differ_share_a_few_batches(monkeypatch):
    fits, fit = [], auto.fit_surrogate
    monkeypatch.setattr(auto, "fit_surrogate", lambda *given: fits.append(given) or fit(*given))
    estimates = [ask_for("bernoulli", seed, SCALES[seed % 8]) for seed in range(32)]
    assert len({fuse_key(estimate)[1].recipe["effects"] for estimate in estimates}) > 16
    steps_together(estimates)
    assert len(fits) <= 6 and len({given[-1] for given in fits}) == 2


@pytest.mark.parametrize("name", ["auto", "rloo"])
def test_each_caller_keeps_its_own_state(name):
    """All use the same labels, and join at different steps."""
    states = ["new"] * 8
    for step in range(5):
        fields = [{}, {"problems": 2, "problem_ids": ["", "b"]}] * 4
        estimates = [
            ask_for("bernoulli", n, n / 4, n < 2, estimator=name, state=states[n], **fields[n])
            for n in range(min(4 + 2 * step, 8))
        ]
        replies, sizes = assert_as_alone(estimates)
        states[: len(replies)] = [reply["state"] for reply in replies]
    assert max(sizes) >= 2


def test_a_failed_row_is_reported_to_its_own_caller_only():
    def failing(estimate, question):
        rewards = answer(estimate, question).rewards
        rewards[: estimate.seed] = np.nan
        return Answer(rewards, fills=np.full(len(rewards), -1.0))

    estimates = [ask_for("bernoulli", seed, 0.5, estimator="rloo") for seed in range(3)]
    replies, sizes = assert_as_alone(estimates, failing)
    assert sizes == [3] and [r["diagnostics"].get("missing") for r in replies] == [None, 1, 2]


@pytest.mark.parametrize(
    "fields",
    [
        {"precision": 0.1},
        {"reward": {"on_missing": "drop"}},
        {"reward": {"per_example": True}},
        {"reward": {"seeded": True}},
        {"reward": {"terms": 3}},
        {"samples": 1024},
        {"estimator": "reinforce", "state": "new"},
    ],
    ids=str,
)
def test_some_requests_stay_alone(fields):
    assert fuse_key(ask_for("bernoulli", 0, 1.0, False))[0] is not None
    assert fuse_key(ask_for("bernoulli", 0, 1.0, False, **fields))[0] is None
