"""uvicorn's httptools protocol, with what it lacks for a server that faces clients directly.

It has no bound on headers, never closes a connection that stays silent before its first request
or in the middle of its headers, answers broken HTTP in plain text, and drops the body of a request
that offers an upgrade, as Java's HttpClient and `curl --http2` do.
"""

import asyncio
from http import HTTPStatus
from itertools import chain

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gradmill_protocol.wire.encoding import JSON, PROBLEM, encode
from gradmill_protocol.wire.errors import GradmillError, UnreadableBody
from gradmill_service.errors import MAX_HEADER_BYTES, HeadersTooLarge


class Connection(HttpToolsProtocol):
    _header_bytes: int | None = None
    """Received of the current request's headers. None outside them."""
    _refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_out_if_idle()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
            return
        except httptools.HttpParserError as error:
            ours = error.__context__
            broken = UnreadableBody("This is not a valid HTTP/1.1 request.")
            self._refuse(ours if isinstance(ours, GradmillError) else broken)
            return
        # The parser reports a header only once it ends, so one that never does is counted here.
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(HeadersTooLarge())
                return
        self._time_out_if_idle()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        if len(self.url) + sum(map(len, chain.from_iterable(self.headers))) > MAX_HEADER_BYTES:
            raise HeadersTooLarge
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Read the request again, without its offer."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(UnreadableBody("This server is not a proxy."))
            return
        lines = [b"%s %s HTTP/1.1" % (method, self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    @property
    def _idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _time_out_if_idle(self) -> None:
        if self._idle:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _refuse(self, error: GradmillError) -> None:
        self._refused = True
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
            self._time_out_if_idle()
        else:
            self.transport.close()
