"""Serving a Python function as a reward callback."""

import hashlib
import ipaddress
import json
import logging
import math
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, cast

import numpy as np
from cachetools import LRUCache, cached

from gradmill.documents import plain
from gradmill.fields import RewardFunction
from gradmill.functions import answer_from, arguments_for, require_gradients, with_seeds
from gradmill_protocol.wire.encoding import JSON, MSGPACK, decode, encode
from gradmill_protocol.wire.errors import UnreadableBody
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.replies import RewardCall
from gradmill_protocol.wire.webhooks import BUSY_HEADER, TIMEOUT_HEADER, Signer

_log = logging.getLogger("gradmill")
_MAX_BODY_BYTES = Limits().max_body_bytes
_REMEMBERED_BYTES = 64 * 2**20
# An answer counts as at least this, so that no more than 1,024 are kept.
_LEAST_BYTES = _REMEMBERED_BYTES // 1024
# A call with a timeout waits for its turn this long, and no more than this share of the timeout.
_LONGEST_TURN_WAIT_S, _TURN_WAIT_SHARE = 1.0, 0.05


class _Reply(NamedTuple):
    body: bytes
    is_complete: bool

    def size(self) -> float:
        """One that a worker would refuse is too large to keep, so a resumed job gets another."""
        return max(len(self.body), _LEAST_BYTES) if self.is_complete else math.inf


class RewardServer(ThreadingHTTPServer):
    """A running callback. Pass `url` to `estimate`, and close it or use it in a `with` block."""

    request_queue_size = 1024

    def __init__(
        self, host: str, port: int, secret: str, reply_to: Callable[..., _Reply], turns: int
    ) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[0]
        if not secret and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError(
                f"Anyone who reaches {host} could run this function. "
                "Pass secret=client.callback_secret()."
            )
        self.reply_to, self.turn = reply_to, threading.Semaphore(turns)
        self.signer = Signer(secret) if secret else None
        super().__init__(cast(Any, address), _Handler)
        self.port = self.server_port
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/reward"
        self._thread = threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until it is closed, for a program that only serves."""
        self._thread.join()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("A worker hung up.", exc_info=True)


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

    # Workers repeat a call after a fault. A repeat gets the first answer, and costs nothing.
    @cached(
        LRUCache(_REMEMBERED_BYTES, _Reply.size),
        key=lambda body, *_: hashlib.sha256(body).digest(),
        condition=threading.Condition(),
    )
    def reply_to(body: bytes, call: RewardCall, media_type: str) -> _Reply:
        keywords = {"context": call.context} if with_context else {}
        result = with_seeds(function, call)(*arguments_for(call, batched), **keywords)
        answer = require_gradients(answer_from(result, call), call)
        is_complete = all(_is_finite_for_each_row(part, call) for part in answer.values())
        if is_complete or media_type != JSON:
            return _Reply(encode(answer, media_type), is_complete)
        # `encode` would write an infinity as null, which `on_missing` would take for a failed row.
        return _Reply(json.dumps(plain(answer)).replace("NaN", "null").encode(), False)

    return RewardServer(host, port, secret, reply_to, sys.maxsize if concurrent else 1)


def _is_finite_for_each_row(part: Any, call: RewardCall) -> bool:
    has_rows = isinstance(part, np.ndarray) and part.shape[:1] == call.problems.shape
    return has_rows and bool(np.isfinite(part).all())


class _Handler(BaseHTTPRequestHandler):
    server: RewardServer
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
        if not self.server.turn.acquire(timeout=self._turn_wait_s()):
            # The worker sends the call again at once, with its whole timeout.
            return self._send(HTTPStatus.TOO_MANY_REQUESTS, b"", {BUSY_HEADER: "1"})
        try:
            if self._worker_has_gone():
                self.close_connection = True
                return None
            answer = self.server.reply_to(body, call, media_type).body
        except BaseException:
            _log.exception("The reward function failed.")
            return self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR)
        finally:
            self.server.turn.release()
        return self._send(HTTPStatus.OK, answer, {"Content-Type": media_type})

    def _turn_wait_s(self) -> float | None:
        with suppress(TypeError, ValueError):
            if (timeout_s := float(self.headers[TIMEOUT_HEADER])) >= 0:
                return min(timeout_s * _TURN_WAIT_SHARE, _LONGEST_TURN_WAIT_S)
        return None

    def _worker_has_gone(self) -> bool:
        """As when its job was cancelled while this call waited for its turn."""
        self.connection.setblocking(False)
        try:
            return not self.connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        finally:
            self.connection.settimeout(self.timeout)

    def _send(self, status: HTTPStatus, answer: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug(format, *args)
