"""The two clients. They only carry out steps; the logic is in `calls` and `jobs`."""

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
from gradmill.errors import InvalidRequest
from gradmill.server import Server
from gradmill.steps import Evaluate, Pause, Result, Steps

Arguments = ParamSpec("Arguments")

DEFAULT_RETRIES = 8
# Idle connections go before the server's 75 s, or a request could meet one that is just closing.
_POOL = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=50)


def _blocking(
    call: Callable[Concatenate[Server, Arguments], Steps[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    def method(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.run(call(self.server, *args, **kwargs))

    return functools.update_wrapper(method, call)


def _awaiting(
    call: Callable[Concatenate[Server, Arguments], Steps[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    async def method(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return await self.run(call(self.server, *args, **kwargs))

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
        self.server = Server(url, api_key, retries)
        self._connect = functools.partial(httpx.Client, transport=transport, limits=_POOL)
        self._http, self._process = self._connect(), os.getpid()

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

    def run(self, steps: Steps[Result]) -> Result:
        """Carry out the steps of one call."""
        outcome = None
        with closing(steps):
            while True:
                try:
                    step = steps.send(outcome)
                except StopIteration as end:
                    result: Result = end.value
                    return result
                outcome = self._take(step)

    def _take(self, step: httpx.Request | Pause | Evaluate) -> Any:
        if isinstance(step, Pause):
            return time.sleep(step.seconds)
        if isinstance(step, Evaluate):
            if inspect.iscoroutine(result := step.function(*step.arguments)):
                result.close()
                raise InvalidRequest("The reward function is async. Use AsyncClient.")
            return result
        if self._process != os.getpid():
            # On a connection shared with the parent, each could read the other's gradient.
            self._http, self._process = self._connect(), os.getpid()
        try:
            return self._http.send(step)
        except httpx.RequestError as fault:
            return fault

    def close(self) -> None:
        self._http.close()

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
        self.server = Server(url, api_key, retries)
        self._connect = functools.partial(httpx.AsyncClient, transport=transport, limits=_POOL)
        self._http = self._connect()
        self._loop: asyncio.AbstractEventLoop | None = None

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

    async def run(self, steps: Steps[Result]) -> Result:
        """Carry out the steps of one call."""
        outcome = None
        with closing(steps):
            while True:
                try:
                    step = steps.send(outcome)
                except StopIteration as end:
                    result: Result = end.value
                    return result
                outcome = await self._take(step)

    async def _take(self, step: httpx.Request | Pause | Evaluate) -> Any:
        if isinstance(step, Pause):
            return await asyncio.sleep(step.seconds)
        if isinstance(step, Evaluate):
            result = step.function(*step.arguments)
            return await result if inspect.isawaitable(result) else result
        try:
            return await self._pool().send(step)
        except httpx.RequestError as fault:
            return fault

    def _pool(self) -> httpx.AsyncClient:
        """Connections belong to the event loop that opened them."""
        loop = asyncio.get_running_loop()
        if self._loop not in (None, loop):
            self._http = self._connect()
        self._loop = loop
        return self._http

    async def close(self) -> None:
        await self._pool().aclose()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
