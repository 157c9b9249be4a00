"""One request and its reply, directly on ASGI: every call takes this path, so it stays short."""

import asyncio
import io
import os
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qs, unquote

from starlette.types import Message, Receive, Scope, Send

from gradmill_protocol.validation.studies import read_name
from gradmill_protocol.wire.encoding import JSON, MSGPACK, PROBLEM, decode, encode
from gradmill_protocol.wire.errors import (
    BodyTooLarge,
    GradmillError,
    InvalidRequest,
    UnreadableBody,
    UnsupportedMediaType,
)
from gradmill_protocol.wire.flat import Form, for_caller, has_flat_tensor
from gradmill_queue.jobs import Timings, weigh
from gradmill_service.buffers import SMALL_BYTES, Buffers, Holding
from gradmill_service.errors import BodyStalled, ClientDisconnected, MethodNotAllowed
from gradmill_service.settings import ServiceSettings

T = TypeVar("T")

_REQUEST_ID = re.compile(rb"[\w.:-]{1,64}")
# Bodies that take about a millisecond. For smaller ones, a thread costs more than it saves.
_INLINE_BYTES = {JSON: 2**16, MSGPACK: 2**20}
# Most replies come sooner, and are spared the task that watches for a hang-up.
_WATCH_AFTER_S = 0.05
_RETRY_AFTER_S = b"1"

# Few threads, because a body that is being decoded takes several times its size.
_codec_threads = ThreadPoolExecutor(4, "codec")


