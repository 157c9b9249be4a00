"""Tensors with an entry for each step. A step that is cut out may hold anything."""

from collections.abc import Iterable

import numpy as np

from gradmill_protocol.wire import tensors
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, refuse_any
from gradmill_protocol.work.layout import Layout

_FLAGS = frozenset({"mask", "terminated", "truncated", "episode_starts", "last_dones"})
# float32 log-probabilities of certain actions come out a little above 0.
_LOG_PROB_ROUNDING = 1e-4


def read_steps(
    model: object, names: Iterable[str], limits: Limits, ragged_hint: str, prefix: str = ""
) -> dict[str, Array]:
    """Those of a model's fields that were sent, with null as NaN. All but flags become floats."""
    arrays = {}
    for name in names:
        if (value := getattr(model, name)) is not None:
            booleans = name in _FLAGS or name == "rewards"
            array = tensors.read_tensor(
                value, prefix + name, limits, booleans=booleans, nulls=True, ragged_hint=ragged_hint
            )
            arrays[name] = array if name in _FLAGS else tensors.as_floats(array)
    return arrays


def finite(array: Array, live: Array | None, field: str) -> Array:
    """Finite at every step. One that is not `live` keeps any ordinary number that it holds."""
    if tensors.is_finite(array):
        return array
    return tensors.require_finite(cleared(array, live), field)


def as_flags(array: Array, live: Array | None, field: str) -> Array:
    """Booleans, from those or from 0 and 1."""
    if array.dtype == np.bool_:
        return array
    flags: Array = array == 1
    faults, hint = (array != 0) != flags, ". Send true or false, or 1 or 0."
    refuse_any(faults if live is None else faults & live, array, field, hint)
    return flags


def check_log_probs(log_probs: Array, live: Array | None, layout: Layout, field: str) -> Array:
    """Return them with 0 at the steps that are not live."""
    log_probs = tensors.require_finite(cleared(log_probs, live), field)
    if layout.discrete:
        hint = ", which is above 0. Send logarithms of probabilities."
        refuse_any(log_probs > _LOG_PROB_ROUNDING, log_probs, field, hint)
    return log_probs


def cleared(array: Array, live: Array | None) -> Array:
    """With 0 at the steps that are not live."""
    if live is None:
        return array
    live = live.reshape(live.shape + (1,) * (array.ndim - live.ndim))
    return np.where(live, array, array.dtype.type(0))


def fits(array: Array, shape: tuple[int, ...]) -> bool:
    """Libraries differ in whether one number for each step has a last axis of 1."""
    return array.shape in (shape, (*shape, 1)) or (*array.shape, 1) == shape


def shaped(array: Array, shape: tuple[int, ...], field: str, reason: str) -> Array:
    if fits(array, shape):
        return array.reshape(shape)
    return tensors.require_shape(array, shape, field, reason)
