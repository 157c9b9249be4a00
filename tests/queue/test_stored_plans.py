"""Runs of every recipe of `auto`, as version 1 stored them; and plans that outlive their tuning."""

import json
import lzma

import numpy as np
import pytest
from msgspec.structs import asdict

from gradmill_engine import estimate_from_function, start_estimation
from gradmill_engine.estimation import schedule
from gradmill_engine.estimators import registry
from gradmill_protocol.validation import read_estimate
from gradmill_protocol.work import stored
from gradmill_protocol.work.digests import digest_of_request, full_digest, matches
from gradmill_protocol.work.state import State, read_state
from gradmill_queue import Job, formats
from gradmill_worker.jobs.asks import StoredAsk
from tests.engine.conformance.checks import LIMIT, assert_unbiased, standard_errors_off
from tests.engine.conformance.problems import TableProblem
from tests.queue.test_stored_runs import FIXTURES, reward
from tests.support.engine import DEVICE, LIMITS, as_answer, asked_by, questions_of, reply_from

STORED = stored.unpack(lzma.decompress((FIXTURES / "runs.v1.bin.xz").read_bytes()))
RUNS = STORED["runs"]
# Batches of independent repeats, whose mean can be held against the exact gradient.
REPEATED = [name for name in RUNS if "+" in name and "chunks" not in name]


def problem_of(name):
    request = json.loads(RUNS[name]["request"])
    logits, distribution = np.array(request["logits"][0]), request.get("distribution")
    sizes = [2] * len(logits) if distribution else [logits.shape[-1]] * len(np.atleast_2d(logits))
    angles = np.tensordot(np.arange(1, len(sizes) + 1) / 4, np.indices(sizes), 1)
    return TableProblem(name, distribution or "categorical", logits, np.sin(angles))


def tell_stored(name):
    run = RUNS[name]
    ask = formats.unpack(run["ask"], StoredAsk)
    answers = zip(run["rewards"], run["gradients"], strict=True)
    return reply_from(ask.estimate, zip(ask.questions, answers, strict=True), ask.plan)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_ask_gets_the_plan_that_the_release_chose(name):
    plan = formats.unpack(RUNS[name]["ask"], StoredAsk).plan
    assert asdict(plan.budget) | {"elements": 0} == RUNS[name]["plan"] | {"elements": 0}
    if recipe := RUNS[name]["recipe"]:
        read = {field: recipe[field] for field in recipe.keys() - {"singles", "pairs"}}
        assert {field: plan.recipe.get(field, 0) for field in read} == read


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_ask_agrees_with_its_stored_result(name):
    then, now = formats.unpack_outcome(RUNS[name]["result"]).reply, tell_stored(name)
    before, after = then["diagnostics"], now["diagnostics"]
    assert after["details"].get("method") == before["details"].get("method")
    assert list(after["evaluations"]) == list(before["evaluations"])
    if "+" not in name and "muprop" not in name:
        np.testing.assert_allclose(now["gradient"], then["gradient"], atol=1e-9)
        return
    # Today's surrogate, or baseline, may differ. On the same rows it stays within the interval.
    assert (np.abs(now["gradient"] - then["gradient"]) > before["interval"]).mean() < 0.03


@pytest.mark.parametrize("name", REPEATED)
def test_a_stored_ask_result_and_job_give_the_exact_gradient_on_average(name):
    work = formats.unpack(RUNS[name]["job"], Job).work
    result = formats.unpack_outcome(RUNS[name]["result"]).reply
    rerun = estimate_from_function(work, DEVICE, lambda question: as_answer(reward(question)))
    truth = problem_of(name).gradient
    for reply in (tell_stored(name), result, rerun):
        assert_unbiased(reply["gradient"], truth)
        assert standard_errors_off(reply["gradient"], 0.3 * truth) > LIMIT


@pytest.mark.parametrize("name", [name for name in RUNS if "history" in name])
def test_a_stored_state_keeps_its_rows(name):
    request = json.loads(RUNS[name]["request"])
    layout = formats.unpack(RUNS[name]["job"], Job).work.policy.layout
    before, after = (read_state(r["state"], "auto", layout) for r in (request, tell_stored(name)))
    assert (before.step, after.step) == (1, 2)
    assert after.learned["counts"].sum() > 1.2 * before.learned["counts"].sum() > 0


@pytest.mark.parametrize("case", [*RUNS.values(), *STORED["digests"]], ids=lambda case: "")
def test_a_repeat_of_a_stored_job_has_the_digest_that_was_stored(case):
    request = json.loads(case["request"])
    work = read_estimate(request, LIMITS, background=True)
    assert digest_of_request(work, seeded="seed" in request) == case["digest"]
    assert matches(case["digest"], full_digest(work, seeded="seed" in request))


def test_a_field_that_came_later_changes_the_digest():
    work = read_estimate(json.loads(STORED["digests"][2]["request"]), LIMITS, background=True)
    work.reward.on_missing = "drop"
    assert digest_of_request(work, seeded=False) != STORED["digests"][2]["digest"]


def test_each_kind_of_record_has_its_own_version():
    assert [stored.version_of(kind) for kind in (Job, StoredAsk, State)] == [3, 3, 1]


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("retuned", ["recipe", "block size"])
def test_retuning_between_an_ask_and_its_tell_changes_nothing(retuned, deterministic, monkeypatch):
    problem = problem_of("race+kernel")
    request = problem.with_function(300, deterministic, samples=12, seed=1)
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", 2**14)
    estimate, questions = questions_of(request)
    kept = stored.pack(StoredAsk(estimate, start_estimation([estimate], DEVICE).plan, questions))
    answered = [(question, problem.answer(question)) for question in questions]
    expected = reply_from(estimate, answered)["gradient"]

    if retuned == "recipe":
        # As if a surrogate had become too slow to be worth its while at this size.
        monkeypatch.setattr(registry, "choose_recipe", lambda estimate: None)
    else:
        monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", 2**12)
    plan = stored.unpack(kept, StoredAsk).plan
    assert start_estimation([estimate], DEVICE).plan != plan
    gradients = reply_from(estimate, answered, plan)["gradient"]
    np.testing.assert_array_equal(gradients, expected)
    assert_unbiased(gradients, problem.gradient)
    # A resumed job draws its rows again, and must get the same.
    again = asked_by(start_estimation([estimate], DEVICE, plan=plan))
    for first, second in zip(questions, again, strict=True):
        np.testing.assert_array_equal(first.samples, second.samples)
