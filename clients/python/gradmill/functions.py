"""How a Python reward function is called, and how its result is read."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from gradmill.errors import InvalidRequest
from gradmill.fields import RewardFunction
from gradmill.tensors import as_array
from gradmill_protocol.wire.replies import RewardCall


def arguments_for(call: RewardCall, batched: bool) -> tuple[Any, ...]:
    rows = call.samples if call.points is None else call.points
    return (rows, call.problems) if batched else (rows,)


def with_minibatch_seeds(function: RewardFunction, call: RewardCall) -> RewardFunction:
    """A `per_example` reward that has a parameter `minibatch_seeds` gets them."""
    if call.minibatch_seeds is None:
        return function
    # A torch module shows its parameters on `forward`.
    if (
        "minibatch_seeds"
        not in inspect.signature(getattr(function, "forward", function)).parameters
    ):
        return function
    return partial(function, minibatch_seeds=call.minibatch_seeds)


def answer_from(result: Any, call: RewardCall) -> dict[str, Any]:
    """A function returns rewards, or (rewards, gradients), which suits every estimator."""
    gradients = None
    if isinstance(result, Mapping):
        result, gradients = result.get("rewards"), result.get("gradients")
    elif isinstance(result, tuple) and len(result) == 2 and _has_rows(result[0]):
        result, gradients = result
    if result is None:
        raise InvalidRequest("The reward function returned None. Return one reward for each row.")
    answer = {"rewards": as_array(result, "rewards")}
    if call.points is None or gradients is None:
        return answer
    return answer | {"gradients": as_array(gradients, "gradients")}


def require_gradients(answer: dict[str, Any], call: RewardCall) -> dict[str, Any]:
    if call.points is not None and "gradients" not in answer:
        raise InvalidRequest(
            "This estimator needs reward gradients. Return (rewards, gradients) from the reward "
            "function, or use gradmill.torch, which takes them by autograd."
        )
    return answer


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
