"""The versioned format of everything kept outside a process: jobs, results, asks and `state`.

A record is one byte of version, then msgpack. An array is extension type 1: two bytes of header
length, a msgpack header of dtype and shape, then its bytes. Nothing is ever unpickled.
"""

from functools import cache
from typing import Any

import msgspec
import numpy as np

from gradmill_protocol.wire.errors import UnknownFormat

FORMAT_VERSION = 1

_ARRAY_EXTENSION = 1
_DTYPES = frozenset({"<f4", "<f8", "<i2", "<i4", "<i8", "|i1", "|u1", "|b1"})


def pack(value: object) -> bytes:
    return bytes([FORMAT_VERSION]) + _encoder.encode(value)


def unpack(record: bytes, kind: Any = Any) -> Any:
    """Open a record as `kind`. Raises UnknownFormat, or ValueError when it is damaged."""
    if not record:
        raise ValueError("an empty record")
    if record[0] != FORMAT_VERSION:
        raise UnknownFormat(
            f"This was stored in format {record[0]}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade the server; the record has been left as it is."
        )
    try:
        return _decoder(kind).decode(memoryview(record)[1:])
    except (msgspec.DecodeError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"a damaged record: {error}") from None


def _write_array(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.str not in _DTYPES:
        raise TypeError(f"cannot store {type(value).__name__}")
    header = msgspec.msgpack.encode((value.dtype.str, value.shape))
    data = np.ascontiguousarray(value).data
    return msgspec.msgpack.Ext(_ARRAY_EXTENSION, b"".join([len(header).to_bytes(2), header, data]))


def _read_array(code: int, data: memoryview) -> object:
    start = 2 + int.from_bytes(data[:2])
    dtype, shape = _header_decoder.decode(data[2:start])
    if code != _ARRAY_EXTENSION or dtype not in _DTYPES:
        raise ValueError("an unknown kind of array")
    # The copy aligns the data, and lets go of the record.
    return np.frombuffer(data[start:], dtype).reshape(shape).copy()


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=_read_array)


_encoder = msgspec.msgpack.Encoder(enc_hook=_write_array)
_header_decoder = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...]])
