"""What a call asks of its client.

Each call is a *flow*: a generator that yields commands and does no I/O, so one copy of it serves
both `Client` and `AsyncClient`.
"""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import httpx


@dataclass(slots=True)
class Pause:
    seconds: float


@dataclass(slots=True)
class Evaluate:
    """Call the user's function. `AsyncClient` also awaits what it returns."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass(slots=True)
class Wait:
    """Wait until a future is done, for `seconds` at most."""

    future: Future[None]
    seconds: float


Result = TypeVar("Result")
# A request is answered with its response, or with the httpx.RequestError that it met.
# Any other exception, Ctrl-C among them, is thrown into the flow, which may yield more to clean up.
Command: TypeAlias = httpx.Request | Pause | Evaluate | Wait
Flow: TypeAlias = Generator[Command, Any, Result]


class Progress(Generic[Result]):
    """A flow under way. After each command, set its `outcome` or the `error` that it raised."""

    result: Result

    def __init__(self, flow: Flow[Result]) -> None:
        self._flow = flow
        self.outcome: Any = None
        self.error: BaseException | None = None

    def next_command(self) -> Command | None:
        """None once there is a `result`."""
        outcome, error, self.outcome, self.error = self.outcome, self.error, None, None
        try:
            return self._flow.send(outcome) if error is None else self._flow.throw(error)
        except StopIteration as end:
            self.result = end.value
            return None
        except RuntimeError as wrapped:
            # A generator wraps the StopIteration of a reward function whose data has run out.
            if "generator raised StopIteration" in str(wrapped) and wrapped.__cause__:
                raise wrapped.__cause__ from None
            raise

    def close(self) -> None:
        self._flow.close()
