"""What a call asks of its client.

Each call is a *flow*: a generator that yields commands and does no I/O, so one copy of it serves
both `Client` and `AsyncClient`.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import httpx


@dataclass(slots=True)
class Pause:
    seconds: float


@dataclass(slots=True)
class Evaluate:
    """Call the user's function. `AsyncClient` also awaits what it returns."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    on_failure: Callable[[], httpx.Request]
    """What to send, once and whatever the outcome, before the function's exception goes on."""


Result = TypeVar("Result")
# A request is answered with its response, or with the httpx.RequestError that it met.
Command: TypeAlias = httpx.Request | Pause | Evaluate
Flow: TypeAlias = Generator[Command, Any, Result]
