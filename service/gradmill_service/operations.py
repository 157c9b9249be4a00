"""An operation of the API. Both its route and its part of the OpenAPI document are made from it."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from gradmill_service.backend import Backend
from gradmill_service.exchange import Exchange

Handler = Callable[[Backend, Exchange], Awaitable[None]]


@dataclass(frozen=True)
class Operation:
    handler: Handler
    method: str
    path: str
    reply: type[BaseModel] | None = None
    """None for plain text, or for a DELETE with no content."""
    request: type[BaseModel] | None = None
    errors: tuple[int, ...] = ()
    """Statuses besides those that follow from its path, its parameters and its body."""
    parameters: tuple[dict[str, Any], ...] = ()
    """Besides those in its path."""
    needs_body: bool = True
    status: int = 200
    unfinished: type[BaseModel] | None = None
    """The reply with status 202, where a 200 needs a further request."""

    @property
    def name(self) -> str:
        return self.handler.__name__

    @property
    def texts(self) -> dict[str, str]:
        """The handler's docstring. Its first sentence is the summary."""
        summary, _, rest = " ".join((inspect.getdoc(self.handler) or "").split()).partition(". ")
        return {"summary": summary, "description": rest}


class Routes(list[Operation]):
    """A module's operations."""

    def add(self, line: str, *models: Any, **details: Any) -> Callable[[Handler], Handler]:
        """Decorates the handler of "METHOD PATH". The rest are the fields of `Operation`."""
        method, path = line.split()

        def register(handler: Handler) -> Handler:
            self.append(Operation(handler, method, path, *models, **details))
            return handler

        return register
