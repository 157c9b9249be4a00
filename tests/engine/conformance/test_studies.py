"""What `auto` learns from a study's rows adds no bias, however the rows were chosen."""

import numpy as np
import pytest
from msgspec.structs import replace

from gradmill_engine import start_estimation
from gradmill_protocol.validation.study_use import sizes_of, use_of
from tests.engine.conformance.checks import LIMIT, ROUNDING, assert_unbiased, standard_errors_off
from tests.engine.conformance.pairs import ALL_PROBLEMS, assert_honest_variance, with_noise
from tests.support.engine import DEVICE, asked_by, questions_of, reply_from
from tests.support.studies import study_of

CHOICES = [p for p in ALL_PROBLEMS if p.family in ("categorical", "bernoulli")]
SAMPLES = 8
WORTH_SAMPLING = [problem for problem in CHOICES if problem.table.size > SAMPLES]


def with_study(problem, copies, deterministic, samples=SAMPLES):
    """A batch of repeats, all after a study of only the best half of the outcomes. A request
    cannot be batched, but the engine takes it, and the repeats are then quick."""
    request = problem.with_function(copies, deterministic, samples=SAMPLES, seed=5)
    estimate, _ = questions_of(request)
    sizes = sizes_of(estimate.policy.layout)
    best = np.argsort(-problem.table.ravel())[: problem.table.size // 2]
    rewards = problem.table.ravel()[best]
    rewards = rewards + (not deterministic) * np.random.default_rng(0).normal(size=len(best))
    rows = np.transpose(np.unravel_index(best, sizes))
    study = study_of(sizes, deterministic=deterministic, samples=rows, rewards=rewards)
    return replace(estimate, samples=samples, study=use_of(study, study.rows, estimate))


def reply_to(estimate, answer):
    questions = asked_by(start_estimation([estimate], DEVICE))
    return reply_from(estimate, [(question, answer(question)) for question in questions])


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("problem", WORTH_SAMPLING, ids=lambda problem: problem.name)
def test_a_study_adds_no_bias_and_its_intervals_hold(problem, deterministic):
    answer = problem.answer if deterministic else with_noise(problem.answer)
    reply = reply_to(with_study(problem, 1000, deterministic), answer)
    assert reply["diagnostics"]["details"]["method"].endswith("+study")
    assert reply["unbiased"]
    assert_unbiased(reply["gradient"], problem.gradient)
    assert_honest_variance("auto", reply)
    widths = reply["diagnostics"]["interval"]
    covered = np.abs(reply["gradient"] - problem.gradient) <= widths + ROUNDING
    assert covered[~np.isnan(widths)].mean() > 0.85


@pytest.mark.parametrize("problem", WORTH_SAMPLING, ids=lambda problem: problem.name)
def test_the_check_would_reject_the_studys_rows_alone(problem):
    sampled = reply_to(with_study(problem, 1000, True), problem.answer)["gradient"]
    alone = reply_to(with_study(problem, None, True, samples=0), problem.answer)
    assert not alone["unbiased"]
    assert standard_errors_off(sampled, alone["gradient"]) > LIMIT
