"""Request documents: built from keyword arguments, and written as packed msgpack.

Their tensors may be lists, numpy arrays or torch tensors. torch is never imported.
"""

import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from gradmill.errors import InvalidRequest
from gradmill.fields import CompareFields, RewardSource, RewardTraits
from gradmill.state import RunState
from gradmill_protocol.wire import errors as refusals
from gradmill_protocol.wire.encoding import MSGPACK, encode
from gradmill_protocol.wire.limits import NO_LIMITS
from gradmill_protocol.wire.suggestions import nearest
from gradmill_protocol.wire.tensors import PACKED_DTYPES, Array, pack_tensor, read_tensor

_REWARD_FIELDS = RewardTraits.__annotations__ | RewardSource.__annotations__
_KEYWORDS = CompareFields.__annotations__.keys()
_TENSORS = frozenset(
    {"logits", "action_mask", "table", "rewards", "gradients", "rows"}
    | {"lengths", "actions", "behavior_log_probs", "values", "last_values", "next_values"}
    | {"mask", "terminated", "truncated", "episode_starts", "last_dones"}
    | {"advantages", "old_log_probs", "reference_logits"}
)
_HOLDERS_OF_TENSORS = frozenset({"reward", "baseline"})

_WIRE_DTYPES = frozenset(map(np.dtype, PACKED_DTYPES.keys() - {"bfloat16", "bits"}))
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def sampling_document(logits: Any, reward: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Put the keywords that describe the reward under `reward`, beside any that it holds."""
    if not isinstance(reward, Mapping | None):
        raise InvalidRequest(
            "reward= takes a function here only in `estimate`. For a tensor use table=, and "
            "for a callback url=; `serve_reward` makes a callback of a function."
        )
    document, options = {"logits": logits}, dict(reward or {})
    for name, value in fields.items():
        if name not in _KEYWORDS:
            # The server could not suggest `table`, which for it is a field of `reward`.
            raise InvalidRequest(f"Unknown keyword {name!r}. {nearest(name, _KEYWORDS)}")
        if name == "executor" and value is not None:
            raise InvalidRequest("executor= needs a function as reward=, in `estimate`.")
        if value is not None:
            (options if name in _REWARD_FIELDS else document)[name] = value
    return document | {"reward": options}


def write(document: Any) -> bytes:
    try:
        return encode(_for_wire(document), MSGPACK)
    except (TypeError, OverflowError, RecursionError, UnicodeError) as fault:
        raise InvalidRequest(f"The request cannot be encoded: {fault}.") from None


def _for_wire(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return plain(part)
    return {name: _field_for_wire(name, value) for name, value in part.items()}


def _field_for_wire(name: str, value: Any) -> Any:
    # `samples` is a count in an estimate, and a tensor in a study.
    if name in _TENSORS or (name == "samples" and isinstance(value, np.ndarray) and value.ndim):
        return _packed(value, name)
    if name == "study":
        return getattr(value, "name", value)
    if name in _HOLDERS_OF_TENSORS:
        return _for_wire(value)
    if name == "factors" and isinstance(value, list | tuple):
        return [_for_wire(_factor(factor)) for factor in value]
    return value.text if isinstance(value, RunState) else plain(value)


def _factor(factor: Any) -> Any:
    if isinstance(factor, tuple) and len(factor) == 2:
        return {"variables": factor[0], "table": factor[1]}
    return factor


def _packed(value: Any, field: str) -> Any:
    """A tensor for a msgpack body. bfloat16 travels as it is, in half the bytes of float32."""
    if _is_torch(value) and value.dtype == (torch := sys.modules["torch"]).bfloat16:
        bits = value.detach().to_dense().view(torch.int16).numpy(force=True)
        return pack_tensor(bits) | {"dtype": "bfloat16"}
    return as_array(value, field)


def as_array(value: Any, field: str) -> Any:
    """An array of a dtype that the wire has.

    What is no tensor (ragged lists, a None among numbers) stays plain data, for the server to
    refuse with a message that names the place.
    """
    if hasattr(value, "__array__"):
        return _with_wire_dtype(_to_numpy(value), field)
    if not isinstance(value, list | tuple | range):
        return plain(value)
    if (array := _from_lists(value, field)) is not None:
        return array
    if value and all(hasattr(item, "__array__") for item in value):
        rows = [_to_numpy(item) for item in value]
        if len({row.shape for row in rows}) == 1:
            return _with_wire_dtype(np.stack(rows), field)
    lists = plain(value)
    return lists if (array := _from_lists(lists, field)) is None else array


def plain(value: Any) -> Any:
    """Options and labels as Python's own types, whatever numbers or arrays they hold."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(value if _SCALARS.issuperset(map(type, value)) else map(plain, value))
    if hasattr(value, "log_prob"):
        raise InvalidRequest(
            f"A {type(value).__name__} object cannot be sent. Send its parameters as `logits`, and "
            'its name as `distribution`, as in estimate(p.logits, distribution="bernoulli").'
        )
    return _to_numpy(value).tolist() if hasattr(value, "__array__") else value


def whole_number(value: Any, name: str) -> int:
    if not (isinstance(value, Real) and float(value) >= 1 and value % 1 == 0):
        raise InvalidRequest(f"{name} must be a whole number, at least 1.")
    return int(float(value))


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _to_numpy(value: Any) -> Array:
    if not _is_torch(value):
        # A masked entry is sent as null. numpy would hand over the number that lies under it.
        return np.array(value.tolist(), object) if np.ma.is_masked(value) else np.asarray(value)
    torch, tensor = sys.modules["torch"], value.detach().to_dense()
    if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    array: Array = tensor.numpy(force=True)
    return array


def _with_wire_dtype(array: Array, field: str) -> Any:
    kind = array.dtype.kind
    if kind == "b" and field not in ("logits", "action_mask"):
        # Rewards such as `samples == target` count as 0 and 1.
        return array.view(np.uint8)
    if array.dtype in _WIRE_DTYPES:
        return array
    if kind in "OUS":
        return as_array(array.tolist(), field)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InvalidRequest(f"{field} has dtype {array.dtype}. Send real numbers.")
    return array.astype(np.float32 if kind not in "iu" and array.itemsize <= 4 else np.float64)


def _from_lists(value: Any, field: str) -> Array | None:
    try:
        return read_tensor(value, field, NO_LIMITS, booleans=field != "logits")
    except refusals.InvalidRequest:
        return None
