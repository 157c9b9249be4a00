"""Checking the rewards that a callback or a `tell` sends back."""

from typing import Any

import numpy as np
from msgspec import Struct

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array, read_finite, require_shape


class Expected(Struct, frozen=True):
    """The shape of a right answer. `point_shape` is None when no gradients are due."""

    rows: int
    point_shape: tuple[int, ...] | None


def read_answer(document: Any, expected: Expected, limits: Limits) -> tuple[Array, Array | None]:
    """Return float64 rewards and gradients. Raises InvalidRequest, which never quotes the body."""
    if not isinstance(document, dict) or document.get("rewards") is None:
        raise InvalidRequest('The answer must be an object such as {"rewards": [0.3, 1.0]}.')
    rewards = _read_rows(document["rewards"], "rewards", limits)
    if rewards.ndim > 1:
        raise InvalidRequest(
            f"rewards has shape {list(rewards.shape)}, but each row earns one number. "
            "For independent problems, each with its own reward, set `batched`."
        )
    if rewards.shape != (expected.rows,):
        found = f"has {len(rewards):,} entries" if rewards.ndim else "is a single number"
        raise InvalidRequest(
            f"rewards {found}, but there are {expected.rows:,} rows. "
            "Send a list with one reward for each row, in order."
        )
    if expected.point_shape is None:
        return rewards, None
    if document.get("gradients") is None:
        raise InvalidRequest(
            "gradients is missing. Send the reward's gradient at each of `points`."
        )
    gradients = _read_rows(document["gradients"], "gradients", limits)
    shape = (expected.rows, *expected.point_shape)
    return rewards, require_shape(gradients, shape, "gradients", "the shape of `points`")


def _read_rows(value: object, field: str, limits: Limits) -> Array:
    try:
        return read_finite(value, field, limits).astype(np.float64, copy=False)
    except InvalidRequest as error:
        raise with_first_index(error, field, "row") from None


def with_first_index(error: InvalidRequest, field: str, noun: str) -> InvalidRequest:
    """Say in words what the first index of a faulty place counts: `In row 3, rewards[3] ...`."""
    if not error.detail.startswith(f"{field}["):
        return error
    index = error.detail[len(field) + 1 :].partition("]")[0]
    return type(error)(f"In {noun} {index}, {error.detail}")
