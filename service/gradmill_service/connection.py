"""uvicorn's h11 protocol, with what it lacks for a server that faces clients directly.

uvicorn 0.58 has one timeout, which runs only between a reply and the next byte. So it never closes
a connection that stays silent before its first request or in the middle of its headers. It also
answers broken HTTP in plain text. This class uses its undocumented attributes, so pyproject.toml
pins uvicorn's minor version: read its source again when raising that.

The httptools protocol saves only 6 to 9% of a whole call, has no bound on headers, and drops the
body of a request that offers an upgrade, as Java's HttpClient and `curl --http2` do.
"""

import asyncio
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from gradmill_protocol.wire.encoding import JSON, PROBLEM, encode
from gradmill_protocol.wire.errors import GradmillError, UnreadableBody
from gradmill_service.errors import MAX_HEADER_BYTES, HeadersTooLarge


class _HeadWithBody:
    """uvicorn writes a reply's head and body apart, which would wake the caller twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""

    def write(self, data: bytes) -> None:
        if head := self._head:
            self._head = b""
            self._transport.writelines(filter(None, (head, data)))
        elif data.startswith(b"HTTP/1.1 2"):
            self._head = data
        else:
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(H11Protocol):
    _header_bytes = 0
    """Received since the last request began."""
    _refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _HeadWithBody(transport))
        self._time_out_if_idle()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._header_bytes += len(data)
        super().data_received(data)
        if not self._idle:
            self._header_bytes = 0
        self._time_out_if_idle()

    def send_400_response(self, msg: str) -> None:
        self._refused = True
        error: GradmillError = UnreadableBody("This is not a valid HTTP/1.1 request.")
        if self._idle and self._header_bytes > MAX_HEADER_BYTES:
            error = HeadersTooLarge()
        # In the middle of another reply, there is no place for this one.
        if self._idle or not self.cycle.response_started:
            body = encode(error.to_problem(), JSON)
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: {PROBLEM}\r\ncontent-length: {len(body)}\r\n"
                "connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        if self._idle:
            # Closing now would reset a client that is still sending, before it read the refusal.
            self.transport.write_eof()
        else:
            self.transport.close()

    def _should_upgrade(self) -> bool:
        """Decline without the two warnings that uvicorn would log for every request from Java."""
        return False

    @property
    def _idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _time_out_if_idle(self) -> None:
        if self._idle:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
