"""Tensors on the wire: nested lists, a flat list or packed bytes. Each becomes a numpy array."""

import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import chain
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.limits import Limits

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

FLAT_KEYS = frozenset({"shape", "data"})
# Squares of rewards are summed over millions of rows, and must stay inside float64.
LARGEST_VALUE = 1e100

PACKED_DTYPES = {
    "float16": "<f2",
    "bfloat16": "<u2",
    "float32": "<f4",
    "float64": "<f8",
    "int32": "<i4",
    "int64": "<i8",
    "uint8": "u1",
    "bool": "u1",
    "bits": "u1",
}
_KIND_NAMES = {bool: "a boolean", NoneType: "null", str: "text", dict: "an object", list: "a list"}
_NUMBER_KINDS = frozenset({float, int})


def place(field: str, shape: tuple[int, ...], flat_index: int) -> str:
    """Name one element, as in `logits[3][0]`."""
    return field + "".join(f"[{index}]" for index in np.unravel_index(flat_index, shape))


def refuse_any(faults: Array, array: Array, field: str, rest: str) -> None:
    """Name the first faulty element and its value. `rest` goes on from there."""
    if faults.any():
        where = place(field, faults.shape, int(faults.argmax()))
        raise InvalidRequest(f"{where} is {describe(array[faults][0])}{rest}")


@contextmanager
def naming(noun: str, fields: Container[str], numbers: Array | None = None) -> Iterator[None]:
    """Say in words what the first index of a faulty place counts: `In row 3, rewards[3] ...`."""
    try:
        yield
    except InvalidRequest as error:
        field, _, rest = error.detail.partition("[")
        if field not in fields:
            raise
        index = rest.partition("]")[0]
        if numbers is not None and int(index) < len(numbers):
            index = str(numbers[int(index)])
        raise type(error)(f"In {noun} {index}, {error.detail}") from None


def pack_tensor(array: Array) -> dict[str, Any]:
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data
    return {"dtype": array.dtype.name, "shape": array.shape, "data": data}


def unpack_reply_tensor(packed: dict[str, Any]) -> Array:
    """A copy, which is writable, as callers expect of an array they were given."""
    array, shape = np.frombuffer(packed["data"], PACKED_DTYPES[packed["dtype"]]), packed["shape"]
    if packed["dtype"] == "bits":
        return np.unpackbits(array)[: math.prod(shape)].reshape(shape)
    return array.reshape(shape).copy()


def read_tensor(
    value: object,
    field: str,
    limits: Limits,
    *,
    booleans: bool = False,
    nulls: bool = False,
    ragged_hint: str = "Give every row the same length.",
    null_hint: str = "Send a number.",
) -> Array:
    """Read a tensor. Lists become float64, with null as NaN where `nulls` allows it."""
    if isinstance(value, dict) and value.keys() != FLAT_KEYS:
        array = _unpack(value, field, limits)
        if array.dtype == np.bool_ and not booleans:
            raise InvalidRequest(f"{field} is packed as bool. Send numbers.")
        return array
    if isinstance(value, dict):
        shape, items = _open_flat(value, field, limits)
    else:
        shape, items = _flatten(value, field, limits, ragged_hint)
    allowed = _NUMBER_KINDS | {bool if booleans else float, NoneType if nulls else float}
    if not set(map(type, items)) <= allowed:
        index, item = next((i, x) for i, x in enumerate(items) if type(x) not in allowed)
        if type(item) is dict:
            raise _object_for_list(place(field, shape, index))
        hint = null_hint if item is None else "Send a number."
        if isinstance(item, bytes | memoryview):
            hint = 'Send a typed array as {"dtype": "float32", "shape": [...], "data": its bytes}.'
        raise InvalidRequest(f"{place(field, shape, index)} is {_kind_name(item)}. {hint}")
    try:
        return np.array(items, dtype=np.float64).reshape(shape)
    except OverflowError:
        raise InvalidRequest(f"{field} holds an integer too large for float64.") from None


def is_empty(value: object) -> bool:
    """Whether it is a tensor without rows, in any form. `read_tensor` refuses those."""
    if isinstance(value, dict) and isinstance(shape := value.get("shape"), list):
        return shape[:1] == [0] and not value.get("data")
    return value == []


def read_finite(value: object, field: str, limits: Limits) -> Array:
    """Read a tensor of ordinary numbers, such as rewards, as float32 or float64."""
    return require_finite(as_floats(read_tensor(value, field, limits)), field)


def as_floats(array: Array) -> Array:
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def is_finite(array: Array) -> bool:
    # A NaN fails both comparisons, and two reductions allocate nothing.
    return float(array.min()) >= -LARGEST_VALUE and float(array.max()) <= LARGEST_VALUE


def require_finite(array: Array, field: str) -> Array:
    if not is_finite(array):
        faults = ~(np.abs(array, dtype=np.float64) <= LARGEST_VALUE)
        refuse_any(faults, array, field, f". Send finite numbers no larger than {LARGEST_VALUE:g}.")
    return array


