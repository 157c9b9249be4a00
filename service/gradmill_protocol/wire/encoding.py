"""Request and reply bodies, as JSON or msgpack."""

import codecs
from typing import Any

import jiter
import msgspec
import numpy as np
import orjson

from gradmill_protocol.wire.errors import UnreadableBody
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import pack_tensor

JSON = "application/json"
MSGPACK = "application/msgpack"
PROBLEM = "application/problem+json"

_PACK_HINT = "Send large tensors packed, in msgpack."
_LONGEST_REASON = 120
_MAP_MARKERS = bytes([*range(0x80, 0x90), 0xDE, 0xDF])
_LIST_MARKERS = bytes([*range(0x90, 0xA0), 0xDC, 0xDD])
_BLOB_MARKERS = bytes([0xC4, 0xC5, 0xC6, 0xD9, 0xDA, 0xDB])
# A msgpack float takes 5 or 9 bytes; this turns the limit on values into one on bytes.
_BYTES_PER_VALUE = 5
# A list or map costs several times a number's memory and decoding time.
_VALUES_PER_CONTAINER = 2


def encode(document: object, media_type: str) -> bytes:
    """Write plain data holding numpy arrays. NaN is null in JSON; arrays are packed in msgpack."""
    if media_type == MSGPACK:
        return _msgpack_encoder.encode(document)
    return orjson.dumps(document, default=_for_json, option=orjson.OPT_SERIALIZE_NUMPY)


def decode(body: bytes, media_type: str, limits: Limits | None = None) -> Any:
    """Read a body. With `limits`, one that would become too many objects is refused unread."""
    try:
        if limits is not None and len(body) * _VALUES_PER_CONTAINER > limits.max_list_values:
            count = _count_msgpack if media_type == MSGPACK else _count_json
            limits.check("max_list_values", count(body, limits), "Values in lists", _PACK_HINT)
        if media_type == MSGPACK:
            return msgspec.msgpack.decode(body)
        # Unlike orjson, this parser reads the -Infinity that Python's own encoder writes.
        # By default its cache would fill with ids and callbacks' headers.
        text = body.removeprefix(codecs.BOM_UTF8)
        return jiter.from_json(text, catch_duplicate_keys=True, cache_mode="keys")
    except (ValueError, TypeError, OverflowError, msgspec.DecodeError) as error:
        # The parser quotes a repeated key in full.
        reason = str(error)[:_LONGEST_REASON]
        raise UnreadableBody(f"The body is not valid {media_type}: {reason}.") from None
    except RecursionError:
        raise UnreadableBody("The body is nested too deeply.") from None


def _count_json(body: bytes, limits: Limits) -> int:
    return body.count(b",") + _VALUES_PER_CONTAINER * (body.count(b"[") + body.count(b"{"))


def _count_msgpack(body: bytes, limits: Limits) -> int:
    """Estimate the values outside packed tensors, without building them."""
    count, parts = 0, [(msgspec.Raw(body), 0)]
    while parts and count <= limits.max_list_values:
        part, depth = parts.pop()
        view = memoryview(part)
        if view[0] in _BLOB_MARKERS:
            continue
        # Packed data lies no deeper than request, reward, factors, factor, table.
        length = _declared_length(view)
        opens = depth < 5 and length <= limits.max_factors
        if opens and view[0] in _MAP_MARKERS:
            inner = list(msgspec.msgpack.decode(part, type=dict[str, msgspec.Raw]).values())
        elif opens and view[0] in _LIST_MARKERS and _starts_with_map(view):
            inner = msgspec.msgpack.decode(part, type=list[msgspec.Raw])
        else:
            count += _count_unpacked(view, limits)
            continue
        # Opening a part in Python is slow, so it is charged as many values.
        count += 16 * length
        parts += [(item, depth + 1) for item in inner]
    return count


def _count_unpacked(view: memoryview, limits: Limits) -> int:
    by_size = max(len(view) // _BYTES_PER_VALUE, _declared_length(view))
    if by_size > limits.max_list_values:
        return by_size
    # Bytes inside floats look like markers too, about one in eight: still under `by_size`.
    markers = len(view) - len(bytes(view).translate(None, _MAP_MARKERS + _LIST_MARKERS))
    return max(by_size, markers * 3 // 2)


def _header_size(view: memoryview) -> int:
    return {0xDC: 3, 0xDE: 3, 0xDD: 5, 0xDF: 5}.get(view[0], 1)


def _declared_length(view: memoryview) -> int:
    if 0x80 <= view[0] < 0xA0:
        return view[0] & 0x0F
    return int.from_bytes(view[1 : _header_size(view)])


def _starts_with_map(view: memoryview) -> bool:
    start = _header_size(view)
    return start < len(view) and view[start] in _MAP_MARKERS


def _for_json(value: object) -> object:
    if isinstance(value, np.ndarray) and not (value.ndim and value.flags.c_contiguous):
        return np.ascontiguousarray(value) if value.ndim else value.item()
    raise TypeError(f"cannot encode {type(value).__name__}")


def _for_msgpack(value: object) -> object:
    if isinstance(value, np.ndarray):
        return pack_tensor(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"cannot encode {type(value).__name__}")


_msgpack_encoder = msgspec.msgpack.Encoder(enc_hook=_for_msgpack)
