"""Flows as methods: of the two clients, and of the studies that they open."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from gradmill.flows import Flow, Result

Arguments = ParamSpec("Arguments")
SessionT = TypeVar("SessionT", covariant=True)
Executed = TypeVar("Executed", covariant=True)


class Executing(Protocol[SessionT, Executed]):
    @property
    def session(self) -> SessionT:
        """The first argument of its flows."""

    def execute(self, flow: Flow[Any], /) -> Executed: ...


def blocking(
    call: Callable[Concatenate[SessionT, Arguments], Flow[Result]],
) -> Callable[Concatenate[Executing[SessionT, Any], Arguments], Result]:
    def method(
        self: Executing[SessionT, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return self.execute(call(self.session, *args, **kwargs))

    return functools.update_wrapper(method, call)


def awaiting(
    call: Callable[Concatenate[SessionT, Arguments], Flow[Result]],
) -> Callable[Concatenate[Executing[SessionT, Any], Arguments], Coroutine[Any, Any, Result]]:
    async def method(
        self: Executing[SessionT, Awaitable[Result]],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return await self.execute(call(self.session, *args, **kwargs))

    return functools.update_wrapper(method, call)