class Exchange:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        settings: ServiceSettings,
        buffers: Buffers,
    ) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id", b"")
        self.request_id = given.decode() if _REQUEST_ID.fullmatch(given) else os.urandom(8).hex()
        self.holding = Holding(buffers)
        self.reply_headers = [(b"x-request-id", self.request_id.encode())]
        self.owner = ""
        self.operation = "other"
        self.job_id: str | None = None
        self.status: int | None = None
        self._receive = receive
        self._send = send
        self._settings = settings
        self._declared = int(self.headers.get(b"content-length", 0))
        self._unread = self.has_body = self._declared > 0 or b"transfer-encoding" in self.headers
        self._body_size = 0
        self._flat = False
        self._content_type = self.headers.get(b"content-type", b"").partition(b";")[0].strip()
        self._content_type = self._content_type.lower()
        asked = self._content_type
        if not (self.has_body and scope["method"] in ("POST", "PUT")):
            # Generated clients list every type of the OpenAPI document, and read only the first.
            asked += self.headers.get(b"accept", b"").lower().partition(b"application/json")[0]
        self.media_type = MSGPACK if b"application/msgpack" in asked else JSON

    async def read(self, reader: Callable[[Any], T]) -> T:
        """Receive and decode the body, and return what `reader` makes of it."""
        self._check_encoding()
        self._flat = self._asks_for_flat()
        body = await self._receive_body()

        def to_document() -> Any:
            # Closing frees the bytes before `reader` allocates its arrays.
            with body:
                document = decode(body.getvalue(), self.media_type, self._settings)
            self._flat = self._flat or (self.media_type == JSON and has_flat_tensor(document))
            return document

        return await self.compute(lambda: reader(to_document()))

    async def compute(self, step: Callable[[], T], size: int | None = None) -> T:
        """Run a step whose time grows with `size`, or the body, without stalling other requests."""
        if (size or self._body_size) <= _INLINE_BYTES[self.media_type]:
            return step()
        return await asyncio.get_running_loop().run_in_executor(_codec_threads, step)

    async def while_connected(self, waiting: Awaitable[T]) -> T:
        """Wait for something, but cancel it and raise ClientDisconnected if the caller hangs up.

        uvicorn lets a handler run on after that, and reports it only through `receive`.
        """
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        watcher: asyncio.Task[None] | None = None

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            task.cancel()

        def start_watching() -> None:
            nonlocal watcher
            watcher = loop.create_task(watch())

        timer = loop.call_later(_WATCH_AFTER_S, start_watching)
        try:
            return await waiting
        except asyncio.CancelledError:
            if watcher and watcher.done() and not task.uncancel():
                raise ClientDisconnected from None
            raise
        finally:
            timer.cancel()
            if watcher:
                watcher.cancel()

    def report(self, timings: Timings) -> None:
        milliseconds = (timings.queue * 1e3, timings.compute * 1e3, timings.callback * 1e3)
        value = b"queue;dur=%.3f, compute;dur=%.3f, callback;dur=%.3f" % milliseconds
        self.reply_headers.append((b"server-timing", value))

    async def reply(self, document: object, status: int = 200, form: Form = Form()) -> None:
        """Answer in the request's own encoding. Either it or `form` may ask for flat tensors."""
        media_type = self.media_type
        if media_type == JSON and (self._flat or self._asks_for_flat()):
            form = Form(flat=True)
        body = await self.compute(
            lambda: encode(for_caller(document, form, media_type), media_type), weigh(document)
        )
        await self.write(body, self.media_type, status)

    async def no_content(self) -> None:
        await self.forward({"type": "http.response.start", "status": 204, "headers": []})
        await self._send({"type": "http.response.body"})

    async def write(self, body: bytes, content_type: str, status: int = 200) -> None:
        await self._start(status, content_type, len(body))
        large = len(body) > SMALL_BYTES
        await self._send({"type": "http.response.body", "body": body, "more_body": large})
        if large:
            # The closing message waits until the socket has taken the rest.
            self.holding.resize(len(body))
            await self._send({"type": "http.response.body"})

    async def refuse(self, error: GradmillError) -> None:
        if error.status == 401:
            self.reply_headers.append((b"www-authenticate", b"Bearer"))
        elif error.status in (429, 503):
            self.reply_headers.append((b"retry-after", _RETRY_AFTER_S))
        elif isinstance(error, MethodNotAllowed):
            self.reply_headers.append((b"allow", error.allowed.encode()))
        if self._unread:
            self.reply_headers.append((b"connection", b"close"))
        body = encode(error.to_problem(), JSON)
        await self._start(error.status, PROBLEM, len(body))
        await self._send({"type": "http.response.body", "body": body, "more_body": self._unread})

    async def discard_body(self) -> None:
        """After a refusal. Most clients read it only once they have sent all, and see a reset
        in its place if the connection closes sooner."""
        if not self._unread:
            return
        with suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(self._settings.stall_timeout_s):
                while (await self._receive()).get("more_body"):
                    pass
        await self._send({"type": "http.response.body"})

    async def forward(self, message: Message) -> None:
        """The `send` of the pages that FastAPI writes itself."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self.reply_headers]
        await self._send(message)

    async def _start(self, status: int, content_type: str, length: int) -> None:
        headers = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % length)]
        await self.forward({"type": "http.response.start", "status": status, "headers": headers})

    def parameter(self, name: str, default: str = "") -> str:
        query: str = self.scope["query_string"].decode("latin-1")
        return parse_qs(query).get(name, [default])[-1]

    @property
    def path_id(self) -> str:
        return str(self.scope["path_params"]["id"])

    def name_of(self, noun: str, *, new: bool = False) -> str:
        """That of the study or the run in the path."""
        name = unquote(self.scope["path_params"]["name"], errors="surrogateescape")
        return read_name(name, noun, new=new)

    def _asks_for_flat(self) -> bool:
        """With ?tensors=flat, for a request that holds no tensor of its own."""
        form = self.parameter("tensors", "nested").lower()
        if form not in ("flat", "nested"):
            raise InvalidRequest("The parameter `tensors` must be flat or nested.")
        return form == "flat"

    def _check_encoding(self) -> None:
        if self._content_type != self.media_type.encode():
            raise UnsupportedMediaType(
                f"Content-Type must be {JSON} or {MSGPACK}. With curl, send the body with --json."
            )
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise UnsupportedMediaType("Content-Encoding is not served. Send the body as it is.")

    async def _receive_body(self) -> io.BytesIO:
        self._admit(self._declared)
        # It grows in place, and hands its bytes over without a copy.
        body = io.BytesIO()
        while self._unread:
            try:
                async with asyncio.timeout(self._settings.stall_timeout_s):
                    message = await self._receive()
            except TimeoutError:
                raise BodyStalled(
                    f"The body stopped after {self._body_size:,} bytes. "
                    "Check that Content-Length counts its bytes, and send it again."
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnected
            self._unread = message.get("more_body", False)
            self._body_size += body.write(message.get("body", b""))
            self._admit(self._body_size)
            # Only what has arrived counts, so a promised length takes no room from others.
            self.holding.resize(self._body_size)
        if not self._body_size:
            raise UnreadableBody("The body is empty. Send the request as an object in the body.")
        return body

    def _admit(self, size: int) -> None:
        """uvicorn does not bound bodies. It only pauses reading once 64 KiB wait for us."""
        settings = self._settings
        if self.media_type == JSON and size > settings.max_json_bytes <= settings.max_body_bytes:
            raise BodyTooLarge(
                f"The body is over the limit of {settings.max_json_bytes:,} bytes for JSON "
                "(GRADMILL_MAX_JSON_BYTES). Send large tensors packed, in msgpack."
            )
        if size > settings.max_body_bytes:
            raise BodyTooLarge(
                f"The body is over the limit of {settings.max_body_bytes:,} bytes "
                "(GRADMILL_MAX_BODY_BYTES). Split the batch, or pack it in fewer bits."
            )
        self.holding.require_room(size)
