"""Exact replies without their tensors of zeros."""

import tracemalloc

import numpy as np
import pytest

from gradmill_engine import estimate_from_tables
from tests.service.wire import post, reply
from tests.support.engine import DEVICE, from_function, validated

TABLE = {"logits": [0, 1, 0.5], "reward": {"table": [1, 2, 3]}, "seed": 1}


def test_compact_is_full_without_the_zeros_of_an_exact_reply(embedded):
    def answer(level, **fields):
        return reply(post(embedded, "/v1/estimate", TABLE | fields | {"diagnostics": level}))

    full = answer("full")
    assert full["diagnostics"].pop("stderr") == full["diagnostics"].pop("interval") == [0, 0, 0]
    assert full["diagnostics"]["expected_reward_interval"] == 0
    assert answer("Compact") == full
    assert answer("compact", estimator="rloo") == answer("full", estimator="rloo")


def test_a_batch_that_is_only_partly_exact_keeps_its_errors():
    mask = np.arange(40) < np.array([[4], [40]])
    request = {"logits": np.zeros((2, 40)), "action_mask": mask, "batched": True, "seed": 0}
    request |= {"estimator": "unordered_set", "samples": 16, "reward": {"deterministic": True}}
    answer = from_function(request | {"diagnostics": "compact"}, lambda rows: 1.0 * rows.samples)
    assert answer["diagnostics"]["status"] == ["exact", "ok"]
    assert answer["diagnostics"]["interval"].any(1).tolist() == [False, True]


def test_the_zeros_are_never_allocated():
    logits = np.zeros((64, 20_000), np.float32)
    request = {"logits": logits, "batched": True, "reward": {"table": logits + 1}}

    def peak(level):
        estimate = validated(request | {"diagnostics": level})
        tracemalloc.start()
        estimate_from_tables([estimate], DEVICE)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak("compact") < 1.5 * logits.nbytes
    assert peak("full") > 3 * logits.nbytes


@pytest.mark.parametrize("reward", [{"table": [1, 2, 3]}, {"reward": lambda rows: 1.0 * rows}])
def test_the_sdk_restores_the_zeros_without_memory(client, reward):
    fields = reward | ({"deterministic": True} if "reward" in reward else {})
    figures = client.estimate(np.float32([0, 1, 0.5]), **fields).diagnostics
    for zeros in (figures.stderr, figures.interval):
        assert (zeros.tolist(), zeros.dtype, zeros.strides) == ([0, 0, 0], np.float32, (0,))


def test_the_sdk_keeps_to_a_level_that_is_asked_for(client):
    summary, full = (
        client.estimate([0, 1], table=[1, 2], diagnostics=level).diagnostics
        for level in ("summary", "full")
    )
    assert summary.stderr is None and summary.interval is None
    assert full.stderr.flags.writeable
