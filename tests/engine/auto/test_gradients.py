"""What `auto` does with a reward that offers its gradient, and with two samples of values."""

import numpy as np
import pytest

from benchmarks.gradients.cases import Case
from gradmill_engine.estimators.registry import choose_estimator
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.validation import read_ask
from gradmill_protocol.work.state import read_state
from testbed.wire import on_the_wire
from tests.engine.conformance.checks import assert_unbiased
from tests.engine.conformance.pairs import bent, policy_of, problem_named
from tests.support.engine import LIMITS, from_function

OFFERED = {"differentiable": True, "deterministic": True}
NOISY = {"differentiable": True}
CORRECTED = "corrected_reinmax"


def estimate_of(problems, samples, reward, logit=0.0, **fields):
    request = {"logits": np.full((problems, 50), logit), "distribution": "bernoulli"}
    request |= {"batched": True, "samples": samples, "reward": reward, **fields}
    return read_ask(on_the_wire(request), LIMITS).estimate


@pytest.mark.parametrize(
    ("problems", "samples", "reward", "fields", "method"),
    [
        (100, 2, OFFERED, {}, CORRECTED),
        (100, 2, NOISY, {}, "disarm"),
        (100, 2, {}, {}, "disarm"),
        (100, 3, {}, {}, "rloo"),
        (100, 3, NOISY, {}, CORRECTED),
        (1, 2, OFFERED, {}, "disarm"),
        (1, 2, OFFERED, {"state": "new"}, CORRECTED),
        (1, 8, OFFERED, {}, "tilted+kernel"),
        (1, 256, OFFERED, {}, CORRECTED),
        (1, 16, NOISY, {}, CORRECTED),
        (1, 32, NOISY, {}, "tilted+kernel"),
        (1, 2048, OFFERED, {}, "tilted+kernel"),
        (100, 16, OFFERED, {"logit": 9.0}, "race+kernel"),
        (100, 16, OFFERED, {"precision": 0.1}, "race+kernel"),
        (100, 16, NOISY | {"per_example": True}, {}, "tilted+kernel"),
        (50_000, 4, OFFERED, {}, "rloo"),
        (1, 2, NOISY, {"distribution": "normal", "logits": np.zeros((1, 2))}, "pathwise"),
        (1, 2, NOISY, {"distribution": "poisson"}, "rloo"),
    ],
)
def test_the_method_follows_from_the_request(problems, samples, reward, fields, method):
    assert choose_estimator(estimate_of(problems, samples, reward, **fields)).label == method


@pytest.mark.parametrize(
    ("name", "samples", "differentiable", "method"),
    [
        ("bits", 2, False, "disarm"),
        ("bits", 2, True, CORRECTED),
        ("ragged", 8, True, CORRECTED),
        ("normal", 4, True, "pathwise"),
        ("gamma", 4, True, "pathwise"),
    ],
)
def test_each_method_is_named_and_has_no_bias(name, samples, differentiable, method):
    problem = bent(problem_named(name))
    request = problem.with_function(3000, samples=samples, differentiable=differentiable)
    reply = from_function(request, problem.answer)
    assert reply["estimator"] == reply["diagnostics"]["details"]["method"] == method
    assert_unbiased(reply["gradient"], problem.gradient)
    assert samples < 8 or set(reply["diagnostics"]["status"]) == {"ok"}


def test_gradients_cut_the_error_of_values_alone():
    case, values = Case("cos40", "mid"), {"differentiable": False}
    with_gradients = case.squared_error(100, 1, samples=8)
    assert with_gradients < case.squared_error(100, 1, samples=8, reward=values) / 5


def test_one_state_serves_a_run_whose_method_changes():
    problem, state, methods = problem_named("bits"), "new", []
    for differentiable in (False, True, False, True):
        request = problem.with_function(samples=16, state=state, differentiable=differentiable)
        reply = from_function(request, problem.answer)
        state, methods = reply["state"], [*methods, reply["estimator"]]
    learned = read_state(state, "auto", policy_of(problem).layout).learned
    assert methods == ["auto", CORRECTED] * 2
    assert learned["replicates"] == 8 and learned["counts"][0] > 16


def test_the_price_covers_the_points():
    ours, named = (
        price_of(estimate_of(2000, 4, OFFERED, estimator=e)) for e in ("auto", CORRECTED)
    )
    assert ours.seconds >= named.seconds and ours.peak_bytes >= named.peak_bytes
