"""Every estimator in the catalog: seeds, routes, masks, chunks and the ends of each range."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gradmill_engine import estimate_from_tables, fuse_key, randomness
from gradmill_engine.estimation import schedule
from gradmill_engine.estimators import registry
from gradmill_protocol.catalog.estimators import CATALOG
from tests.engine.conformance.checks import assert_same_reply, assert_unbiased
from tests.engine.conformance.pairs import budget, choice, every_pair, every_table_pair, for_pairs
from tests.engine.conformance.problems import TableProblem
from tests.support.engine import DEVICE, from_function, from_tables, questions_of, validated

# For each distribution whose logits have a range, both ends of it and a value between.
RANGE_ENDS = {
    "poisson": [-1e300, -80.0, 16.1],
    "geometric": [1e300, 80.0, -7.0],
    "binomial": [-1e300, 80.0, 1e300],
    "negative_binomial": [-1e300, -80.0, 6.0],
    "normal": [[0.0, -99.9], [-1e20, 50.0], [1.0, -20.0]],
    "gamma": [[-4.0, 100.0], [30.0, 0.0], [-4.0, -50.0]],
    "tanh_normal": [[0.0, -99.9], [-1e20, 50.0], [30.0, 0.0]],
    "beta": [[-4.0, 18.0], [18.0, 18.0], [-4.0, -4.0]],
}


def assert_finite(reply):
    assert np.isfinite(reply["gradient"]).all() and np.isfinite(reply["expected_reward"])
    assert all(detail is not None for detail in reply["diagnostics"]["details"].values())
    if reply["diagnostics"]["status"] != "unresolved":
        assert np.isfinite(reply["diagnostics"]["interval"]).all()


def test_every_name_in_the_catalog_has_a_method():
    assert registry.ESTIMATORS.keys() == CATALOG.keys()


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


@every_table_pair
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_table_and_a_callback_that_looks_it_up_agree(name, problem, deterministic):
    if name == "auto" or CATALOG[name].needs_deterministic:
        # `auto` solves a table, so its callback must be given enough to enumerate.
        deterministic, samples = True, budget("exact" if name == "auto" else name, problem, 40)
    else:
        samples = budget(name, problem, 40, replicates=3)
    fields = {"estimator": choice(name), "samples": samples, "seed": 6}
    callback = from_function(problem.with_function(3, deterministic, **fields), problem.answer)
    assert_same_reply(from_tables(problem.with_table(3, **fields)), callback)


@every_pair
def test_finite_at_extreme_logits(name, problem):
    if problem.family in RANGE_ENDS:
        extremes = [replace(problem, logits=np.array(RANGE_ENDS[problem.family]), fields={})]
    elif problem.name == "mixed":
        ends = [
            [1e299, -1e4, 80, 0, -80, 1e4],
            RANGE_ENDS["normal"],
            RANGE_ENDS["poisson"],
            [80, -1e299, 1e4],
        ]
        logits = np.concatenate([np.ravel(part) for part in ends])
        extremes = [replace(problem, logits=logits, fields={})]
    else:
        signs = np.sign(problem.logits)
        extremes = [replace(problem, logits=scale * signs) for scale in (80.0, 1e4, 1e299)]
    for extreme in extremes:
        fields = {"estimator": name, "samples": budget(name, extreme, 16, 2), "seed": 7}
        assert_finite(from_function(extreme.with_function(**fields, state="new"), extreme.answer))


@every_pair
def test_finite_with_noise_at_the_ends_of_its_range(name, problem, monkeypatch):
    request = problem.with_function(estimator=name, samples=budget(name, problem, 16, 2), seed=7)
    rng, top = np.random.default_rng(0), 1 - 2.0**-53
    for ends in ([0.0], [top], [0.0, top]):

        def uniform(self, shape, ends=ends):
            return torch.tensor(rng.choice(ends, shape))

        monkeypatch.setattr(randomness.Generator, "uniform", uniform)
        assert_finite(from_function(request, problem.answer))
        if problem.name in ("ragged", "subset", "most_items"):
            assert_nothing_forbidden_is_asked(request, problem)


@for_pairs(lambda entry, problem: problem.name == "single" and entry.name != "arsm")
def test_finite_for_a_thousand_equal_logits_at_a_low_tau(name, problem):
    flat = TableProblem("flat", "categorical", np.zeros(1000), np.linspace(0, 1, 1000))
    estimator = choice(name) | ({"tau": 0.1} if "tau" in choice(name) else {})
    assert_finite(from_tables(flat.with_table(estimator=estimator, seed=14)))


@for_pairs(lambda entry, problem: problem.name == "grid")
def test_a_variable_with_one_category_has_no_gradient(name, problem):
    reply = from_tables({"logits": [[2.0]], "reward": {"table": [[3.0]]}, "estimator": name})
    np.testing.assert_allclose(reply["expected_reward"], 3.0)
    # The surrogates of `lax` and `rebar` add terms that cancel, but only to within rounding.
    np.testing.assert_allclose(reply["gradient"], 0.0, atol=1e-15)


def assert_nothing_forbidden_is_asked(request, problem):
    allowed = problem.fields["action_mask"]
    sizes = problem.fields.get("sizes", [len(allowed)])
    for question in questions_of(request)[1]:
        if problem.family == "subset":
            assert not question.samples[:, ~allowed].any()
        elif question.points is None:
            assert (question.samples < sizes).all()
            assert allowed[question.samples + np.cumsum(sizes) - sizes].all()
        else:
            assert not question.points[:, ~allowed].any()


@for_pairs(lambda entry, problem: problem.name in ("ragged", "ranking", "subset", "most_items"))
def test_forbidden_categories_are_never_asked_for_and_get_no_gradient(name, problem):
    request = problem.with_function(100, estimator=name, samples=budget(name, problem, 32), seed=8)
    assert_nothing_forbidden_is_asked(request, problem)
    gradient = from_function(request, problem.answer)["gradient"]
    assert not gradient[:, ~problem.fields["action_mask"]].any()


@for_pairs(lambda entry, problem: problem.name in ("ragged", "bits"))
@pytest.mark.parametrize("block_elements", [256, 16384])
def test_chunks_change_nothing(name, problem, block_elements, monkeypatch):
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", block_elements)
    fields = {"estimator": name, "samples": budget(name, problem, 44, 5), "seed": 9}
    if name == "auto":
        fields["samples"] = budget("exact", problem, 0)
    request = problem.with_table(3 if block_elements < 1000 else 40, **fields)
    small = from_tables(request, blocks_per_chunk=1)
    assert_same_reply(small, from_tables(request, blocks_per_chunk=4))
    assert_same_reply(small, from_tables(request, blocks_per_chunk=10_000))
    callback = problem.with_function(len(request["logits"]), **fields)
    assert_same_reply(small, from_function(callback, problem.answer))


@for_pairs(lambda entry, problem: entry.name != "auto" and not isinstance(problem, TableProblem))
def test_a_callback_in_many_chunks_is_asked_no_more_than_samples(name, problem, monkeypatch):
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", 64)
    samples = budget(name, problem, 50)
    request = problem.with_function(2, estimator=name, samples=samples, seed=15)
    estimate, questions = questions_of(request)
    rows = np.bincount(np.concatenate([question.problems for question in questions]))
    assert len(questions) > 1 and rows.max() <= samples
    reply = from_function(request, problem.answer)
    np.testing.assert_array_equal(reply["diagnostics"]["evaluations"], rows)
    assert reply["gradient"].shape == (estimate.policy.problems, *problem.logits.shape)


@every_table_pair
def test_fusing_changes_nothing(name, problem):
    fields = {"estimator": name, "samples": budget(name, problem, 16, 2)}
    other = replace(problem, logits=problem.logits[::-1] * 0.5, table=problem.table + 3)
    estimates = [
        validated(problem.with_table(seed=10, **fields)),
        validated(other.with_table(2, seed=11, **fields)),
        validated(problem.with_table(seed=12, **fields)),
    ]
    keys = {fuse_key(estimate)[0] for estimate in estimates}
    assert len(keys - {None}) <= 1
    if None not in keys:
        for estimate, fused in zip(estimates, estimate_from_tables(estimates, DEVICE), strict=True):
            assert_same_reply(fused, estimate_from_tables([estimate], DEVICE)[0])


@for_pairs(lambda entry, problem: problem.name == "ragged" and entry.unbiased)
def test_each_problem_of_a_batch_keeps_its_own_mask(name, problem):
    """The two kinds differ in their most allowed categories, and one has only 12 outcomes."""
    narrow = np.isin(np.arange(13), [1, 2, 4, 6, 7, 10, 11, 12])
    kinds = [problem, replace(problem, fields=problem.fields | {"action_mask": narrow})]
    request = problem.with_table(1200, estimator=name, samples=budget(name, problem, 16), seed=16)
    request["action_mask"][1::2] = narrow
    gradients = from_tables(request)["gradient"]
    for start, kind in enumerate(kinds):
        assert_unbiased(gradients[start::2], kind.gradient)
