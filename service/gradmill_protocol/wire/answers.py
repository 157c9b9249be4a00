"""Checking the rewards that a callback or a `tell` sends back."""

from typing import Any

import numpy as np
from msgspec import Struct

from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import (
    LARGEST_VALUE,
    Array,
    naming,
    read_tensor,
    require_finite,
    require_shape,
)

REFUSAL_HINT = 'Send a number, or set `on_missing` to "drop" or to the reward that a failure earns.'


class Expected(Struct, frozen=True):
    """The shape of a right answer. `point_shape` is None when no gradients are due."""

    rows: int
    point_shape: tuple[int, ...] | None
    seconds: float = 0.0
    peak_bytes: int = 0
    """Of an ask: the price of turning its rewards into a gradient."""
    per_example: bool = False
    in_study: bool = False
    """Of an ask: its rewards also go into a study."""
    terms: int = 0
    fit_seconds: float = 0.0
    """Of an ask: the part of `seconds` that a GPU would save."""


def read_answer(
    document: Any, expected: Expected, limits: Limits, row_numbers: Array | None = None
) -> tuple[Array, Array | None]:
    """Return float64 rewards and gradients. Raises InvalidRequest, which never quotes the body.

    A null reward becomes NaN, and its row's gradient 0. `on_missing` is applied later.
    Where the answer is for some of the rows, an error names a row by its `row_numbers`.
    """
    with naming("row", ("rewards", "gradients"), row_numbers):
        rewards, gradients = _read_answer(document, expected, limits)
        missing = np.isnan(rewards)
        require_finite(np.where(missing, 0.0, rewards) if missing.any() else rewards, "rewards")
        return rewards, None if gradients is None else require_finite(gradients, "gradients")


def read_finite_rows(
    document: Any, expected: Expected, limits: Limits
) -> tuple[Array, Array | None, Array]:
    """As `read_answer`, but it leaves numbers out of range as they are, and says which rows have
    none: [rows] of booleans."""
    rewards, gradients = _read_answer(document, expected, limits)
    finite = np.asarray(~(np.abs(rewards) > LARGEST_VALUE).reshape(len(rewards), -1).any(1))
    if gradients is not None:
        finite &= (np.abs(gradients) <= LARGEST_VALUE).reshape(len(rewards), -1).all(1)
    return rewards, gradients, finite


def _read_answer(document: Any, expected: Expected, limits: Limits) -> tuple[Array, Array | None]:
    if not isinstance(document, dict) or document.get("rewards") is None:
        raise InvalidRequest('The answer must be an object such as {"rewards": [0.3, 1.0]}.')
    if expected.terms or expected.per_example:
        rewards = _read_columns(document["rewards"], expected.terms, limits)
    elif (rewards := _read_rows(document["rewards"], "rewards", limits)).shape[1:] == (1,):
        rewards = rewards[:, 0]
    elif rewards.ndim > 1:
        raise InvalidRequest(
            f"rewards has shape {list(rewards.shape)}, but each row earns one number, so send "
            f"[{expected.rows}], in the rows' order. That holds with `batched` too, where each row "
            "belongs to one problem. If the columns are parts of a sum, set reward.terms to their "
            "number. For one reward for each example of a minibatch, set reward.per_example."
        )
    if rewards.shape[:1] != (expected.rows,):
        found = f"has {len(rewards):,} entries" if rewards.ndim else "is a single number"
        raise InvalidRequest(
            f"rewards {found}, but there are {expected.rows:,} rows. "
            "Send a list with one reward for each row, in order."
        )
    missing = np.isnan(rewards)
    # NaN has many bit patterns, and a repeated answer is recognised by its bytes.
    rewards = np.where(missing, np.nan, rewards)
    if expected.point_shape is None:
        return rewards, None
    shape = (expected.rows, *expected.point_shape)
    failed = missing if missing.ndim == 1 else np.asarray(missing.any(1))
    return rewards, _read_gradients(document, shape, failed, limits)


def _read_columns(value: object, terms: int, limits: Limits) -> Array:
    """[rows, terms], or else [rows, examples]. If every row is one null, there is one column."""
    if isinstance(value, list) and (rows := [row for row in value if isinstance(row, list)]):
        nulls = [None] * len(rows[0])
        limits.check("max_elements", len(value) * len(nulls), "Elements of rewards", "Send fewer.")
        value = [nulls if row is None else row for row in value]
    rewards = _read_rows(value, "rewards", limits)
    if rewards.ndim and rewards.shape[1:] in ((), (1,)) and (terms == 1 or np.isnan(rewards).all()):
        return rewards.reshape(-1, 1)
    if terms and rewards.shape[1:] != (terms,):
        raise InvalidRequest(
            f"rewards has shape {list(rewards.shape)}, but reward.terms makes it [rows, {terms}]. "
            "Send each row's terms, and do not add them up."
        )
    if not terms and (rewards.ndim != 2 or rewards.shape[1] < 2):
        raise InvalidRequest(
            f"rewards has shape {list(rewards.shape)}, but with `per_example` it is "
            "[rows, examples], with at least two examples. Do not average them."
        )
    return rewards


def _read_gradients(
    document: dict[str, Any], shape: tuple[int, ...], missing: Array, limits: Limits
) -> Array:
    if (given := document.get("gradients")) is None:
        if missing.all():
            return np.zeros(shape)
        raise InvalidRequest(
            "gradients is missing. Send the reward's gradient at each of `points`."
        )
    if isinstance(given, list) and len(given) == len(missing) and missing.any():
        zeros = np.zeros(shape[1:]).tolist()
        given = [zeros if gone else row for row, gone in zip(given, missing, strict=True)]
    gradients = _read_rows(given, "gradients", limits)
    require_shape(gradients, shape, "gradients", "the shape of `points`")
    if missing.any():
        gradients = gradients.copy()
        gradients[missing] = 0.0
    return gradients


def _read_rows(value: object, field: str, limits: Limits) -> Array:
    return read_tensor(value, field, limits, nulls=True).astype(np.float64, copy=False)
