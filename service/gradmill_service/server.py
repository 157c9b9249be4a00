"""Listening, serving and draining."""

import asyncio
import gc
import ipaddress
import math
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from types import FrameType

import structlog
import uvicorn

from gradmill_protocol.wire.errors import Failure
from gradmill_queue import Queue
from gradmill_service.app import create_app
from gradmill_service.connection import Connection
from gradmill_service.settings import ServiceSettings

_BACKLOG = 4096

_log = structlog.get_logger()


def listen(host: str, port: int, settings: ServiceSettings) -> socket.socket:
    """Open the port now, so that a mistake shows before torch has taken seconds to load."""
    try:
        # The least is an IPv4 address where there is one, and `localhost` means 127.0.0.1.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not (settings.keys or ipaddress.ip_address(address[0]).is_loopback):
            raise Failure(
                f"Listening on {host} needs an API key, as other machines could call it. "
                "Make one with `openssl rand -hex 32`, save it, and set GRADMILL_API_KEYS to it."
            )
        listener = socket.create_server(
            address, family=family, backlog=_BACKLOG, dualstack_ipv6=address[0] == "::"
        )
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise Failure(
            f"Cannot listen on {host!r}, port {port}: {reason}. Choose another --host or --port."
        ) from None
    # Connections inherit these. They end one whose caller has vanished, or has stopped reading.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        stall_s = math.ceil(settings.stall_timeout_s)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, stall_s)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, math.ceil(stall_s / 3))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_s * 1000)
    return listener


def on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


async def serve(listener: socket.socket, queue: Queue, settings: ServiceSettings) -> None:
    """Answer requests until SIGTERM or SIGINT, then finish those in hand."""
    draining = asyncio.Event()
    config = uvicorn.Config(
        create_app(queue, settings, draining),
        http=Connection if sys.platform == "win32" else _accepting_in_bulk(listener, draining),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=settings.idle_timeout_s,
        timeout_graceful_shutdown=math.ceil(settings.drain_s),
    )
    # Full collections would otherwise walk every imported module, while requests wait.
    gc.freeze()
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    _log.info("listening", url=url, docs=f"{url}/docs", keys=len(settings.keys))
    await _Server(config, draining).serve([listener])
    _log.info("stopped")


def _accepting_in_bulk(listener: socket.socket, draining: asyncio.Event) -> type[Connection]:
    """uvloop accepts one connection in each turn of the loop. While an embedded worker computes on
    that loop, a flood would wait in the kernel, out of reach of the queue's bound and its 429."""
    opening: set[asyncio.Task[object]] = set()

    class Accepting(Connection):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if draining.is_set():
                # It was still opening when uvicorn closed the others, and would hold up the drain.
                self.shutdown()
                return
            sibling = partial(Accepting, self.config, self.server_state, self.app_state)
            with suppress(OSError):  # Usually because no more are waiting.
                for _ in range(_BACKLOG):
                    accepted = self.loop.connect_accepted_socket(sibling, listener.accept()[0])
                    opening.add(task := self.loop.create_task(accepted))
                    task.add_done_callback(opening.discard)

    return Accepting


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, draining: asyncio.Event) -> None:
        super().__init__(config)
        self._draining = draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own raises the signal again afterwards, before the queue could be closed.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("draining", requests=len(self.server_state.tasks))
        self._draining.set()
        await super().shutdown(sockets)
        # Requests that outlasted the drain have been cancelled, and still have a 503 to write.
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=1)
