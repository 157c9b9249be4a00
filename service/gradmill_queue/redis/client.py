"""Runs the Lua operations, moves large values in chunks, and turns Redis faults into ours."""

import asyncio
import hashlib
from collections.abc import Awaitable
from importlib.resources import files
from ssl import SSLError
from typing import Any

import structlog
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import (
    AuthenticationError,
    NoScriptError,
    OutOfMemoryError,
    ReadOnlyError,
    ResponseError,
)

from gradmill_queue import refusals
from gradmill_queue.bounds import bounds_of
from gradmill_queue.interface import UnfitRedis
from gradmill_queue.jobs import MAX_DELIVERIES, new_id
from gradmill_queue.redis.link import Argument, Link, LinkDown
from gradmill_queue.settings import QueueSettings

log = structlog.get_logger()

# Larger values stay out of streams and scripts, both of which copy what passes through them.
INLINE_BYTES = 64 * 1024
# Just under one of the allocator's size classes, so that Redis wastes nothing on rounding.
_CHUNK_BYTES = 4 * 2**20 - 64
# How long an upload lasts if its process dies before a record refers to it.
_ORPHAN_TTL_S = 120
# A blocking read returns this often, which shows that the connection is alive.
BLOCK_MS = 500
# An older one serves jobs, but its scripts hide that it is full or has become a replica.
_OLDEST_REDIS = 7

Stowed = tuple[bytes, bytes]
"""A value as a record holds it: (the bytes, nothing) or (nothing, a reference to chunks)."""


class Client:
    def __init__(self, settings: QueueSettings) -> None:
        assert settings.redis_url is not None
        self.settings = settings
        self._url = settings.redis_url.get_secret_value()
        self._script = _script_for(settings)
        self._sha = hashlib.sha1(self._script.encode(), usedforsecurity=False).hexdigest()
        self._links: list[Link] = []
        self._commands = self.new_link()
        self._bulk = self.new_link()
        self._fault: str | None = None

    @property
    def connected(self) -> bool:
        return self._commands.connected

    def key(self, name: str) -> str:
        return f"{self.settings.redis_prefix}:{name}"

    def new_link(self) -> Link:
        """A connection of its own, for a blocking read."""
        self._links.append(Link(self._url, _vet))
        return self._links[-1]

    async def check(self) -> None:
        """Raise for a Redis that must not be used. One that is down may yet come up."""
        try:
            await self._commands.call("PING")
        except LinkDown as error:
            if isinstance(error.__cause__, UnfitRedis):
                raise error.__cause__ from None
            # A ResponseError here comes from the handshake: no such database, or no permission.
            if isinstance(error.__cause__, AuthenticationError | ResponseError):
                raise UnfitRedis(
                    f"Redis refused the connection ({error.__cause__}). "
                    "Check the user, password and database in GRADMILL_REDIS_URL."
                ) from None
            if isinstance(untrusted := error.__cause__ and error.__cause__.__cause__, SSLError):
                raise UnfitRedis(
                    f"TLS with Redis failed ({untrusted}). For a private authority, add "
                    "?ssl_ca_certs=FILE to GRADMILL_REDIS_URL."
                ) from None
            self._report(error)
        except ResponseError as error:
            self._report(error)

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links))

    async def run(self, operation: str, *arguments: Argument) -> Any:
        return await self.answer(self._evaluate(operation, arguments))

    async def answer(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except OutOfMemoryError:
            raise refusals.redis_full() from None
        except (LinkDown, ResponseError) as error:
            self._report(error)
            if isinstance(error, ReadOnlyError):
                # After a failover, the same address leads to the new primary.
                for link in self._links:
                    link.drop()
            raise refusals.no_queue() from None

    async def stow(self, value: bytes) -> Stowed:
        if len(value) <= INLINE_BYTES:
            return value, b""
        name, starts = new_id(), range(0, len(value), _CHUNK_BYTES)
        blob = f"{name} {len(starts)}".encode()
        try:
            for key, start in zip(self._chunk_keys(blob), starts, strict=True):
                chunk = value[start : start + _CHUNK_BYTES]
                await self.answer(self._bulk.call("SET", key, chunk, "EX", _ORPHAN_TTL_S))
        except BaseException:
            self.discard(blob)
            raise
        return b"", blob

    async def fetch(self, body: bytes, blob: bytes) -> bytes | None:
        """A stowed value, or None if it has been deleted since its record was read."""
        if not blob:
            return body
        chunks = [await self.answer(self._bulk.call("GET", key)) for key in self._chunk_keys(blob)]
        return None if None in chunks else b"".join(chunks)

    def discard(self, blob: bytes) -> None:
        if blob:
            self._bulk.post("UNLINK", *self._chunk_keys(blob))

    def _chunk_keys(self, blob: bytes) -> list[str]:
        name, count = blob.decode().split()
        return [self.key(f"blob:{name}:{index + 1}") for index in range(int(count))]

    async def _evaluate(self, operation: str, arguments: tuple[Argument, ...]) -> Any:
        try:
            result = await self._commands.call("EVALSHA", self._sha, 0, operation, *arguments)
        except NoScriptError:
            result = await self._commands.call("EVAL", self._script, 0, operation, *arguments)
        if self._fault:
            self._fault = None
            log.info("redis is back")
        return result

    def _report(self, error: Exception) -> None:
        if str(error) != self._fault:
            self._fault = str(error)
            log.warning("redis is unavailable", reason=self._fault)


async def _vet(connection: AbstractConnection) -> None:
    # INFO, because hosted Redis often disables CONFIG.
    await connection.send_command("INFO")
    lines = (await connection.read_response()).decode().splitlines()
    info = dict(line.partition(":")[::2] for line in lines)
    if int((version := info["redis_version"]).partition(".")[0]) < _OLDEST_REDIS:
        raise UnfitRedis(f"This Redis is version {version}. Use version {_OLDEST_REDIS} or later.")
    if info.get("role") == "slave":
        raise UnfitRedis("This Redis is a replica. Point GRADMILL_REDIS_URL at the primary.")
    if (policy := info.get("maxmemory_policy")) != "noeviction":
        raise UnfitRedis(
            f"This Redis may evict jobs: its maxmemory-policy is {policy}. Set it to noeviction."
        )


def _script_for(settings: QueueSettings) -> str:
    bounds = ", ".join(
        f"{store} = {{entries = {bound.entries}, bytes = {bound.bytes}}}"
        for store, bound in bounds_of(settings).items()
    )
    config = (
        f"local config = {{prefix = '{settings.redis_prefix}', bounds = {{{bounds}}}, "
        f"lease = {to_ms(settings.lease_s)}, ask_ttl = {to_ms(settings.ask_ttl_s)}, "
        f"result_ttl = {to_ms(settings.result_ttl_s)}, max_deliveries = {MAX_DELIVERIES}}}"
    )
    folder = files("gradmill_queue.redis") / "lua"
    parts = ("stores", "jobs", "leases", "asks")
    return "\n".join([config, *((folder / f"{part}.lua").read_text() for part in parts)])


def to_ms(seconds: float) -> int:
    return max(1, round(seconds * 1000))
