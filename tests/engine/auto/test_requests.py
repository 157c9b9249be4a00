"""What auto chooses for a request, and how much better than RLOO that is."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.landscapes import Tables
from benchmarks.problems import Problem, make
from gradmill_engine.estimators.registry import choose_estimator
from gradmill_protocol.validation import read_ask
from testbed.wire import on_the_wire
from tests.engine.auto.support import TABLES, answering, ask_for, method_of, squared_error
from tests.engine.conformance.checks import assert_unbiased
from tests.support.engine import LIMITS, from_function, questions_of


def peaked(*shape):
    return 9.0 * (np.arange(shape[-1]) == 0) + np.zeros(shape)


@pytest.mark.parametrize(
    ("logits", "fields", "method"),
    [
        (np.zeros((2, 3)), {}, "exact"),
        (np.zeros((2, 3)), {"reward": {}}, "tilted+kernel"),
        (np.zeros(3), {"reward": {}}, "tilted+features"),
        (np.zeros((20, 8)), {}, "tilted+kernel"),
        (np.zeros((20, 8)), {"samples": 7}, "rloo"),
        (np.zeros((20, 8)), {"samples": 4096}, "tilted+kernel"),
        (np.zeros((20, 8)), {"samples": 2**20}, "tilted+kernel"),
        (np.zeros((20, 8)), {"state": "new"}, "tilted+kernel+history"),
        (np.zeros((2, 20, 8)), {"state": "new", "batched": True}, "tilted+kernel"),
        (np.zeros((5000, 20, 8)), {"batched": True}, "tilted+kernel"),
        (peaked(20, 8), {}, "race+kernel"),
        (peaked(20, 8), {"reward": {}}, "tilted+kernel"),
        (peaked(1500, 20, 8), {"batched": True}, "race+kernel"),
        (peaked(10**6), {}, "race+constant"),
        (np.zeros(10**6), {}, "rloo"),
        (np.zeros((5, 1)), {"reward": {}}, "rloo"),
        (np.zeros(20), {"distribution": "poisson"}, "rloo"),
        (np.zeros(2), {"distribution": {"name": "binomial", "total_count": 5}}, "exact"),
    ],
)
def test_the_method_follows_from_the_request(logits, fields, method):
    request = {"logits": logits, "reward": {"deterministic": True}} | fields
    assert choose_estimator(read_ask(on_the_wire(request), LIMITS).estimate).label == method


@pytest.mark.parametrize(
    ("name", "regime", "samples", "factor"),
    [
        ("chain20x8", "flat", 256, 1.5),
        ("nk30", "mid", 256, 2),
        ("cos40", "peaked", 128, 10),
        ("cat1000", "peaked", 128, 5),
        ("quad50_offset", "mid", 256, 3),
    ],
)
def test_far_less_error_than_rloo(name, regime, samples, factor):
    problem = make(name, regime, seed=7)
    ours, theirs = (
        from_function(
            ask_for(problem, copies, estimator=estimator, samples=samples), answering(problem)
        )
        for estimator, copies in (("auto", 12), ("rloo", 200))
    )
    assert squared_error(theirs, problem) > factor * squared_error(ours, problem)
    within = np.abs(ours["gradient"] - problem.gradient()) <= ours["diagnostics"]["interval"]
    assert within.mean() > 0.92


@pytest.mark.parametrize(("variables", "categories"), [(30, 2), (10, 5), (40, 8)])
def test_an_additive_reward_is_recovered_but_not_called_exact(variables, categories):
    rng = np.random.default_rng(0)
    tables = Tables(
        [(d,) for d in range(variables)], list(rng.normal(size=(variables, categories)))
    )
    shape = (variables,) if categories == 2 else (variables, categories)
    problem = Problem("additive", 0.3 * rng.normal(size=shape), tables)
    reply = from_function(ask_for(problem, samples=4 * problem.logits.size), answering(problem))
    error = np.linalg.norm(reply["gradient"] - problem.gradient())
    assert error < 1e-4 * np.linalg.norm(problem.gradient())
    assert reply["diagnostics"]["status"] == "ok"


def test_a_problem_that_a_mask_makes_small_is_exact_beside_one_that_is_not():
    whole = TABLES["grid"]
    mask = np.arange(3) < np.array([[1], [2], [2], [3]])
    small = replace(whole, fields={"action_mask": mask})
    request = whole.with_function(2, samples=20, seed=1)
    reply = from_function(request | {"action_mask": np.stack([mask, mask | True])}, whole.answer)
    assert reply["diagnostics"]["status"] == ["exact", "ok"]
    assert reply["diagnostics"]["evaluations"].tolist() == [12, 20]
    np.testing.assert_allclose(reply["gradient"][0], small.gradient, atol=1e-14)
    assert reply["expected_reward"][0] == pytest.approx(small.value, abs=1e-14)


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_constant_reward_gives_no_gradient_and_no_error_bar(deterministic):
    request = ask_for(make("nk30", "mid"), deterministic=deterministic, samples=64)
    reply = from_function(request, lambda question: np.full(len(question.samples), 0.35))
    assert not reply["gradient"].any()
    assert reply["diagnostics"]["status"] == "unresolved"


@pytest.mark.parametrize("regime", ["flat", "peaked"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-60, 0), (1e60, 0), (1, 1e6)])
def test_the_units_of_the_reward_change_nothing(regime, scale, offset):
    problem = make("nk30", regime)
    request, reward = ask_for(problem, samples=64), answering(problem)
    plain = from_function(request, reward)
    moved = from_function(request, lambda question: scale * reward(question) + offset)
    np.testing.assert_allclose(moved["gradient"] / scale, plain["gradient"], atol=1e-6)
    expected = (moved["expected_reward"] - offset) / scale
    assert expected == pytest.approx(plain["expected_reward"], abs=1e-6)


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_gradient_of_1e_minus_17_keeps_its_digits(deterministic):
    problem = replace(TABLES["bits"], logits=40.0 + np.arange(7.0) / 7, fields={})
    request = problem.with_function(300, deterministic, samples=32, seed=1)
    flips = problem.table[(1,) * 7] - problem.table[tuple(1 - np.eye(7, dtype=int))]
    scaled = from_function(request, problem.answer)["gradient"] * np.exp(problem.logits)
    assert_unbiased(scaled.round(5), flips.round(5))


def test_a_noisy_reward_is_evaluated_again_at_a_repeated_sample():
    request = ask_for(make("nk30", "peaked"), deterministic=False, samples=128)
    (question,) = questions_of(request)[1]
    assert len(question.samples) == 128 > len(np.unique(question.samples, axis=0))


def test_many_categories_need_no_one_hot_rows():
    logits = np.zeros((3, 100_000))
    reply = from_function({"logits": logits, "samples": 64}, lambda q: q.samples.sum(1) / 1e5)
    assert method_of(reply) == "tilted+kernel"
    assert reply["expected_reward"] == pytest.approx(1.5, abs=0.4)


def test_a_noisy_problem_with_one_allowed_outcome_is_sampled():
    request = {"logits": np.zeros(20_000), "action_mask": np.arange(20_000) == 7, "samples": 8}
    reply = from_function(request, lambda question: question.samples + np.linspace(-1, 1, 8))
    assert not reply["gradient"].any()
    assert reply["expected_reward"] == pytest.approx(7)


@pytest.mark.parametrize("regime", ["rare", "spread"])
def test_a_close_fit_claims_no_knowledge_of_a_category_never_drawn(regime):
    rng = np.random.default_rng(0)
    tables = Tables([(d,) for d in range(10)], list(rng.normal(size=(10, 5))))
    rare = np.tile([-7.0, 0, 0, 0, 0], (10, 1))
    problem = Problem(
        "additive", rare if regime == "rare" else 4 * rng.normal(size=(10, 5)), tables
    )
    reply = from_function(ask_for(problem, 40, samples=128), answering(problem))
    within = np.abs(reply["gradient"] - problem.gradient()) <= reply["diagnostics"]["interval"]
    assert within.mean() > 0.93


def test_many_categories_need_no_one_hot_scores_for_the_error_bars():
    request = {"logits": np.zeros((3, 10_000)), "samples": 128}
    with torch.profiler.profile(profile_memory=True) as profile:
        from_function(request, lambda question: np.sin(question.samples.sum(1)))
    assert max(event.cpu_memory_usage for event in profile.events()) < 128 * 30_000
