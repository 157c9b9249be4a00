"""The generated clients and the RL examples. `make clients` and `make grpo` run the slow ones."""

import json
import re
import sys

import numpy as np
import pytest

from tests.examples.running import run
from tests.service.wire import THREE_ARMS_GRADIENT


@pytest.fixture(scope="module")
def make(embedded, tmp_path_factory):
    options = [f"BUILD={tmp_path_factory.mktemp('clients')}", f"PYTHON={sys.executable}"]
    return lambda *words: run(embedded, "make", "-C", "../generated", "--no-print-directory", *options, *words)


@pytest.mark.parametrize(
    "language", ["go", *(pytest.param(name, marks=pytest.mark.slow) for name in ("java", "typescript"))]
)
def test_a_generated_client_gets_gradients_and_advantages(make, language):
    printed = json.loads(make(language))
    np.testing.assert_allclose(printed["gradients"], [THREE_ARMS_GRADIENT] * 3, atol=1e-6)
    assert printed["seed"] == 2**53 - 1
    assert printed["advantages"] == [0.75, 1, 1.25, 1]


@pytest.mark.parametrize("seed", range(1, 6))
def test_ppo_from_go_learns_golf(make, seed):
    output = make("ppo", f"ARGS=--seed={seed}")
    strokes = [float(mean) for mean in re.findall(r"(\S+) strokes a hole", output)]
    assert strokes[0] > 7 and strokes[-1] <= 4 and "solved after" in output


def test_slates_are_learned_from_logs(embedded, python):
    old, new, estimate, interval = map(float, re.findall(r"\d\.\d+", python(embedded, "slates.py")))
    assert new > 1.3 * old
    # An interval is two standard errors, so this is about five.
    assert abs(estimate - new) < 2.5 * interval < new - old


@pytest.mark.slow
def test_grpo_teaches_a_language_model(embedded, python):
    rewards = [float(mean) for mean in re.findall(r"reward (\S+),", python(embedded, "grpo.py"))]
    assert rewards[-1] > rewards[0] + 0.5
