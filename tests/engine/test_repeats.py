"""A deterministic reward is asked about each of a problem's rows once."""

import numpy as np
import pytest
import torch

from gradmill_engine.backend.arrays import CPU_BACKEND
from gradmill_engine.backend.hashing import first_occurrences, hash_rows
from gradmill_engine.estimation import questions
from tests.support.engine import from_function


def rows_and_gradient(deterministic):
    asked = []

    def reward(question):
        asked.extend(zip(question.problems.tolist(), map(bytes, question.samples), strict=True))
        return np.sin(question.samples @ np.arange(1, 6) + question.problems)

    request = {"logits": np.zeros((3, 5)), "distribution": "bernoulli", "batched": True}
    request |= {"estimator": "rloo", "samples": 30, "seed": 0}
    reply = from_function(request | {"reward": {"deterministic": deterministic}}, reward)
    return asked, reply["gradient"]


@pytest.mark.parametrize("colliding", [False, True])
def test_only_equal_rows_of_one_problem_are_merged(monkeypatch, colliding):
    if colliding:
        monkeypatch.setattr(questions, "hash_rows", lambda *given: hash_rows(*given) % 2)
    (every, expected), (merged, gradient) = rows_and_gradient(False), rows_and_gradient(True)
    assert merged == list(dict.fromkeys(every)) != every
    np.testing.assert_array_equal(gradient, expected)


def test_bits_that_differ_only_in_the_last_byte_of_each_word_do_not_collide():
    patterns = torch.arange(2**12)[:, None] >> torch.arange(12) & 1
    samples = torch.zeros(1, 2**12, 96, dtype=torch.uint8)
    samples[0, :, 7::8] = patterns
    assert first_occurrences(hash_rows(samples, CPU_BACKEND), CPU_BACKEND).all()
