"""A GPU keeps its bookkeeping in torch rather than numpy. That runs on a CPU too."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gradmill_engine.backend import arrays
from gradmill_engine.estimation import schedule
from tests.engine.conformance.problems import PROBLEMS
from tests.support.engine import from_function, from_tables

TABLES = [p for p in PROBLEMS if p.distribution in ("categorical", "bernoulli")]
every_problem = pytest.mark.parametrize("problem", TABLES, ids=lambda problem: problem.name)


@every_problem
@pytest.mark.parametrize("block_elements", [16, 2**19])
@pytest.mark.parametrize(("name", "samples"), [("exact", 200), ("rloo", 20), ("ram", 210)])
def test_bookkeeping_in_torch_gives_the_same_reply(
    name, samples, block_elements, problem, monkeypatch
):
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", block_elements)
    fields = {"estimator": name, "samples": samples, "seed": 0}

    def figures():
        replies = [
            from_tables(problem.with_table(3, **fields)),
            from_function(problem.with_function(3, **fields), problem.answer),
        ]
        return [reply | reply["diagnostics"] for reply in replies]

    in_numpy = figures()
    monkeypatch.setattr(arrays, "CPU_BACKEND", replace(arrays.CPU_BACKEND, xp=torch))
    for found, expected in zip(figures(), in_numpy, strict=True):
        assert found["status"] == expected["status"]
        for key in ("gradient", "expected_reward", "evaluations", "variance"):
            np.testing.assert_allclose(found[key], expected[key], atol=1e-12)
        # A square root turns rounding of 1e-16 in a variance of 0 into 1e-8.
        np.testing.assert_allclose(found["interval"], expected["interval"], atol=1e-7)


@every_problem
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_fit_in_torch_gives_the_same_reply(deterministic, problem, monkeypatch):
    request = problem.with_function(3, deterministic, estimator="auto", samples=12, seed=0)
    expected = from_function(request, problem.answer)
    monkeypatch.setattr(arrays, "CPU_BACKEND", replace(arrays.CPU_BACKEND, xp=torch))
    found = from_function(request, problem.answer)
    # It is in float32.
    np.testing.assert_allclose(found["gradient"], expected["gradient"], rtol=1e-4, atol=1e-5)
    intervals = (reply["diagnostics"]["interval"] for reply in (found, expected))
    np.testing.assert_allclose(*intervals, rtol=1e-3, atol=1e-5)
