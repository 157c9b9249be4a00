"""What every estimator must do, for every distribution that its catalog entry lists."""

from dataclasses import replace

import numpy as np
import pytest

from gradmill_engine import estimate_from_tables, fuse_key, registry, schedule
from gradmill_engine.estimators import rloo
from gradmill_protocol.catalog import CATALOG
from tests.conformance.checks import LIMIT, assert_unbiased, standard_errors_off, variance_ratio
from tests.conformance.problems import PROBLEMS
from tests.support.engine import DEVICE, from_function, from_tables, questions_of, validated

PAIRS = [
    pytest.param(name, problem, id=f"{name}-{problem.name}")
    for name, entry in CATALOG.items()
    for problem in PROBLEMS
    if problem.distribution in entry.distributions
]
every_pair = pytest.mark.parametrize(("name", "problem"), PAIRS)


def budget(name, problem, samples, replicates=1):
    """`samples`, or as many more as that many replicates take."""
    policy = validated(problem.with_table()).policy
    if name == "exact":
        return int(policy.largest_support())
    cost = CATALOG[name].cost(policy, dict(CATALOG[name].options()))
    return max(samples, cost.least_samples, cost.shared_rows + cost.rows * replicates)


def assert_same_reply(first, second, tolerance=1e-9):
    close = {"rtol": tolerance, "atol": tolerance}
    for key in ("gradient", "expected_reward"):
        np.testing.assert_allclose(first[key], second[key], **close)
    assert first["diagnostics"]["status"] == second["diagnostics"]["status"]
    # A square root turns rounding of 1e-16 in a variance of 0 into 1e-8.
    for key in ("variance", "stderr", "interval"):
        mine, theirs = (np.array(r["diagnostics"][key], float) for r in (first, second))
        np.testing.assert_allclose(mine, theirs, rtol=1e-6, atol=1e-6)


def test_every_name_in_the_catalog_has_a_method():
    assert registry.ESTIMATORS.keys() == CATALOG.keys()


@every_pair
@pytest.mark.parametrize(("samples", "copies"), [(4, 6000), (64, 1500)])
def test_no_bias_beyond_sampling_error(name, problem, samples, copies):
    samples = budget(name, problem, samples)
    request = problem.with_function(copies, estimator=name, samples=samples, seed=1)
    reply = from_function(request, problem.answer)
    assert_unbiased(reply["gradient"], problem.gradient)
    assert_unbiased(reply["expected_reward"], problem.value)
    assert reply["unbiased"]
    assert reply["diagnostics"]["evaluations"].max() <= samples


@every_pair
def test_weights_give_the_expected_reward(name, problem):
    request = problem.with_function(1500, estimator=name, samples=budget(name, problem, 8), seed=2)
    sums = sum(
        np.bincount(question.problems, question.weights * problem.answer(question), 1500)
        for question in questions_of(request)[1]
    )
    assert_unbiased(sums, problem.value)


@every_pair
def test_reported_variance_is_the_true_one(name, problem):
    samples = budget(name, problem, 64, replicates=8)
    request = problem.with_function(3000, estimator=name, samples=samples, seed=3)
    reply = from_function(request, problem.answer)
    if reply["gradient"].var(0).sum() < 1e-20:
        assert np.nanmax(reply["diagnostics"]["variance"]) < 1e-20
    else:
        assert 0.8 <= variance_ratio(reply) <= 1.25


@pytest.mark.parametrize("name", ["reinforce", "rloo"])
def test_reported_variance_errs_on_the_safe_side_for_a_fair_coin(name):
    coins = {"logits": np.zeros((40000, 1)), "distribution": "bernoulli", "batched": True}
    table = np.tile([1.0, 2.0], (40000, 1, 1))
    reply = from_tables(
        coins | {"reward": {"table": table}, "estimator": name, "samples": 64, "seed": 4}
    )
    assert 0.8 <= variance_ratio(reply) <= 2.1


@every_pair
def test_a_seed_repeats_and_another_differs(name, problem):
    request = problem.with_function(estimator=name, samples=budget(name, problem, 32, 2))
    first, again, other = (
        from_function(request | {"seed": seed}, problem.answer) for seed in (5, 5, 5 + 2**52)
    )
    np.testing.assert_equal(first, again)
    assert first["gradient"].shape == problem.logits.shape
    if not np.allclose(first["gradient"], problem.gradient, atol=1e-9):
        assert not np.array_equal(first["gradient"], other["gradient"])


