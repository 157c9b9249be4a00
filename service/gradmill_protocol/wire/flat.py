"""Flat JSON tensors, such as {"shape": [2, 3], "data": [1, 2, 3, 4, 5, 6]}.

Typed languages can declare those, and not lists of unknown depth. A caller that sends one is
answered with them.
"""

from typing import TypeGuard

import numpy as np

FLAT_KEYS = frozenset({"shape", "data"})
# A worker adds this key to the reply of a flat request, because the call that fetches the reply
# (a job's GET, or a tell) may hold no tensor. It is never sent.
WANTS_FLAT = "_flat"

# These hold the caller's own data, whatever it looks like.
_OPAQUE = frozenset({"context", "headers"})


def has_flat_tensor(part: object) -> bool:
    """Whether a decoded request holds one."""
    if isinstance(part, dict):
        if part.keys() == FLAT_KEYS:
            return True
        return any(has_flat_tensor(value) for key, value in part.items() if key not in _OPAQUE)
    return _holds_objects(part) and any(map(has_flat_tensor, part))


def for_caller(part: object, flat: bool | None) -> object:
    """A reply without its marks. `flat` is None in msgpack, where tensors are always packed."""
    if isinstance(part, dict):
        if flat is not None and WANTS_FLAT in part:
            flat = True
        return {
            key: value if key in _OPAQUE else for_caller(value, flat)
            for key, value in part.items()
            if key != WANTS_FLAT
        }
    if isinstance(part, np.ndarray) and part.dtype == np.bool_:
        # A worker's mark for compact samples of bits, which a caller reads as numbers.
        if flat is None:
            return {"dtype": "bits", "shape": part.shape, "data": np.packbits(part).data}
        part = part.view(np.uint8)
    if flat and isinstance(part, np.ndarray):
        return {"shape": part.shape, "data": part.reshape(-1)}
    return [for_caller(item, flat) for item in part] if _holds_objects(part) else part


def _holds_objects(part: object) -> TypeGuard[list[object]]:
    return isinstance(part, list) and bool(part) and isinstance(part[0], dict)
