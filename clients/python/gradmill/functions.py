"""How a Python reward function is called, and how its result is read."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from gradmill.documents import as_array
from gradmill.errors import InvalidRequest
from gradmill.fields import RewardFunction
from gradmill_protocol.wire.replies import RewardCall
from gradmill_protocol.wire.tensors import Array


def arguments_for(call: RewardCall, batched: bool) -> tuple[Any, ...]:
    rows = call.samples if call.points is None else call.points
    if call.categories:
        # `auto` may use gradients at one step and values at the next, and the function gets points.
        rows = one_hot(call, call.categories, call.sizes)
    return (rows, call.problems) if batched else (rows,)


def one_hot(call: RewardCall, categories: int, sizes: list[int] | None) -> Array:
    """Categorical samples as points, whose last axis has `categories` entries."""
    assert call.samples is not None
    columns = call.samples + np.cumsum([0, *sizes[:-1]]) if sizes else call.samples[..., None]
    dtype = np.float64 if call.weights is None else call.weights.dtype
    points = np.zeros((*columns.shape[:-1], categories), dtype)
    np.put_along_axis(points, columns.astype(np.int64), 1.0, -1)
    return points


def with_seeds(
    function: RewardFunction, call: RewardCall, rows: slice = slice(None)
) -> RewardFunction:
    """A `seeded` reward gets the seeds of its rows, in 64 bits so that it can derive others. A
    `per_example` one gets `minibatch_seeds` if it has that parameter."""
    if call.seeds is not None:
        return partial(function, seeds=call.seeds[rows].astype(np.int64))
    if call.minibatch_seeds is not None and "minibatch_seeds" in _signature(function).parameters:
        return partial(function, minibatch_seeds=call.minibatch_seeds)
    return function


def require_seeds_parameter(function: RewardFunction) -> None:
    try:
        _signature(function).bind_partial(seeds=None)
    except TypeError:
        raise InvalidRequest(
            "With seeded=True, the reward function needs a parameter named `seeds`, as in "
            "reward(samples, seeds). It gets one seed for each row."
        ) from None


def _signature(function: RewardFunction) -> inspect.Signature:
    # A torch module shows its parameters on `forward`.
    return inspect.signature(getattr(function, "forward", function))


def count_terms(fields: Mapping[str, Any]) -> int:
    """The number of terms in a request that the server has accepted, or 0 without any."""
    if isinstance(terms := fields.get("terms"), Mapping):
        terms = terms.get("count") or len(terms["scopes"])
    return int(terms or 0)


def answer_from(result: Any, call: RewardCall) -> dict[str, Any]:
    """A function returns rewards, or (rewards, gradients), which suits every estimator."""
    gradients = None
    if isinstance(result, Mapping):
        result, gradients = result.get("rewards"), result.get("gradients")
    elif isinstance(result, tuple) and len(result) == 2 and _has_rows(result[0]):
        result, gradients = result
    if result is None:
        raise InvalidRequest("The reward function returned None. Return one reward for each row.")
    answer = {"rewards": as_array(widen_failed_rows(result), "rewards")}
    if call.points is None or gradients is None:
        return answer
    return answer | {"gradients": as_array(gradients, "gradients")}


def widen_failed_rows(result: Any) -> Any:
    """Among rows of several terms or examples, a row that failed may be one None or NaN."""
    if not isinstance(result, list | tuple) or not (whole := list(filter(_has_rows, result))):
        return result
    nans = [math.nan] * len(whole[0])
    return [nans if row is None or (not _has_rows(row) and row != row) else row for row in result]


def require_gradients(answer: dict[str, Any], call: RewardCall) -> dict[str, Any]:
    if call.points is not None and "gradients" not in answer:
        raise InvalidRequest(
            "This estimator needs reward gradients. Return (rewards, gradients) from the reward "
            "function, or use gradmill.torch, which takes them by autograd."
        )
    return answer


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