def require_shape(array: Array, shape: tuple[int, ...], field: str, reason: str) -> Array:
    if array.shape != shape:
        raise InvalidRequest(
            f"{field} has shape {list(array.shape)} but needs {list(shape)}: {reason}."
        )
    return array


def describe(number: float) -> str:
    if math.isnan(number):
        return "NaN or null"
    return f"{number:g}".replace("inf", "Infinity")


def _kind_name(item: object) -> str:
    return _KIND_NAMES.get(type(item), "a number" if type(item) in _NUMBER_KINDS else "binary data")


def _flatten(
    value: object, field: str, limits: Limits, ragged_hint: str
) -> tuple[tuple[int, ...], list[Any]]:
    """Peel one axis at a time, so that the work on each element stays in C."""
    shape: tuple[int, ...] = ()
    items: list[Any] = [value]
    while type(items[0]) is list:
        length = len(items[0])
        if set(map(type, items)) != {list} or set(map(len, items)) != {length}:
            index, odd = next(
                (i, x) for i, x in enumerate(items) if type(x) is not list or len(x) != length
            )
            found = f"has length {len(odd)}" if type(odd) is list else f"is {_kind_name(odd)}"
            raise InvalidRequest(
                f"{place(field, shape, index)} {found}, but {place(field, shape, 0)} is a list "
                f"of {length}. {ragged_hint}"
            )
        if length == 0:
            raise InvalidRequest(f"{place(field, shape, 0)} is empty. Send at least one number.")
        shape += (length,)
        _check_size(shape, field, limits)
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    return shape, items


def _object_for_list(where: str) -> InvalidRequest:
    return InvalidRequest(
        f"{where} is an object, where a list is expected. In JavaScript, convert a typed array "
        "with Array.from(). A flat tensor has exactly shape and data, and a packed one adds dtype."
    )


def _check_size(shape: tuple[int, ...], field: str, limits: Limits) -> None:
    limits.check("max_depth", len(shape), f"Axes of {field}", "Flatten it.")
    # Capped so that an absurd shape still formats as a float.
    elements = min(math.prod(shape), 10**30)
    limits.check("max_elements", elements, f"Elements of {field}", "Split the request.")


def _read_shape(sizes: object, field: str, limits: Limits) -> tuple[int, ...]:
    if not isinstance(sizes, list) or not all(_is_size(size) for size in sizes[:64]):
        raise InvalidRequest(f"{field}.shape must be a list of whole numbers, each at least 1.")
    limits.check("max_depth", len(sizes), f"Axes of {field}", "Flatten it.")
    shape = tuple(map(int, sizes))
    _check_size(shape, field, limits)
    return shape


def _open_flat(
    flat: dict[str, object], field: str, limits: Limits
) -> tuple[tuple[int, ...], list[Any]]:
    shape, items = _read_shape(flat["shape"], field, limits), flat["data"]
    if not isinstance(items, list):
        raise InvalidRequest(
            f"{field}.data is {_kind_name(items)}, but must be a list. In JavaScript, convert a "
            "typed array with Array.from(). For packed bytes in msgpack, add dtype."
        )
    if len(items) != (needed := math.prod(shape)):
        raise InvalidRequest(
            f"{field}.data has {len(items):,} entries, but shape {list(shape)} needs {needed:,}. "
            "Send one flat list, in row-major order."
        )
    return shape, items


def _unpack(packed: dict[Any, Any], field: str, limits: Limits) -> Array:
    if packed.keys() != {"dtype", "shape", "data"}:
        raise _object_for_list(field)
    name, sizes, data = str(packed["dtype"]).lower(), packed["shape"], packed["data"]
    if name not in PACKED_DTYPES:
        raise InvalidRequest(f"{field}.dtype must be one of {', '.join(PACKED_DTYPES)}.")
    if not isinstance(data, bytes):
        raise InvalidRequest(
            f"{field}.data must be msgpack binary. To send a flat list, leave dtype out."
        )
    shape = _read_shape(sizes, field, limits)
    dtype, count = np.dtype(PACKED_DTYPES[name]), math.prod(shape)
    if len(data) != (needed := -(-count // 8) if name == "bits" else count * dtype.itemsize):
        raise InvalidRequest(
            f"{field}.data has {len(data):,} bytes, but {name} of shape {list(shape)} "
            f"needs {needed:,}."
        )
    array: Array = np.frombuffer(data, dtype)
    if name == "bfloat16":
        array = (array.astype(np.uint32) << 16).view(np.float32)
    elif name == "float16":
        array = array.astype(np.float32)
    elif name == "bool":
        array = array != 0
    elif name == "bits":
        array = np.unpackbits(array, count=count)
    return array.reshape(shape)


def _is_size(size: Any) -> bool:
    return type(size) in _NUMBER_KINDS and 1 <= size < 2**63 and size == int(size)
