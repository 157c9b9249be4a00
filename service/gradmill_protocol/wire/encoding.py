"""Request and reply bodies, as JSON or msgpack, and the times in them."""

import codecs
import re
import time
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
# A list or map costs several times a number's memory, and stepping over a blob far more time.
_VALUES_PER_CONTAINER, _VALUES_PER_BLOB = 2, 8

# How a msgpack value may begin, and the bytes that follow: floats, long lists and maps, integers,
# small extensions and short texts. The items of a list or a map are values of their own.
_WIDTHS = {b"\xcb": 8, b"\xca": 4, b"\xdc": 2, b"\xdd": 4, b"\xde": 2, b"\xdf": 4}
_WIDTHS |= {bytes([0xCC + kind]): 2 ** (kind % 4) for kind in range(8)}
_WIDTHS |= {bytes([0xD4 + kind]): 1 + 2**kind for kind in range(5)}
_WIDTHS |= {bytes([0xA0 + length]): length for length in range(32)}
# These are tried in order, and few encoders use this form for under 32 bytes.
_WIDTHS |= {bytes([0xD9, length]): length for length in (*range(32, 256), *range(32))}
_ONE_BYTE = rb"[\x00-\x9f\xc0-\xc3\xe0-\xff]"
_VALUE = b"|".join([_ONE_BYTE, *(b"%s.{%d}" % (re.escape(k), n) for k, n in _WIDTHS.items())])
_RUN_LENGTH = 1024
# The rest are blobs, whose length takes this many bytes. An extension has one more, for its type.
_BLOBS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xDA: 2, 0xDB: 4}


def encode(document: object, media_type: str) -> bytes:
    """Write plain data holding numpy arrays. NaN is null in JSON; arrays are packed in msgpack."""
    if media_type == MSGPACK:
        return _msgpack_encoder.encode(document)
    return orjson.dumps(document, default=_for_json, option=orjson.OPT_SERIALIZE_NUMPY)


def decode(body: bytes, media_type: str, limits: Limits | None = None) -> Any:
    """Read a body. With `limits`, one that would become too many objects is refused unread."""
    if limits is not None and len(body) * _VALUES_PER_CONTAINER > (most := limits.max_list_values):
        count = _count_msgpack(body, most) if media_type == MSGPACK else _count_json(body)
        limits.check("max_list_values", count, "Values in lists", _PACK_HINT)
    try:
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


def _count_json(body: bytes) -> int:
    return body.count(b",") + _VALUES_PER_CONTAINER * (body.count(b"[") + body.count(b"{"))


def _count_msgpack(body: bytes, most: int) -> int:
    """Count the values without building them, and stop once there are more than `most`."""
    value = re.compile(_VALUE, re.DOTALL)
    run = re.compile(b"(?:%s){1,%d}" % (_VALUE, _RUN_LENGTH), re.DOTALL)
    count = at = 0
    while at < len(body) and count <= most:
        if size := _BLOBS.get(marker := body[at]):
            at += 1 + size + int.from_bytes(body[at + 1 : at + 1 + size]) + (0xC7 <= marker <= 0xC9)
            count += _VALUES_PER_BLOB
        elif found := run.match(body, at):
            start, at = found.span()
            count += _RUN_LENGTH if value.match(body, at) else len(value.findall(body, start, at))
        else:
            # The body is cut short, which the decoder reports.
            break
    return count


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


def rfc3339(timestamp: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))