@every_pair
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_table_and_a_callback_that_looks_it_up_agree(name, problem, deterministic):
    if name == "auto" or CATALOG[name].needs_deterministic:
        # `auto` solves a table, so its callback must be given enough to enumerate.
        deterministic, samples = True, budget("exact" if name == "auto" else name, problem, 40)
    else:
        samples = budget(name, problem, 40, replicates=3)
    fields = {"estimator": name, "samples": samples, "seed": 6}
    callback = from_function(problem.with_function(3, deterministic, **fields), problem.answer)
    assert_same_reply(from_tables(problem.with_table(3, **fields)), callback)


@every_pair
@pytest.mark.parametrize("scale", [80.0, 1e4])
def test_finite_at_extreme_logits(name, problem, scale):
    extreme = replace(problem, logits=scale * np.sign(problem.logits))
    request = extreme.with_function(estimator=name, samples=budget(name, extreme, 32, 2), seed=7)
    reply = from_function(request, extreme.answer)
    assert np.isfinite(reply["gradient"]).all() and np.isfinite(reply["expected_reward"])
    if reply["diagnostics"]["status"] != "unresolved":
        assert np.isfinite(reply["diagnostics"]["interval"]).all()


@pytest.mark.parametrize(
    "name", [n for n, e in CATALOG.items() if "categorical" in e.distributions]
)
def test_forbidden_categories_are_never_asked_for_and_get_no_gradient(name):
    problem = next(problem for problem in PROBLEMS if problem.name == "ragged")
    request = problem.with_function(200, estimator=name, samples=budget(name, problem, 32), seed=8)
    for question in questions_of(request)[1]:
        if question.points is None:
            assert (
                not (question.samples[:, 0] == 0).any() and not (question.samples[:, 2] == 2).any()
            )
            assert (question.samples < problem.fields["sizes"]).all()
        else:
            assert not question.points[:, ~problem.fields["action_mask"]].any()
    gradient = from_function(request, problem.answer)["gradient"]
    assert not gradient[:, ~problem.fields["action_mask"]].any()


@every_pair
@pytest.mark.parametrize("block_elements", [64, 4096])
def test_chunks_change_nothing(name, problem, block_elements, monkeypatch):
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", block_elements)
    fields = {"estimator": name, "samples": budget(name, problem, 100, 5), "seed": 9}
    if name == "auto":
        fields["samples"] = budget("exact", problem, 0)
    request = problem.with_table(9, **fields)
    small = from_tables(request, blocks_per_chunk=1)
    assert_same_reply(small, from_tables(request, blocks_per_chunk=4))
    assert_same_reply(small, from_tables(request, blocks_per_chunk=10_000))
    assert_same_reply(small, from_function(problem.with_function(9, **fields), problem.answer))


@every_pair
def test_fusing_changes_nothing(name, problem):
    fields = {"estimator": name, "samples": budget(name, problem, 16, 2)}
    other = replace(problem, logits=problem.logits[::-1] * 0.5, table=problem.table + 3)
    estimates = [
        validated(problem.with_table(seed=10, **fields)),
        validated(other.with_table(2, seed=11, **fields)),
        validated(problem.with_table(seed=12, **fields)),
    ]
    keys = {fuse_key(estimate) for estimate in estimates}
    assert len(keys - {None}) <= 1
    if None not in keys:
        for estimate, fused in zip(estimates, estimate_from_tables(estimates, DEVICE), strict=True):
            assert_same_reply(fused, estimate_from_tables([estimate], DEVICE)[0])


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)
def test_the_bias_check_rejects_rloo_divided_by_n(problem, monkeypatch):
    def shrunk(context, rows, answers):
        rewards = answers.rewards * (1 - 1 / context.samples)
        return rloo.tell(context, rows, replace(answers, rewards=rewards))

    monkeypatch.setitem(registry.ESTIMATORS, "rloo", replace(rloo.METHOD, tell=shrunk))
    request = problem.with_function(6000, estimator="rloo", samples=4, seed=1)
    gradients = from_function(request, problem.answer)["gradient"]
    assert standard_errors_off(gradients, problem.gradient) > LIMIT
