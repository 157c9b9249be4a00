import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradmill_protocol.requests import CompareRequest, Reward, RolloutsRequest
from gradmill_protocol.validation import read_compare, read_estimate, read_rollouts
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.work import stored
from tests.protocol.test_tensors import LIMITS, anything, repeatable

TABLE = {"logits": [0, 1, 0.5], "reward": {"table": [1, 2, 3]}, "seed": 1}
URL = "http://127.0.0.1:1/never-called"
CALLBACK = TABLE | {"reward": {"url": URL}}


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"estimator": " RLOO "}, {"estimator": {"name": "rloo"}}),
        ({"samples": 64.0}, {"samples": 64}),
        ({"samples": None, "state": None, "temperature": None}, {}),
        ({"distribution": "Categorical", "diagnostics": "FULL"}, {}),
        ({"action_mask": [1, 0.0, 1]}, {"action_mask": [True, False, True]}),
    ],
)
def test_other_spellings_give_the_same_work(written, clean):
    first, second = (read_estimate(TABLE | fields, LIMITS) for fields in (written, clean))
    assert stored.pack(first) == stored.pack(second)


@pytest.mark.parametrize(
    ("reward", "samples"), [({"table": [[0, 1]] * 100}, 808), ({"url": URL}, 256)]
)
def test_the_default_budget_rises_only_for_a_table(reward, samples):
    request = {"logits": [0] * 100, "distribution": "bernoulli", "estimator": "ram"}
    assert read_estimate(request | {"reward": reward}, LIMITS).samples == samples


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (TABLE | {"sample": 4}, "Did you mean 'samples'"),
        (TABLE | {"samples": True}, "samples.*boolean"),
        (TABLE | {"samples": 1, "estimator": "rloo"}, "at least 2"),
        (TABLE | {"seed": 2**53}, "seed"),
        (TABLE | {"sizes": [2, 2]}, "sums to 4"),
        (TABLE | {"action_mask": [1, 0.5, 1]}, r"action_mask\[1\]"),
        (TABLE | {"temperature": 1e-308}, "temperature"),
        (TABLE | {"problem_ids": ["a"]}, "needs `batched`"),
        (TABLE | {"reward": {"table": [1, 2]}}, r"shape \[2\]. It needs \[3\]"),
        (TABLE | {"reward": {"table": [1, 2, 1e200]}}, r"reward.table\[2\]"),
        (TABLE | {"reward": {"table": [1, 2, 3], "url": URL}}, "exactly one"),
        (TABLE | {"reward": {"table": [1, 2, 3], "max_rows": 5}}, "max_rows is no option"),
        (TABLE | {"reward": {"factors": [{"variables": [1], "table": [1]}]}}, "variable 1"),
        (TABLE | {"reward": {"factors": [{"variables": [0, 0], "table": [[1]]}]}}, "twice"),
        (TABLE | {"reward": {"factors": [{"variables": [True], "table": [1]}]}}, "not a boolean"),
        (TABLE | {"reward": {"factors": [{"variables": [-1], "table": [1]}]}}, "equal to 0"),
        (TABLE | {"reward": {"factors": [{"variables": [], "table": 1}]}}, "at least 1 item"),
        (TABLE | {"reward": {"factors": [{"variables": [0], "tabel": [1]}]}}, "mean 'table'"),
        (TABLE | {"distribution": "poisson"}, "Tables serve"),
        (CALLBACK | {"estimator": "exact"}, "deterministic.*would work: auto"),
        (CALLBACK | {"distribution": "poisson", "logits": [0, 40]}, r"logits\[1\]"),
        (CALLBACK | {"distribution": {"name": "ranking", "k": 4}}, "only 3 items"),
        (CALLBACK | {"distribution": "binomial"}, "total_count"),
        (CALLBACK | {"distribution": "normal"}, "last axis of 2"),
        (TABLE | {"reward": {"url": "ftp://127.0.0.1/x"}}, "reward.url"),
        (TABLE | {"reward": {"url": URL, "headers": {"A": "b\r\nC: d"}}}, "one line"),
        (TABLE | {"reward": {"url": URL, "headers": {"HOST": "a"}}}, "worker sets"),
        (TABLE | {"reward": {"url": URL, "context": {"n": 2**70}}}, "64 bits"),
    ],
)
def test_refusals_name_the_cause(request_, words):
    with pytest.raises(InvalidRequest, match=words):
        read_estimate(request_, LIMITS)


numbers = st.integers(-1, 3) | st.floats()
plausible = st.recursive(numbers, lambda x: st.lists(x, min_size=2, max_size=3), max_leaves=9)
PLAYED = {"rewards": [[1, 0]] * 2, "logits": [[[0, 0]] * 2] * 2, "actions": [[0, 1]] * 2}


def changes(model):
    names = st.sampled_from(list(model.model_fields))
    return st.dictionaries(names, plausible | anything, max_size=2)


def assert_storable_or_refused(reader, request):
    try:
        work = reader(request, LIMITS)
    except InvalidRequest as refusal:
        assert len(refusal.detail.encode()) < 600
    else:
        record = stored.pack(work)
        assert stored.pack(stored.unpack(record, type(work))) == record


@repeatable
@given(st.sampled_from([TABLE, CALLBACK]), changes(CompareRequest), changes(Reward))
def test_any_estimate_is_storable_or_refused(request, fields, reward):
    for reader in (read_estimate, read_compare):
        assert_storable_or_refused(reader, request | fields)
        assert_storable_or_refused(reader, request | {"reward": request["reward"] | reward})


@repeatable
@given(changes(RolloutsRequest))
def test_any_rollouts_are_storable_or_refused(fields):
    assert_storable_or_refused(read_rollouts, PLAYED | fields)
