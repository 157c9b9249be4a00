"""The evaluations that `maximize` has under way."""

import asyncio
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from gradmill.errors import InvalidRequest
from gradmill.flows import Evaluate, Flow, Wait
from gradmill_protocol.wire.tensors import LARGEST_VALUE, Array

Objective: TypeAlias = Callable[[Array], Any]

# On Windows, Ctrl-C is noticed only between waits.
_WAIT_S = 0.5


class Evaluation(NamedTuple):
    sample: Array
    reward: float
    """NaN if it failed."""
    error: Exception | None
    seconds: float


class Evaluations:
    """Runs on `workers` threads, on the caller's executor, or with one worker in this thread."""

    def __init__(self, function: Objective, workers: int, executor: Executor | None) -> None:
        self._function, self._executor = function, executor
        self._running: dict[Future[Evaluation], Array] = {}
        self._awaited: set[Future[Any]] = set()
        self._any_done: Future[None] = Future()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._threads: ThreadPoolExecutor | None = None
        if executor is None and workers > 1:
            self._threads = ThreadPoolExecutor(workers, "gradmill-maximize")

    def await_on(self, loop: asyncio.AbstractEventLoop) -> None:
        """The function may be async. No evaluation blocks that loop."""
        self._loop = loop
        if self._executor is None and self._threads is None:
            self._threads = ThreadPoolExecutor(1, "gradmill-maximize")

    @property
    def can_queue(self) -> bool:
        """Whether samples beyond the number of workers wait for one."""
        return self._threads is not None

    def __len__(self) -> int:
        return len(self._running)

    def start(self, sample: Array) -> None:
        future: Future[Evaluation] = Future()
        if self._executor is not None:
            future = self._executor.submit(_evaluate, self._function, sample)
        elif self._threads is not None:
            future = self._threads.submit(_evaluate, self._call, sample)
        self._running[future] = sample
        future.add_done_callback(self._wake)

    def wait(self) -> Flow[None]:
        """Until one has finished, or for a moment."""
        if self._executor is None and self._threads is None:
            future, sample = next(iter(self._running.items()))
            future.set_result((yield Evaluate(_evaluate, (self._function, sample))))
            return
        self._any_done = Future()
        if not any(future.done() for future in self._running):
            yield Wait(self._any_done, _WAIT_S)

    def next_finished(self) -> Evaluation | None:
        for future in self._running:
            if future.done() and future.exception() is None:
                del self._running[future]
                return future.result()
        return None

    def raise_if_broken(self) -> None:
        """Raises what is no failure of a row, such as SystemExit or a broken executor."""
        for future in self._running:
            if future.done():
                future.result()

    def stop(self) -> list[Array]:
        """Start no more. Returns the samples that will now bring no reward."""
        for awaited in list(self._awaited):
            awaited.cancel()
        lost = [f for f in self._running if f.cancel() or (f.done() and f.exception())]
        if self._threads is not None:
            self._threads.shutdown(wait=False)
        return [self._running.pop(future) for future in lost]

    def abandon(self) -> list[Array]:
        samples = list(self._running.values())
        self._running.clear()
        return samples

    def _wake(self, _: object) -> None:
        with suppress(InvalidStateError):
            self._any_done.set_result(None)

    def _call(self, sample: Array) -> Any:
        result = self._function(sample)
        if self._loop is None or not inspect.isawaitable(result):
            return result
        awaited = asyncio.run_coroutine_threadsafe(_awaiting(result), self._loop)
        self._awaited.add(awaited)
        try:
            return awaited.result()
        finally:
            self._awaited.discard(awaited)


async def _awaiting(result: Awaitable[Any]) -> Any:
    return await result


def _evaluate(function: Objective, sample: Array) -> Evaluation:
    started = time.perf_counter()
    try:
        # A copy, in case the function changes its argument.
        result = function(sample.copy())
    except Exception as error:
        return Evaluation(sample, math.nan, error, time.perf_counter() - started)
    return Evaluation(sample, _as_reward(result), None, time.perf_counter() - started)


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
