"""Calling the function of a search on one row, and reading its result."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

from gradmill.errors import InvalidRequest
from gradmill_protocol.wire.tensors import LARGEST_VALUE

Objective: TypeAlias = Callable[[Any], Any]
"""It gets one row: a dict in a study with `variables`, and otherwise an array of indices."""


class Trial(NamedTuple):
    sample: Any
    reward: float
    """NaN if it failed."""
    error: Exception | None
    seconds: float


class AwaitingOnLoop:
    """Lets a thread call a function that may be async, by awaiting its result on this loop."""

    def __init__(self, function: Objective) -> None:
        self._function, self._loop = function, asyncio.get_running_loop()
        self._awaited: set[Future[Any]] = set()

    def __call__(self, sample: Any) -> Any:
        if not inspect.isawaitable(result := self._function(sample)):
            return result
        # `wait_for` makes a coroutine of any awaitable.
        awaited = asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, None), self._loop)
        self._awaited.add(awaited)
        awaited.add_done_callback(self._awaited.discard)
        return awaited.result()

    def cancel(self) -> None:
        for awaited in list(self._awaited):
            awaited.cancel()


def evaluate(function: Objective, sample: Any) -> Trial:
    started = time.perf_counter()
    try:
        # A copy, in case the function changes its argument.
        result = function(sample.copy())
    except Exception as error:
        return Trial(sample, math.nan, error, time.perf_counter() - started)
    return Trial(sample, _as_reward(result), None, time.perf_counter() - started)


def _as_reward(result: Any) -> float:
    if inspect.iscoroutine(result):
        result.close()
        raise InvalidRequest("The function is async. Use AsyncClient, without an executor.")
    try:
        number = result.item() if hasattr(result, "item") else result
        reward = math.nan if result is None else float(number)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidRequest(
            f"The function returned a {type(result).__name__}. It gets one row, and returns one "
            "number, or None if the row failed."
        ) from None
    return reward if abs(reward) <= LARGEST_VALUE else math.nan
