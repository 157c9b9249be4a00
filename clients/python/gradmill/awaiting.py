"""The runtime of `AsyncClient`. Only that client needs asyncio, which is slow to import."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import httpx

from gradmill.runtimes import Connections


class Awaiting(Connections[httpx.AsyncBaseTransport]):
    _kind = httpx.AsyncHTTPTransport
    _owner = staticmethod(asyncio.get_running_loop)
    sleep = staticmethod(asyncio.sleep)
    offload: Any = staticmethod(asyncio.to_thread)

    def run(self, call: Coroutine[Any, Any, Any]) -> Any:
        return call

    async def send(self, request: httpx.Request) -> httpx.Response:
        with self._borrow() as transport:
            response = await transport.handle_async_request(request)
            await response.aread()
        return response

    async def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await result if inspect.isawaitable(result := function(*arguments)) else result

    async def wait(self, future: Future[None], seconds: float) -> None:
        await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)

    async def close(self) -> None:
        for transport in self._idle():
            await transport.aclose()
