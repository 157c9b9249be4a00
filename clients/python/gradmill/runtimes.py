"""How a client waits: by blocking, or in `awaiting.py` on an event loop.

Each call is written once, as a coroutine that awaits only its runtime. `Blocking` never suspends
it, so `Client` needs no event loop.

They use httpx's transports directly. Its Client adds cookies and redirects, which no call needs,
and a reference cycle that keeps each request's tensors alive until the next garbage collection.
"""

import copy
import inspect
import os
import ssl
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Self, TypeVar
from urllib.request import getproxies, proxy_bypass

import httpx

from gradmill.errors import InvalidRequest

Transport = TypeVar("Transport")

_THIS_MACHINE = ("127.0.0.1", "::1", "localhost")
# Idle connections go before the server's 75 s, or a request could meet one that is just closing.
_LIMITS = httpx.Limits(keepalive_expiry=50)


class Connections(Generic[Transport]):
    """A stack of httpx transports with one connection each, as many as were ever in use at once.

    For each request, the pool of httpx.Client takes time quadratic in its number of connections.
    Small calls through it took 1.05 times as long one at a time, 1.4 times from 32 threads, and
    1.7 and 5 times from 8 and 64 coroutines (interleaved, httpx 0.29).
    """

    _kind: Callable[..., Transport]
    _owner: Callable[[], object]
    """The process or the event loop. Another's connections are of no use."""

    def __init__(self, url: httpx.URL, given: Transport | None) -> None:
        # Loading certificates takes longer than most calls, and plain HTTP checks none.
        secure = url.scheme == "https" and given is None
        tls = httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._connect = partial(self._kind, verify=tls, proxy=proxy_for(url), limits=_LIMITS)
        self._given = given
        self._owned: tuple[object, list[Transport]] = (None, [])

    def __deepcopy__(self, memo: object) -> Self:
        """A copy opens connections of its own, with the same TLS settings."""
        fresh = copy.copy(self)
        fresh._owned = (None, [])
        return fresh

    def _idle(self) -> list[Transport]:
        owned = self._owned
        if owned[0] != (owner := self._owner()):
            owned = self._owned = (owner, [])
        return owned[1]

    @contextmanager
    def _borrow(self) -> Iterator[Transport]:
        idle = self._idle()
        try:
            transport = idle.pop()
        except IndexError:
            transport = self._given or self._connect()
        try:
            yield transport
        finally:
            idle.append(transport)


class Blocking(Connections[httpx.BaseTransport]):
    _kind = httpx.HTTPTransport
    # On a connection shared across a fork, each process could read the other's gradient.
    _owner = staticmethod(os.getpid)

    def run(self, call: Coroutine[Any, Any, Any]) -> Any:
        try:
            call.send(None)
        except StopIteration as end:
            return end.value
        except RuntimeError as wrapped:
            # A coroutine wraps the StopIteration of a reward function whose data has run out.
            if "coroutine raised StopIteration" in str(wrapped) and wrapped.__cause__:
                raise wrapped.__cause__ from None
            raise

    async def send(self, request: httpx.Request) -> httpx.Response:
        with self._borrow() as transport:
            response = transport.handle_request(request)
            response.read()
        return response

    async def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if inspect.iscoroutine(result := function(*arguments)):
            result.close()
            raise InvalidRequest("The reward function is async. Use AsyncClient.")
        return result

    offload = evaluate

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait(self, future: futures.Future[None], seconds: float) -> None:
        futures.wait([future], seconds)

    async def close(self) -> None:
        for transport in self._idle():
            transport.close()


def proxy_for(url: httpx.URL) -> str | None:
    """The environment's proxy, unless the server is on this machine."""
    port = url.port or (443 if url.scheme == "https" else 80)
    # NO_PROXY may list a host alone, or with its port.
    if url.host in _THIS_MACHINE or proxy_bypass(f"{url.host}:{port}"):
        return None
    proxies = getproxies()
    proxy = proxies.get(url.scheme, proxies.get("all"))
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
