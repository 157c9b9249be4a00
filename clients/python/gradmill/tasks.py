"""The pool in which a user's function runs, for `estimate` and for a study's search."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from typing import Any, Generic, TypeVar

from gradmill.session import Runtime

Label = TypeVar("Label")

_LONGEST_WAIT_S = 3600.0


class TaskPool(Generic[Label]):
    """Labelled tasks, collected in the order they end.

    `concurrent.futures.wait` would visit every task each time one ends. Without an executor there
    is one task at a time, and `wait` runs it in the caller's thread.
    """

    def __init__(self, executor: Executor | None, runtime: Runtime) -> None:
        self._executor, self._runtime = executor, runtime
        self._labels: dict[Future[Any], Label] = {}
        self._ended: deque[Future[Any]] = deque()
        self._wakeup: Future[None] = Future()

    def __len__(self) -> int:
        return len(self._labels)

    def submit(self, label: Label, function: Callable[..., Any], *arguments: Any) -> None:
        self._last = (function, *arguments)
        future = Future[Any]()
        try:
            if self._executor is not None:
                future = self._executor.submit(function, *arguments)
        except Exception as error:
            # As from a pool whose process has died. The tasks that have begun are still collected.
            future.set_exception(error)
        self._labels[future] = label
        future.add_done_callback(self._on_done)

    async def wait(self, seconds: float) -> None:
        """Wait until a task has ended, for `seconds` at most."""
        self._wakeup = Future()
        if self._executor is None:
            next(iter(self._labels)).set_result(await self._runtime.evaluate(*self._last))
        elif not self._ended:
            await self._runtime.wait(self._wakeup, min(seconds, _LONGEST_WAIT_S))

    def take_ended(self) -> list[tuple[Label, Future[Any]]]:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        return [(self._labels.pop(future), future) for future in ended if future in self._labels]

    def cancel(self, *, running_too: bool = False) -> list[Label]:
        """Drop the tasks that have not begun, and return their labels."""
        dropped = [future for future in self._labels if future.cancel() or running_too]
        return [self._labels.pop(future) for future in dropped]

    def _on_done(self, future: Future[Any]) -> None:
        self._ended.append(future)
        with suppress(InvalidStateError):
            self._wakeup.set_result(None)
