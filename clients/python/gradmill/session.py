"""What the calls to one server share: its address and key, and how a request is retried."""

import math
import os
import random
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote, urlencode

import httpx
from pydantic import BaseModel

from gradmill import errors
from gradmill.documents import write
from gradmill.runtimes import Blocking
from gradmill_protocol.wire.encoding import MSGPACK, decode
from gradmill_protocol.wire.errors import UnreadableBody
from gradmill_protocol.wire.limits import DEFAULT_DEADLINE_S

if TYPE_CHECKING:
    from gradmill.awaiting import Awaiting

Runtime: TypeAlias = "Blocking | Awaiting"
Result = TypeVar("Result")
Model = TypeVar("Model", bound=BaseModel)

DEFAULT_URL = "http://127.0.0.1:8000"

_CONNECT_S = 10.0
# Time to read, check and answer a request, so that the server's own 504 arrives first.
_GRACE_S = 30.0
_LONGEST_WAIT_S = 1e8
_PIECE_BYTES = 2**20
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10.0
_LONGEST_RETRY_AFTER_S = 120.0
_RETRIES_OF_FIRST_CONTACT = 2
# The global generator belongs to the caller, who may have seeded it.
_jitter = random.SystemRandom()


class Request(NamedTuple):
    method: str
    path: str
    timeout_s: float
    body: bytes | None = None
    idempotency_key: str | None = None
    repeatable: bool = True


class Session:
    def __init__(
        self, base: httpx.URL, api_key: str | None, retries: int, runtime: Runtime
    ) -> None:
        self.url, self.runtime = str(base).rstrip("/"), runtime
        self._retries = retries
        self._has_answered = False
        self._headers = {"Host": base.netloc.decode(), "Accept": MSGPACK}
        key = (os.environ.get("GRADMILL_API_KEY", "") if api_key is None else api_key).strip()
        if key:
            self._headers["Authorization"] = f"Bearer {header_text(key, 'api_key')}"
        self.identity = hash((self.url, key))
        """Equal for sessions that see the same asks and jobs."""

    async def post(
        self,
        path: str,
        document: Any,
        read: Callable[[Any], Result],
        idempotency_key: str | None = None,
        method: str = "POST",
    ) -> Result:
        fields = document if isinstance(document, Mapping) else {}
        reward = fields.get("reward")
        calls_back = isinstance(reward, Mapping) and reward.get("url") is not None
        wait_s = fields.get("deadline_s") if idempotency_key is None else 0
        # A callback's evaluations cost money; the key makes a second submission a no-op.
        safe = not calls_back or idempotency_key is not None
        request = Request(method, path, _patience(wait_s), write(document), idempotency_key, safe)
        return await self._exchange(request, read)

    async def fetch(
        self, method: str, path: str, read: Callable[[Any], Result], wait_s: float = 0.0
    ) -> Result:
        path = f"{path}?wait={quote(str(wait_s))}" if wait_s else path
        return await self._exchange(Request(method, path, _patience(wait_s)), read)

    async def pages(
        self, path: str, read: Callable[[Any], Iterable[Result]], limit: int | None, size: int = 100
    ) -> list[Result]:
        """The items that `read` finds in page after page of `size`: all, or the first `limit`."""
        most, items = math.inf if limit is None else limit, list[Result]()
        query = {"limit": min(size, most)}
        while len(items) < most:
            where = f"{path}?{urlencode(query)}"
            new, query["cursor"] = await self.fetch("GET", where, lambda p: ([*read(p)], p["next"]))
            items += new
            if query["cursor"] is None:
                break
        return items[:limit]

    async def list_all(self, path: str, kind: type[Model], limit: int | None) -> list[Model]:
        field = path.rpartition("/")[2]
        return await self.pages(path, lambda page: map(kind.model_validate, page[field]), limit)

    async def attempt(self, method: str, path: str, timeout_s: float = _CONNECT_S) -> bool:
        """Send a request once, and say whether it succeeded."""
        try:
            return await self._send(Request(method, path, timeout_s), lambda _: True)
        except errors.GradmillError:
            return False

    async def _exchange(self, request: Request, read: Callable[[Any], Result]) -> Result:
        failures = 0
        while True:
            try:
                return await self._send(request, read)
            except errors.GradmillError as error:
                if not self._may_retry(request, error, failures):
                    raise
                backoff_s = min(_FIRST_PAUSE_S * 2.0 ** min(failures, 16), _LONGEST_PAUSE_S)
                pause_s = max(error.retry_after_s or 0.0, backoff_s)
            failures += 1
            await self.runtime.sleep(pause_s * _jitter.uniform(1.0, 1.25))

    def _may_retry(self, request: Request, error: errors.GradmillError, failures: int) -> bool:
        """A failed callback is final: drawing until it stops failing would bias the gradient."""
        if failures >= self._retries or (error.retry_after_s or 0.0) > _LONGEST_RETRY_AFTER_S:
            return False
        if error.code == "unreachable":
            # A server that has never answered is more likely mistyped than restarting.
            return self._has_answered or failures < _RETRIES_OF_FIRST_CONTACT
        if error.status == 503 or error.code in ("connection_lost", "gateway_error"):
            # The work may have begun, or even ended.
            return request.repeatable
        return error.status == 429 or error.code == "body_stalled"

    async def _send(self, request: Request, read: Callable[[Any], Result]) -> Result:
        try:
            response = await self.runtime.send(self._for_http(request))
        except httpx.RequestError as fault:
            raise errors.from_transport(fault, self.url) from fault
        self._has_answered = True
        if not response.is_success:
            raise errors.from_response(response, self.url)
        media_type = response.headers.get("content-type", "").partition(";")[0]
        try:
            return read(
                None if response.status_code == 204 else decode(response.content, media_type)
            )
        except (UnreadableBody, ValueError, KeyError, TypeError) as fault:
            raise errors.from_response(response, self.url) from fault

    def _for_http(self, request: Request) -> httpx.Request:
        method, path, seconds, body, key, _ = request
        headers, stream = dict(self._headers), None if body is None else _Pieces(body)
        if body is not None:
            headers |= {"Content-Type": MSGPACK, "Content-Length": str(len(body))}
        if key is not None:
            headers["Idempotency-Key"] = header_text(key, "idempotency_key")
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_S), pool=None).as_dict()
        url = f"{self.url}/{path.lstrip('/')}"
        return httpx.Request(
            method, url, headers=headers, stream=stream, extensions={"timeout": timeout}
        )


