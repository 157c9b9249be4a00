"""`precision`: rounds that stop when the gradient is good enough, and waste no row."""

import numpy as np
import pytest

from gradmill_engine import estimate_from_function, start_estimation
from gradmill_engine.estimation import planning, schedule
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.validation import read_ask
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.work.state import read_state
from testbed.wire import on_the_wire
from tests.engine.conformance.checks import assert_same_reply, assert_unbiased
from tests.engine.conformance.pairs import budget, for_pairs, problem_named, with_noise
from tests.support.engine import DEVICE, LIMITS, as_answer, asked_by, from_tables

BITS, GRID = problem_named("bits"), problem_named("grid")


def in_rounds(request, answer):
    """The reply, and every question with its rewards."""
    asked = []

    def record(question):
        asked.append((question, (given := as_answer(answer(question))).rewards))
        return given

    estimate = read_ask(on_the_wire(request), LIMITS).estimate
    return estimate_from_function(estimate, DEVICE, record), asked


def relative_errors(reply, problem):
    errors = (reply["gradient"] - problem.gradient).reshape(len(reply["gradient"]), -1)
    return np.linalg.norm(errors, axis=1) / np.linalg.norm(problem.gradient)


@pytest.mark.parametrize(
    ("name", "deterministic"), [("auto", True), ("auto", False), ("rloo", False), ("disarm", False)]
)
def test_nine_replies_in_ten_are_within_it_at_a_fair_price(name, deterministic):
    answer = BITS.answer if deterministic else with_noise(BITS.answer, 0.5)
    fields = {"estimator": name, "seed": 1}
    request = BITS.with_function(30, deterministic, samples=20_000, precision=0.3, **fields)
    reply, _ = in_rounds(request, answer)
    assert (relative_errors(reply, BITS) <= 0.3).mean() >= 0.9
    assert (reply["diagnostics"]["precision"] <= 0.3).all() and not reply["unbiased"]
    third = int(reply["diagnostics"]["evaluations"].mean() / 3)
    fixed, _ = in_rounds(BITS.with_function(100, deterministic, samples=third, **fields), answer)
    assert (relative_errors(fixed, BITS) <= 0.3).mean() < 0.9


