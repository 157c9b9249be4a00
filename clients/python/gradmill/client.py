"""The two clients. They only carry out commands; the logic is in the flows that they wrap.

They use httpx's transports directly. Its Client adds cookies and redirects, which no call needs,
and a reference cycle that keeps each request's tensors alive until the next garbage collection.
"""

import asyncio
import functools
import inspect
import os
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import closing
from typing import Any, Concatenate, ParamSpec, Self

import httpx

from gradmill import calls, played, tells
from gradmill import jobs as job_calls
from gradmill.connections import connections_to
from gradmill.errors import InvalidRequest
from gradmill.flows import Command, Evaluate, Flow, Pause, Progress, Result, Wait
from gradmill.session import Session

Arguments = ParamSpec("Arguments")

DEFAULT_RETRIES = 8
_LONGEST_WAIT_S = 3600.0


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
    tell = _blocking(tells.tell)
    asks = _blocking(calls.asks)
    delete_ask = _blocking(tells.delete_ask)
    rollouts = _blocking(played.rollouts)
    ppo = _blocking(played.ppo)
    compare = _blocking(calls.compare)
    estimators = _blocking(calls.estimators)
    ready = _blocking(calls.ready)
    send = _blocking(calls.send)
    submit = _blocking(job_calls.submit)
    job = _blocking(job_calls.look)
    wait = _blocking(job_calls.wait)
    cancel = _blocking(job_calls.cancel)
    resume = _blocking(job_calls.resume)
    submit_compare = _blocking(job_calls.submit_compare)
    wait_compare = _blocking(job_calls.wait_compare)
    jobs = _blocking(job_calls.list_jobs)

    def execute(self, flow: Flow[Result]) -> Result:
        """Carry out the commands of one call."""
        with closing(Progress(flow)) as progress:
            while (command := progress.next_command()) is not None:
                try:
                    progress.outcome = self._perform(command)
                except BaseException as error:
                    progress.error = error
            return progress.result

    def _perform(self, command: Command) -> Any:
        if isinstance(command, Pause):
            return time.sleep(command.seconds)
        if isinstance(command, Evaluate):
            if inspect.iscoroutine(result := command.function(*command.arguments)):
                result.close()
                raise InvalidRequest("The reward function is async. Use AsyncClient.")
            return result
        if isinstance(command, Wait):
            return futures.wait([command.future], min(command.seconds, _LONGEST_WAIT_S))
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
    tell = _awaiting(tells.tell)
    asks = _awaiting(calls.asks)
    delete_ask = _awaiting(tells.delete_ask)
    rollouts = _awaiting(played.rollouts)
    ppo = _awaiting(played.ppo)
    compare = _awaiting(calls.compare)
    estimators = _awaiting(calls.estimators)
    ready = _awaiting(calls.ready)
    send = _awaiting(calls.send)
    submit = _awaiting(job_calls.submit)
    job = _awaiting(job_calls.look)
    wait = _awaiting(job_calls.wait)
    cancel = _awaiting(job_calls.cancel)
    resume = _awaiting(job_calls.resume)
    submit_compare = _awaiting(job_calls.submit_compare)
    wait_compare = _awaiting(job_calls.wait_compare)
    jobs = _awaiting(job_calls.list_jobs)

    async def execute(self, flow: Flow[Result]) -> Result:
        """Carry out the commands of one call."""
        with closing(Progress(flow)) as progress:
            while (command := progress.next_command()) is not None:
                try:
                    progress.outcome = await self._perform(command)
                except BaseException as error:
                    progress.error = error
            return progress.result

    async def _perform(self, command: Command) -> Any:
        if isinstance(command, Pause):
            return await asyncio.sleep(command.seconds)
        if isinstance(command, Evaluate):
            result = command.function(*command.arguments)
            return await result if inspect.isawaitable(result) else result
        if isinstance(command, Wait):
            waiting = asyncio.wrap_future(command.future)
            return await asyncio.wait([waiting], timeout=min(command.seconds, _LONGEST_WAIT_S))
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
