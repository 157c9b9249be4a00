"""uvicorn's httptools protocol, with what it lacks for a server that faces clients directly.

uvicorn 0.58 has one timeout, which runs only between a reply and the next byte. So it never closes
a connection that stays silent before its first request or in the middle of its headers. It has no
bound on headers or on pipelined requests, and answers broken HTTP in plain text. It also drops the
body of a request that offers an upgrade, as Java's HttpClient and `curl --http2` do.

This class uses its undocumented attributes, so pyproject.toml pins uvicorn's minor version: read
its source again when raising that. With the h11 protocol, a small step takes a fifth more CPU time.
"""

import asyncio
from http import HTTPStatus
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gradmill_protocol.wire.encoding import JSON, PROBLEM, encode
from gradmill_protocol.wire.errors import GradmillError, UnreadableBody
from gradmill_service.errors import MAX_HEADER_BYTES, HeadersTooLarge

_MOST_PIPELINED = 16
_MOST_DIGITS = 20


class _HeadWithBody:
    """uvicorn writes a reply's head and body apart, which would wake the caller twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""

    def write(self, data: bytes) -> None:
        head, self._head = self._head, b""
        if not head and data.startswith(b"HTTP/1.1 200"):
            self._head = data
        # A request learns only a turn later that its connection is closing.
        elif (head or data) and not self._transport.is_closing():
            self._transport.writelines(filter(None, (head, data)))

    def close(self) -> None:
        self.write(b"")
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    _held_bytes = 0
    """Received since the parser last handed over a request's headers, or some of its body."""
    _refused = False
    _running: RequestResponseCycle
    """The request being served. uvicorn's `cycle` is the last one read, which may be waiting."""
    url = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _HeadWithBody(transport))
        self._time_out_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.pipeline:
            self.cycle = self._running
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._unset_keepalive_if_required()
        self._held_bytes += len(data)
        try:
            self._parse(data)
        except HttpParserError:
            invalid = UnreadableBody("This is not a valid HTTP/1.1 request.")
            self._refuse(HeadersTooLarge() if len(self.url) >= MAX_HEADER_BYTES else invalid)
        if self._held_bytes > MAX_HEADER_BYTES and not self._refused:
            self._refuse(HeadersTooLarge())
        self._time_out_if_idle()

    def on_headers_complete(self) -> None:
        self._held_bytes = 0
        # The parser lets a length have any number of leading zeros, and `int` does not.
        length = dict(self.headers).get(b"content-length", b"")
        if len(self.pipeline) >= _MOST_PIPELINED or len(length) > _MOST_DIGITS:
            raise HttpParserError
        # uvicorn goes on to add a chunked body's trailers to its own list.
        self.scope["headers"] = self.headers.copy()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        # No body follows the head of a reply to HEAD.
        self.transport.write(b"")
        super().on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """This keeps uvicorn from serving such a request before `_parse` has read it again."""
        return True

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as offer:
            if (method := self.parser.get_method()) == b"CONNECT":
                raise HttpParserError from None
            line = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
            fields = [b"%s: %s" % field for field in self.headers if field[0] != b"upgrade"]
            self.parser = HttpRequestParser(self)
            self._parse(b"\r\n".join([line, *fields, b"", data[offer.args[0] :]]))

    def _refuse(self, error: GradmillError) -> None:
        self._refused = True
        if self.pipeline and self.cycle.more_body:
            # The faulty request is still waiting its turn, and never gets it.
            self.pipeline.popleft()
            self.cycle = self.pipeline[0][0] if self.pipeline else self._running
        # In the middle of another reply, or ahead of one, there is no place for this one.
        unfinished = not self._idle and self.cycle.more_body
        if self._idle or (unfinished and not self.cycle.response_started):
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
        elif unfinished:
            self.transport.close()
        else:
            # The requests before the faulty one are whole, and still get their replies.
            self.cycle.keep_alive = False

    @property
    def _idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _time_out_if_idle(self) -> None:
        if self._idle:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
