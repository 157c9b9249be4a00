"""What happens around every route: access, problem documents, a log line and metrics."""

import asyncio
import time
from collections.abc import Mapping
from itertools import chain

import structlog
from prometheus_client import Counter, Gauge, Histogram
from starlette.types import ASGIApp, Receive, Scope, Send

from gradmill_protocol.wire.errors import GradmillError, Unavailable
from gradmill_service.access import Access
from gradmill_service.buffers import Buffers
from gradmill_service.errors import (
    MAX_HEADER_BYTES,
    ClientDisconnected,
    HeadersTooLarge,
    shutting_down,
)
from gradmill_service.exchange import Exchange
from gradmill_service.settings import ServiceSettings

EXCHANGE = "gradmill.exchange"
"""Where routes find the exchange in the ASGI scope."""

_HUNG_UP = 499
# Probes, scrapers and the page at / send these all day.
_POLLS = frozenset({"live", "ready", "metrics", "list_runs", "get_run", "list_run_steps"})

# No label takes its value from a caller.
_REQUESTS = Counter(
    "gradmill_api_requests",
    "Requests that ended, by operation, status and error code. 499 is a caller that hung up.",
    ["operation", "status", "code"],
)
_SECONDS = Histogram(
    "gradmill_api_request_seconds",
    "From a request's headers to the end of its reply.",
    ["operation"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300),
)
_IN_FLIGHT = Gauge("gradmill_api_requests_in_flight", "Requests that have not been answered.")
_BUFFERED = Gauge("gradmill_api_buffered_bytes", "Large request and reply bodies held now.")

_log = structlog.get_logger()


class Gate:
    """Pure ASGI middleware: Starlette's BaseHTTPMiddleware would add a task to every call."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ServiceSettings,
        access: Access,
        fixed_routes: Mapping[tuple[str, str], ASGIApp],
    ) -> None:
        """`fixed_routes` are called directly, by method and path, which saves several layers."""
        self._app, self._fixed_routes = app, fixed_routes
        self._settings = settings
        self._access = access
        self._buffers = Buffers(settings.max_buffered_bytes, settings.shared)
        _BUFFERED.set_function(lambda: self._buffers.held)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        exchange = scope[EXCHANGE] = Exchange(scope, receive, send, self._settings, self._buffers)
        _IN_FLIGHT.inc()
        try:
            error = await self._route(exchange, receive)
        finally:
            _IN_FLIGHT.dec()
            exchange.holding.resize(0)
            # Breaks a cycle that would keep the request until the next garbage collection.
            del scope[EXCHANGE]
        refusal = error if exchange.status is None else None
        if refusal:
            await exchange.refuse(refusal)
        # Other replies of this turn of the loop do not wait for the log.
        seconds = time.perf_counter() - started
        asyncio.get_running_loop().call_soon(_record, exchange, error, seconds)
        if refusal:
            await exchange.discard_body()

    async def _route(self, exchange: Exchange, receive: Receive) -> GradmillError | None:
        try:
            _check_header_size(exchange.scope)
            exchange.owner = self._access.owner_of(exchange.scope["path"], exchange.headers)
            exchange.holding.owner = exchange.owner
            place = exchange.scope["method"], exchange.scope["path"]
            app = self._fixed_routes.get(place, self._app)
            await app(exchange.scope, receive, exchange.forward)
        except GradmillError as error:
            # Its traceback and its context hold the whole body.
            error.__context__ = None
            return error.with_traceback(None)
        except ClientDisconnected:
            pass
        except asyncio.CancelledError:
            # uvicorn cancels what outlasts the drain, and would answer it with a plain-text 500.
            return shutting_down()
        except MemoryError:
            return Unavailable(
                "The server ran out of memory. Try again, or split the batch.", code="out_of_memory"
            )
        except Exception:
            _log.exception("request failed", request_id=exchange.request_id)
            return GradmillError(
                f"The server failed. Its log has the cause, under request {exchange.request_id}."
            )
        return None


def _check_header_size(scope: Scope) -> None:
    """`Connection` bounds only headers that are still incomplete after a read."""
    texts = chain((scope["raw_path"], scope["query_string"]), *scope["headers"])
    if sum(map(len, texts)) > MAX_HEADER_BYTES:
        raise HeadersTooLarge


def _record(exchange: Exchange, error: GradmillError | None, seconds: float) -> None:
    status, code = exchange.status or _HUNG_UP, error.code if error else ""
    _REQUESTS.labels(exchange.operation, status, code).inc()
    _SECONDS.labels(exchange.operation).observe(seconds)
    # Neither the path nor the error's detail is logged: both can hold a caller's words.
    fields = {"code": code} if code else {}
    if exchange.job_id:
        fields["job_id"] = exchange.job_id
    if exchange.owner:
        fields["owner"] = exchange.owner[:8]
    routine = exchange.operation in _POLLS and not error
    write = _log.warning if status >= 500 else _log.debug if routine else _log.info
    write(
        "request",
        request_id=exchange.request_id,
        operation=exchange.operation,
        status=status,
        ms=round(seconds * 1e3, 2),
        **fields,
    )
