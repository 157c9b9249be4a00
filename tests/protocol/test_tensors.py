import contextlib
import math

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gradmill_protocol.wire.encoding import JSON, MSGPACK, decode, encode
from gradmill_protocol.wire.errors import InvalidRequest, LimitExceeded, UnreadableBody
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import PACKED_DTYPES, read_tensor

LIMITS = Limits()
repeatable = settings(derandomize=True, deadline=None, max_examples=150)

tensors = arrays.arrays(
    st.sampled_from(["float16", "float32", "float64", "int32", "int64", "uint8", "bool"]),
    arrays.array_shapes(min_dims=0, max_dims=4),
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
anything = st.recursive(
    scalars, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=8
)
nearly_packed = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(list(PACKED_DTYPES)) | anything,
        "shape": st.lists(st.integers(-1, 4) | st.integers() | st.floats(), max_size=70) | anything,
        "data": st.binary(max_size=32) | anything,
    }
)


@repeatable
@given(tensors)
def test_a_packed_tensor_comes_back_even_when_transposed(array):
    value = decode(encode(array.T, MSGPACK), MSGPACK)
    np.testing.assert_array_equal(read_tensor(value, "x", LIMITS, booleans=True), array.T)


@repeatable
@given(arrays.arrays("float64", arrays.array_shapes(min_dims=0), elements=st.floats(-1e300, 1e300)))
def test_json_keeps_every_bit(array):
    value = decode(encode(array.T, JSON), JSON)
    np.testing.assert_array_equal(read_tensor(value, "x", LIMITS), array.T)


def test_bfloat16_is_read_as_torch_reads_it():
    bits = np.arange(2**16, dtype="<u2")
    packed = {"dtype": "BFloat16", "shape": [2.0**16], "data": bits.tobytes()}
    expected = torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16).float()
    np.testing.assert_array_equal(read_tensor(packed, "x", LIMITS), expected)


@repeatable
@given(anything | nearly_packed)
def test_any_value_is_a_tensor_or_gets_a_short_refusal(value):
    try:
        array = read_tensor(value, "logits", LIMITS)
    except InvalidRequest as refusal:
        assert "logits" in refusal.detail and len(refusal.detail) < 400
    else:
        assert array.size and array.dtype.kind in "fiu"


@repeatable
@given(st.binary(), st.sampled_from([JSON, MSGPACK]), st.sampled_from([4, 10**6]))
def test_any_bytes_are_read_or_refused(body, media_type, most_values):
    with contextlib.suppress(UnreadableBody, LimitExceeded):
        limited = decode(body, media_type, Limits(max_list_values=most_values))
        assert repr(limited) == repr(decode(body, media_type))


def test_json_reads_a_byte_order_mark_and_pythons_infinity():
    assert decode(b"\xef\xbb\xbf[-Infinity,\r\n1]", JSON) == [-math.inf, 1]


@pytest.mark.parametrize("media_type", [JSON, MSGPACK])
@pytest.mark.parametrize("item", [0.5, [], {}])
def test_too_many_listed_values_are_refused(item, media_type):
    limits = Limits(max_list_values=1000)
    few, many = ({"reward": {"factors": [{"table": [item] * n}]}} for n in (300, 1500))
    assert decode(encode(few, media_type), media_type, limits) == few
    with pytest.raises(LimitExceeded, match="packed"):
        decode(encode(many, media_type), media_type, limits)


@pytest.mark.parametrize("item", [1, -1, 300, -(2**40), 0.5, None, "a", "\u02d9" * 40])
@pytest.mark.parametrize("rows", [1, 7, 500])
def test_msgpack_values_are_counted_whatever_their_width_and_nesting(item, rows):
    lists = [[0], *[[item] * (3500 // rows)] * rows]
    body = encode({"scopes": lists, "table": np.zeros(99)}, MSGPACK)
    assert decode(body, MSGPACK, Limits(max_list_values=3530 + rows))["scopes"] == lists
    with pytest.raises(LimitExceeded, match=r"MAX_LIST_VALUES.*packed"):
        decode(body, MSGPACK, Limits(max_list_values=3499))


def test_packed_data_does_not_count_as_listed_values():
    table = np.full(10**5, 0x90, np.uint8)
    body = encode({"reward": {"factors": [{"table": table}] * 2}}, MSGPACK)
    assert decode(body, MSGPACK, Limits(max_list_values=1000)) == msgspec.msgpack.decode(body)
