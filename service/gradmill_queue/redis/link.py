"""One Redis connection that any number of tasks share, their commands pipelined in order.

redis-py's client lends each command a pooled connection, which costs more than the round trip
itself and raises when the pool is empty. This uses its connection class directly.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import hiredis
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError, ResponseError

Argument = bytes | str | int | float

# Redis counts as gone after this many seconds without an answer that is due.
_PATIENCE_S = 5


class LinkDown(Exception):
    """The connection failed. The command may or may not have been carried out."""


class Link:
    def __init__(self, url: str, vet: Callable[[AbstractConnection], Awaitable[None]]) -> None:
        pool = ConnectionPool.from_url(url, socket_connect_timeout=2, socket_read_size=2**20)
        # Whatever the URL says: replies are read as RESP2 bytes, and timed by `_watch`.
        pool.connection_kwargs.update(protocol=2, decode_responses=False, socket_timeout=None)
        self._connection: AbstractConnection = pool.make_connection()  # type: ignore[no-untyped-call]
        self._vet = vet
        self._outbox: list[bytes] = []
        self._has_mail = asyncio.Event()
        self._waiting: deque[asyncio.Future[Any] | None] = deque()
        self._silent_s = 0
        self._session: asyncio.Task[None] | None = None
        self.connected = False

    def call(self, *command: Argument) -> asyncio.Future[Any]:
        """Send a command, connecting if need be. Fails with `LinkDown` or Redis's own error."""
        future = asyncio.get_running_loop().create_future()
        self._enqueue(command, future)
        return future

    def post(self, *command: Argument) -> None:
        """Send a command whose answer, or loss, does not matter."""
        self._enqueue(command, None)

    def drop(self) -> None:
        """Hang up. The next command connects anew."""
        if self.connected and self._session:
            self.connected = False
            self._session.cancel()

    async def close(self) -> None:
        if session := self._session:
            session.cancel()
            await asyncio.wait([session])

    def _enqueue(self, command: tuple[Argument, ...], future: asyncio.Future[Any] | None) -> None:
        self._outbox.append(hiredis.pack_command(command))  # type: ignore[arg-type]
        self._waiting.append(future)
        self._has_mail.set()
        if self._session is None:
            self._session = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        cause: BaseException | None = None
        try:
            async with asyncio.timeout(_PATIENCE_S):
                await self._connection.connect()  # type: ignore[no-untyped-call]
                await self._vet(self._connection)
            self.connected, self._silent_s = True, 0
            async with asyncio.TaskGroup() as tasks:
                for part in (self._write, self._read, self._watch):
                    tasks.create_task(part())
        except ExceptionGroup as group:
            cause = group.exceptions[0]
        except Exception as error:
            cause = error
        finally:
            self.connected = False
            await self._connection.disconnect(nowait=True)
            self._fail_all(cause)

    def _fail_all(self, cause: BaseException | None) -> None:
        self._session = None
        self._outbox.clear()
        while self._waiting:
            future = self._waiting.popleft()
            if future and not future.done():
                error = LinkDown(f"{type(cause).__name__}: {cause}")
                error.__cause__ = cause
                future.set_exception(error)

    async def _write(self) -> None:
        while await self._has_mail.wait():
            self._has_mail.clear()
            if not self._connection.is_connected:
                # Sending would quietly reconnect, and answers would go to the wrong callers.
                raise RedisError("the connection closed")
            mail, self._outbox = self._outbox, []
            await self._connection.send_packed_command(mail, check_health=False)

    async def _read(self) -> None:
        while True:
            try:
                self._answer(await self._connection.read_response())
            except ResponseError as error:
                self._answer(error.with_traceback(None))

    def _answer(self, response: Any) -> None:
        self._silent_s = 0
        future = self._waiting.popleft()
        if future is None or future.done():
            return
        if isinstance(response, ResponseError):
            future.set_exception(response)
        else:
            future.set_result(response)

    async def _watch(self) -> None:
        # Counting wake-ups, not the clock, keeps a stall of this process from looking like Redis's.
        while self._silent_s <= _PATIENCE_S:
            await asyncio.sleep(1)
            self._silent_s = self._silent_s + 1 if self._waiting else 0
        raise TimeoutError(f"no answer for {_PATIENCE_S} s")
