import base64
import hashlib

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradmill_protocol.wire.errors import InvalidRequest, InvalidState
from gradmill_protocol.work import stored
from gradmill_protocol.work.layout import Layout
from gradmill_protocol.work.state import State, read_state, write_state
from tests.protocol.test_tensors import anything, repeatable
from tests.support.engine import from_tables

LAYOUT = Layout("categorical", (3,))
REQUEST = {
    "logits": [0, 1, 0.5],
    "reward": {"table": [1, 2, 3]},
    "estimator": "reinforce",
    "seed": 0,
}
TEXT = write_state(State("reinforce", "categorical [3]", 5, {"baseline": np.array(2.5)}))


def with_checksum(record):
    return base64.urlsafe_b64encode(hashlib.sha256(record).digest()[:12] + record).decode()


def test_a_state_comes_back_even_with_a_line_ending():
    state = read_state(TEXT + "\r\n", "reinforce", LAYOUT)
    assert (state.step, state.learned) == (5, {"baseline": 2.5})


def test_each_step_of_a_run_draws_anew_from_the_same_seed():
    first = from_tables(REQUEST | {"estimator": "rloo", "state": "NEW"})
    second = from_tables(REQUEST | {"estimator": "rloo", "state": first["state"]})
    assert not np.array_equal(first["gradient"], second["gradient"])


@pytest.mark.parametrize(
    ("estimator", "layout"),
    [
        ("rloo", LAYOUT),
        ("reinforce", Layout("bernoulli", (3,))),
        ("reinforce", Layout("categorical", (4,))),
        ("reinforce", Layout("categorical", (3,), sizes=(1, 2))),
    ],
)
def test_a_state_made_for_something_else_is_refused(estimator, layout):
    with pytest.raises(InvalidState, match="was made for"):
        read_state(TEXT, estimator, layout)


@repeatable
@given(st.integers(0, len(TEXT) - 5), st.integers(0, 9), st.text(max_size=4))
def test_any_damage_is_noticed(start, length, patch):
    damaged = TEXT[:start] + patch + TEXT[start + length :]
    if damaged.strip() != TEXT:
        with pytest.raises(InvalidState):
            read_state(damaged, "reinforce", LAYOUT)


array_records = st.builds(
    lambda header, data: msgspec.msgpack.Ext(1, len(header).to_bytes(2) + header + data),
    st.builds(
        lambda *header: msgspec.msgpack.encode(header),
        st.sampled_from(["<f8", "<i8", "|b1", "O", ""]),
        st.lists(st.integers(-2, 3) | st.integers(-(2**63), 2**63), max_size=3),
    ),
    st.binary(min_size=8, max_size=8) | st.binary(max_size=24),
)


@repeatable
@given(st.dictionaries(st.sampled_from(["baseline", "other"]), array_records | anything), st.data())
def test_a_forged_state_is_served_or_refused(learned, data):
    forged = {"estimator": "reinforce", "layout": "categorical [3]", "step": 1, "learned": learned}
    try:
        record = stored.pack(forged)
    except OverflowError:
        record = data.draw(st.binary())
    try:
        reply = from_tables(REQUEST | {"state": with_checksum(record)})
    except InvalidRequest as refusal:
        assert refusal.code in ("invalid_state", "unknown_format", "overflow")
    else:
        assert np.isfinite(reply["gradient"]).all()


def test_a_later_format_gets_a_clear_error():
    record = bytes([stored.version_of(State) + 1]) + b"anything"
    with pytest.raises(InvalidState, match="Upgrade the server") as refusal:
        read_state(with_checksum(record), "reinforce", LAYOUT)
    assert refusal.value.code == "unknown_format"
