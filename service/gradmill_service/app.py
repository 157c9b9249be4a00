"""The FastAPI application."""

import asyncio
import re
from dataclasses import dataclass
from functools import cache, partial
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from gradmill_protocol.wire.errors import NotFound
from gradmill_protocol.wire.suggestions import misspelling_of
from gradmill_queue import Queue
from gradmill_service.access import DOCS_ASSETS, Access
from gradmill_service.backend import Backend, Operation
from gradmill_service.errors import MethodNotAllowed
from gradmill_service.gate import EXCHANGE, Gate
from gradmill_service.openapi import build_document
from gradmill_service.page import FILES, Page
from gradmill_service.routes import OPERATIONS
from gradmill_service.settings import ServiceSettings


def create_app(
    queue: Queue, settings: ServiceSettings, draining: asyncio.Event | None = None
) -> FastAPI:
    """The API in front of an open queue. Setting `draining` ends the long polls."""
    access = Access(settings.keys, settings.metrics_key)
    backend = Backend(queue, settings, draining or asyncio.Event())
    app = FastAPIOffline(
        title="Gradmill",
        redirect_slashes=False,
        static_url=DOCS_ASSETS,
        exception_handlers={404: _no_such_path, 405: _no_such_method},
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    routes = {(o.method, o.path): _Endpoint(o, backend) for o in OPERATIONS}
    # Routes are tried in order, so these go ahead of the documentation pages.
    app.router.routes[:0] = [
        (_RouteWithName if "{name}" in path else Route)(path, endpoint, methods=[method])
        for (method, path), endpoint in routes.items()
    ]
    page = Page()
    app.router.routes += [Route(path, page, methods=["GET"]) for path in FILES]
    fixed = {place: endpoint for place, endpoint in routes.items() if "{" not in place[1]}
    app.add_middleware(Gate, settings, access, fixed)
    document = cache(partial(build_document, needs_key=bool(settings.keys)))
    app.openapi = document  # type: ignore[method-assign]
    return app


class _RouteWithName(Route):
    """Matches the path as it was sent, so that a name may hold an encoded slash."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches({**scope, "path": scope["raw_path"].decode("latin-1")})


@dataclass
class _Endpoint:
    """A bare ASGI route. Tensors must not pass through FastAPI's validation, item by item."""

    operation: Operation
    backend: Backend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope[EXCHANGE]
        exchange.operation = self.operation.name
        await self.operation.handler(self.backend, exchange)


async def _no_such_path(request: Request, error: Exception) -> NoReturn:
    paths = {_without_version(operation.path): operation.path for operation in OPERATIONS}
    near = misspelling_of(_without_version(request.scope["path"][:100].lower()), paths)
    hint = f"Did you mean {paths[near]}?" if near else "The endpoints are listed at /docs."
    raise NotFound(f"Nothing is served at this path. {hint}")


def _without_version(path: str) -> str:
    return re.sub(r"^/(v\d+/)?", "", path)


async def _no_such_method(request: Request, error: Exception) -> NoReturn:
    routes = [r for r in request.app.routes if r.matches(request.scope)[0] is not Match.NONE]
    # The folder of assets is a mount, which lists no methods.
    methods = {method for route in routes for method in getattr(route, "methods", ["GET"])}
    raise MethodNotAllowed(sorted(methods))
