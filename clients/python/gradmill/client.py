"""The two clients. They only carry out commands; the logic is in `calls` and `jobs`.

They use httpx's transports directly. Its Client adds cookies and redirects, which no call needs,
and a reference cycle that keeps each request's tensors alive until the next garbage collection.
"""

import asyncio
import functools
import inspect
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, Concatenate, ParamSpec, Self

import httpx

from gradmill import calls, jobs
from gradmill.connections import connections_to
from gradmill.errors import InvalidRequest
from gradmill.flows import Command, Evaluate, Flow, Pause, Result
from gradmill.session import Session

Arguments = ParamSpec("Arguments")

DEFAULT_RETRIES = 8


def _blocking(
    call: Callable[Concatenate[Session, Arguments], Flow[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    def method(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.execute(call(self.session, *args, **kwargs))

    return functools.update_wrapper(method, call)


def _awaiting(
    call: Callable[Concatenate[Session, Arguments], Flow[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    async def method(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return await self.execute(call(self.session, *args, **kwargs))

    return functools.update_wrapper(method, call)


class Client:
    """Calls a Gradmill server. Threads may share one, and a forked process may keep using it.

    `url` and `api_key` default to GRADMILL_URL and GRADMILL_API_KEY. A request that is safe to
    repeat is sent again up to `retries` times, which by default spans about 25 seconds.
    `transport` replaces httpx's own, for TLS settings or a test.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retries: int = DEFAULT_RETRIES,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self.session = Session(url, api_key, retries)
        self._connections = connections_to(self.session.base, httpx.HTTPTransport, transport)

    estimate = _blocking(calls.estimate)
    ask = _blocking(calls.ask)
    tell = _blocking(calls.tell)
    rollouts = _blocking(calls.rollouts)
    compare = _blocking(calls.compare)
    estimators = _blocking(calls.estimators)
    ready = _blocking(calls.ready)
    send = _blocking(calls.send)
    submit = _blocking(jobs.submit)
    job = _blocking(jobs.look)
    wait = _blocking(jobs.wait)
    cancel = _blocking(jobs.cancel)

    def execute(self, flow: Flow[Result]) -> Result:
        """Carry out the commands of one call."""
        outcome = None
        with closing(flow):
            while True:
                try:
                    command = flow.send(outcome)
                except StopIteration as end:
                    result: Result = end.value
                    return result
                outcome = self._perform(command)

    def _perform(self, command: Command) -> Any:
        if isinstance(command, Pause):
            return time.sleep(command.seconds)
        if isinstance(command, Evaluate):
            try:
                if inspect.iscoroutine(result := command.function(*command.arguments)):
                    result.close()
                    raise InvalidRequest("The reward function is async. Use AsyncClient.")
            except (Exception, KeyboardInterrupt):
                self._perform(command.on_failure())
                raise
            return result
        try:
            # On a connection shared across a fork, each process could read the other's gradient.
            with self._connections.borrow(os.getpid()) as transport:
                response = transport.handle_request(command)
                response.read()
        except httpx.RequestError as fault:
            return fault
        return response

    def close(self) -> None:
        for transport in self._connections.idle(os.getpid()):
            transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. A reward function may be async; any other runs on the event loop."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retries: int = DEFAULT_RETRIES,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self.session = Session(url, api_key, retries)
        self._connections = connections_to(self.session.base, httpx.AsyncHTTPTransport, transport)

    estimate = _awaiting(calls.estimate)
    ask = _awaiting(calls.ask)
    tell = _awaiting(calls.tell)
    rollouts = _awaiting(calls.rollouts)
    compare = _awaiting(calls.compare)
    estimators = _awaiting(calls.estimators)
    ready = _awaiting(calls.ready)
    send = _awaiting(calls.send)
    submit = _awaiting(jobs.submit)
    job = _awaiting(jobs.look)
    wait = _awaiting(jobs.wait)
    cancel = _awaiting(jobs.cancel)

    async def execute(self, flow: Flow[Result]) -> Result:
        """Carry out the commands of one call."""
        outcome = None
        with closing(flow):
            while True:
                try:
                    command = flow.send(outcome)
                except StopIteration as end:
                    result: Result = end.value
                    return result
                outcome = await self._perform(command)

    async def _perform(self, command: Command) -> Any:
        if isinstance(command, Pause):
            return await asyncio.sleep(command.seconds)
        if isinstance(command, Evaluate):
            try:
                result = command.function(*command.arguments)
                return await result if inspect.isawaitable(result) else result
            except Exception:
                await self._perform(command.on_failure())
                raise
        try:
            with self._connections.borrow(asyncio.get_running_loop()) as transport:
                response = await transport.handle_async_request(command)
                await response.aread()
        except httpx.RequestError as fault:
            return fault
        return response

    async def close(self) -> None:
        for transport in self._connections.idle(asyncio.get_running_loop()):
            await transport.aclose()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