@for_pairs(lambda entry, problem: problem.name in ("bits", "poisson", "normal"))
def test_every_estimator_goes_in_rounds_until_samples_run_out(name, problem):
    samples = 128 if name == "exact" else budget(name, problem, 120, 20)
    deterministic = CATALOG[name].needs_deterministic
    fields = {"estimator": name, "samples": samples, "precision": 1e-30, "seed": 2}
    reply, asked = in_rounds(problem.with_function(2, deterministic, **fields), problem.answer)
    problems = np.concatenate([question.problems for question, _ in asked])
    diagnostics = reply["diagnostics"]
    np.testing.assert_array_equal(diagnostics["evaluations"], np.bincount(problems))
    assert diagnostics["evaluations"].max() <= samples
    assert reply["unbiased"] == CATALOG[name].unbiased
    if name != "exact":
        assert len(asked) > 2 and (diagnostics["precision"] > 1e-30).all()
    if name != "auto":
        sums = np.bincount(problems, reply["weights"] * np.concatenate([r for _, r in asked]))
        np.testing.assert_allclose(sums, reply["expected_reward"], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "deterministic"), [("auto", True), ("auto", False), ("rloo", False), ("muprop", False)]
)
def test_rows_that_came_in_rounds_are_worth_as_much_as_at_once(name, deterministic):
    request = BITS.with_function(60, deterministic, estimator=name, samples=80, seed=3)
    at_once, _ = in_rounds(request, BITS.answer)
    pooled, _ = in_rounds(request | {"precision": 1e-30}, BITS.answer)
    assert_unbiased(pooled["gradient"], BITS.gradient)
    assert_unbiased(pooled["expected_reward"], BITS.value)
    # The last round alone would have about five times the squared error.
    errors = [np.square(relative_errors(reply, BITS)).mean() for reply in (pooled, at_once)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("name", ["auto", "rloo", "sum_and_sample", "unordered_set"])
def test_a_deterministic_reward_is_never_asked_twice(name):
    request = GRID.with_function(estimator=name, samples=500, precision=1e-30, seed=4)
    reply, asked = in_rounds(request, GRID.answer)
    rows = np.concatenate([question.samples for question, _ in asked])
    assert len(asked) > 1
    assert len(np.unique(rows, axis=0)) == len(rows) == reply["diagnostics"]["evaluations"]
    if name != "rloo":
        assert (reply["diagnostics"]["status"], reply["diagnostics"]["precision"]) == ("exact", 0)
        np.testing.assert_allclose(reply["gradient"], GRID.gradient, atol=1e-12)
        assert reply["weights"] @ GRID.table[tuple(rows.T)] == pytest.approx(GRID.value)


@pytest.mark.parametrize("samples", [95, 127])
def test_rounds_that_cannot_be_extended_end_with_most_of_the_budget(samples):
    request = BITS.with_function(estimator="sum_and_sample", samples=samples, precision=1e-30)
    reply, _ = in_rounds(request | {"seed": 0}, BITS.answer)
    assert samples - 32 <= reply["diagnostics"]["evaluations"] <= samples


@pytest.mark.parametrize("name", ["auto", "muprop", "sum_and_sample"])
def test_each_round_can_be_told_to_a_new_run_with_other_tuning(name, monkeypatch):
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", 200)
    request = BITS.with_function(3, estimator=name, samples=120, precision=0.1, seed=5)
    estimate = read_ask(on_the_wire(request), LIMITS).estimate
    plan, answered = start_estimation([estimate], DEVICE).plan, []
    expected, _ = in_rounds(request, BITS.answer)
    monkeypatch.setattr(planning, "_FIRST_ROWS", 50)
    while questions := asked_by(run := start_estimation([estimate], DEVICE, plan=plan), answered):
        answered += [(question, BITS.answer(question)) for question in questions]
    assert_same_reply(run.replies()[0], expected)
    np.testing.assert_array_equal(run.replies()[0]["weights"], expected["weights"])


def test_the_problems_of_a_batch_stop_one_by_one():
    def answer(question):
        return BITS.answer(question) + question.problems * rng.normal(0, 2, len(question.problems))

    rng = np.random.default_rng(0)
    request = BITS.with_function(2, False, estimator="rloo", samples=50_000, precision=0.3, seed=6)
    quiet, noisy = in_rounds(request, answer)[0]["diagnostics"]["evaluations"]
    assert 2 * quiet < noisy < 50_000


def test_a_state_learns_from_all_rounds_in_one_step():
    request = BITS.with_function(samples=100, precision=1e-30, state="new", seed=7)
    layout = read_ask(on_the_wire(request), LIMITS).estimate.policy.layout
    state = read_state(in_rounds(request, BITS.answer)[0]["state"], "auto", layout)
    assert (state.step, state.learned["counts"].tolist()) == (1, [100])


def test_a_table_goes_in_rounds_too_unless_it_is_solved():
    solved = from_tables(BITS.with_table(samples=10_000, precision=0.2))
    assert (solved["diagnostics"]["precision"], solved["unbiased"]) == (0, True)
    sampled = from_tables(BITS.with_table(estimator="rloo", samples=10_000, precision=0.2, seed=8))
    assert 0.1 < sampled["diagnostics"]["precision"] <= 0.2
    assert 100 < sampled["diagnostics"]["evaluations"] < 10_000


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"precision": 0.1}, "needs `samples`"),
        ({"precision": 10, "samples": 99}, "For 10%, send 0.1"),
        ({"precision": 0, "samples": 99}, "precision"),
        ({"precision": 0.1, "samples": 99, "reward": {"per_example": True}}, "more rows do not"),
        ({"reward": {"per_example": True, "deterministic": True}}, "cannot be `deterministic`"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(InvalidRequest, match=message):
        read_ask({"logits": [0, 0]} | fields, LIMITS)


@pytest.mark.parametrize(
    "fields",
    [{"precision": 0.1}, {"reward": {"per_example": True}}, {"reward": {"on_missing": "drop"}}],
)
def test_work_that_keeps_rows_or_repeats_its_estimate_is_priced_for_it(fields):
    request = on_the_wire(BITS.request(5, samples=1000))
    plain, more = (price_of(read_ask(request | each, LIMITS).estimate) for each in ({}, fields))
    assert more.peak_bytes > plain.peak_bytes
    assert more.seconds > 2 * plain.seconds or fields.get("reward") == {"on_missing": "drop"}


def test_every_problem_keeps_its_rows_when_a_later_round_learns_nothing():
    labels = ["first", "second", "third"]
    request = BITS.with_function(3, samples=128, precision=1e-30, state="new", problem_ids=labels)
    reply, asked = in_rounds(request | {"seed": 7}, BITS.answer)
    assert reply["diagnostics"]["status"] == ["exact"] * 3 and len(asked) > 3
    layout = read_ask(on_the_wire(request), LIMITS).estimate.policy.layout
    learned = read_state(reply["state"], "auto", layout).learned
    assert len(set(learned["labels"].tolist())) == 3 and learned["counts"].min() >= 32