class _Pieces(httpx.SyncByteStream, httpx.AsyncByteStream):
    """httpcore copies the rest of a piece after each partial write, which is quadratic."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._body), _PIECE_BYTES):
            yield self._body[start : start + _PIECE_BYTES]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


def path_of(collection: str, name: str) -> str:
    if not (isinstance(name, str) and name.strip()):
        raise errors.InvalidRequest(f"A name must be text that is not blank, and {name!r} is not.")
    return f"{collection}/{quote(name.strip(), safe='')}"


def header_text(text: str, name: str) -> str:
    if not (text.strip() and text.isascii() and text.isprintable()):
        raise errors.InvalidRequest(f"{name} must be one line of ASCII text.")
    return text.strip()


def read_url(text: str | None) -> httpx.URL:
    try:
        url = httpx.URL((text or os.environ.get("GRADMILL_URL") or DEFAULT_URL).strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or url.userinfo:
        raise errors.InvalidRequest(
            f"The server's URL must look like {DEFAULT_URL}. A key goes in GRADMILL_API_KEY."
        )
    return url.copy_with(fragment=None)


def _patience(wait_s: Any) -> float:
    """A value that is no usable number is left for the server to refuse."""
    try:
        seconds = float(wait_s)
    except (TypeError, ValueError, OverflowError):
        seconds = DEFAULT_DEADLINE_S
    return _GRACE_S + (min(seconds, _LONGEST_WAIT_S) if seconds > 0 else 0.0)
