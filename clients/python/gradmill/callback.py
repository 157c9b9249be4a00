"""Serving a Python function as a reward callback."""

import hashlib
import ipaddress
import logging
import os
import socket
import threading
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import nullcontext
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from gradmill.fields import RewardFunction
from gradmill.functions import answer_from, arguments_for
from gradmill_protocol.wire.encoding import JSON, MSGPACK, decode, encode
from gradmill_protocol.wire.errors import UnreadableBody
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.replies import RewardCall
from gradmill_protocol.wire.webhooks import Signer

_log = logging.getLogger("gradmill")
_MAX_BODY_BYTES = Limits.model_validate({}).max_body_bytes
_REMEMBERED_BYTES = 64 * 2**20
_REMEMBERED_CALLS = 1024


class RewardServer:
    """A running callback. Pass `url` to `estimate`, and close it or use it in a `with` block."""

    def __init__(self, listener: "_Listener", host: str) -> None:
        self._listener = listener
        self.port = listener.server_address[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/reward"
        self._thread = threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until it is closed, for a program that only serves."""
        self._thread.join()

    def close(self) -> None:
        self._listener.shutdown()
        self._listener.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve_reward(
    function: RewardFunction,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    secret: str | None = None,
    batched: bool = False,
    with_context: bool = False,
    concurrent: bool = False,
) -> RewardServer:
    """Serve `function` in a background thread, in JSON and msgpack, by default on a free port.

    It is called as a local reward function is, and `with_context` adds the keyword `context`.
    Calls take turns unless `concurrent`. With a `secret`, by default GRADMILL_CALLBACK_SECRET,
    only signed calls are answered; listening beyond loopback needs one.
    """
    secret = (os.environ.get("GRADMILL_CALLBACK_SECRET", "") if secret is None else secret).strip()
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    if not secret and not ipaddress.ip_address(address[0]).is_loopback:
        raise ValueError(
            f"Anyone who reaches {host} could run this function. "
            "Pass secret=, the workers' GRADMILL_CALLBACK_SECRET."
        )
    turn = nullcontext() if concurrent else threading.Lock()

    def evaluate(call: RewardCall) -> dict[str, Any]:
        keywords = {"context": call.context} if with_context else {}
        with turn:
            return answer_from(function(*arguments_for(call, batched), **keywords), call)

    signer = Signer(secret) if secret else None
    return RewardServer(_Listener(family, address, _Answers(evaluate), signer), host)


class _Answers:
    """Workers repeat a call after a fault. A repeat gets the first answer, and costs nothing."""

    def __init__(self, evaluate: RewardFunction) -> None:
        self._evaluate = evaluate
        self._lock = threading.Lock()
        self._running: dict[bytes, Future[bytes]] = {}
        self._recent: OrderedDict[bytes, bytes] = OrderedDict()
        self._recent_bytes = 0

    def get(self, body: bytes, call: RewardCall, media_type: str) -> bytes:
        key, mine = hashlib.sha256(body).digest(), Future[bytes]()
        with self._lock:
            if key in self._recent:
                return self._recent[key]
            first = self._running.setdefault(key, mine)
        if first is mine:
            try:
                mine.set_result(encode(self._evaluate(call), media_type))
            except BaseException as fault:
                mine.set_exception(fault)
            with self._lock:
                del self._running[key]
                if mine.exception() is None:
                    self._remember(key, mine.result())
        return first.result()

    def _remember(self, key: bytes, answer: bytes) -> None:
        self._recent[key] = answer
        self._recent_bytes += len(answer)
        while len(self._recent) > _REMEMBERED_CALLS or self._recent_bytes > _REMEMBERED_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1])


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(
        self, family: socket.AddressFamily, address: Any, answers: _Answers, signer: Signer | None
    ) -> None:
        self.address_family = family
        self.answers, self.signer = answers, signer
        super().__init__(address, _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("A worker hung up.", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def do_POST(self) -> None:
        media_type, length = self.headers.get_content_type(), self.headers["Content-Length"]
        if not (length or "").isdecimal():
            return self.send_error(HTTPStatus.LENGTH_REQUIRED)
        if int(length) > _MAX_BODY_BYTES:
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        body = self.rfile.read(int(length))
        if self.server.socket.fileno() < 0:
            # Closed, but the worker still holds this connection open.
            return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
        if media_type not in (JSON, MSGPACK):
            return self.send_error(HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        if (signer := self.server.signer) and not signer.accepts(dict(self.headers), body):
            _log.warning("A call was refused: its signature is missing, wrong or too old.")
            return self.send_error(HTTPStatus.UNAUTHORIZED)
        try:
            call = RewardCall.model_validate(decode(body, media_type))
        except (UnreadableBody, ValueError, KeyError, TypeError):
            return self.send_error(HTTPStatus.BAD_REQUEST)
        try:
            answer = self.server.answers.get(body, call, media_type)
        except Exception:
            _log.exception("The reward function failed.")
            return self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR)
        return self._send(answer, media_type)

    def _send(self, answer: bytes, media_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug(format, *args)
