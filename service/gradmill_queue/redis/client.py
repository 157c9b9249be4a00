"""Runs the Lua operations, moves large values in chunks, and turns Redis's errors into ours."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import suppress
from importlib.resources import files
from ssl import SSLError
from typing import Any, cast

import structlog
from msgspec import json
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from gradmill_protocol.wire.errors import GradmillError, QueueFull
from gradmill_queue import refusals
from gradmill_queue.formats import Packed
from gradmill_queue.jobs import LANES, MAX_DELIVERIES, new_id
from gradmill_queue.quotas import Quota, bounds_of
from gradmill_queue.records import NEVER
from gradmill_queue.redis.link import Argument, Link
from gradmill_queue.refusals import UnfitRedis
from gradmill_queue.settings import QueueSettings

log = structlog.get_logger()

# Larger values stay out of streams and scripts, both of which copy what passes through them.
INLINE_BYTES = 64 * 1024
# One value may hold 512 MB at most. This is just under one of the allocator's size classes, so
# that Redis wastes nothing on rounding.
_CHUNK_BYTES = 4 * 2**20 - 64
# How long an upload lasts if its process dies before a record refers to it.
_ORPHAN_TTL_S = 120
# A blocking read returns this often, which shows that the connection is alive.
BLOCK_MS = 500
# An older one serves jobs, but its scripts hide that it is full or has become a replica.
_OLDEST_REDIS = 7
# Error replies that pass by themselves. Any other would come again if the call were repeated.
_TRANSIENT = ("BUSY", "EXPIRED", "MISCONF", "NOGROUP", "NOREPLICAS", "UNBLOCKED")
_NOT_NOW = (exceptions.ReadOnlyError, exceptions.MasterDownError, exceptions.OutOfMemoryError)


class Client:
    def __init__(self, settings: QueueSettings) -> None:
        assert settings.redis_url is not None
        self.settings = settings
        self.durable = settings.redis_durable
        self._script = _script_for(settings)
        self._sha = hashlib.sha1(self._script.encode(), usedforsecurity=False).hexdigest()
        url = settings.redis_url.get_secret_value()
        self.links: dict[str, Link] = defaultdict(lambda: Link(url, self._on_connect))
        """By use. Scripts must not wait behind large values, nor behind a blocking read."""
        self._fault: str | None = None

    def key(self, name: str) -> str:
        return f"{self.settings.redis_prefix}:{name}"

    async def check(self) -> None:
        """Raise for a Redis that must not be used. One that is down may yet come up."""
        try:
            await self._evaluate("stats")
        except exceptions.RedisError as error:
            if isinstance(error.__cause__, SSLError):
                raise UnfitRedis(
                    f"TLS with Redis failed ({error.__cause__}). For a private authority, add "
                    "?ssl_ca_certs=FILE to GRADMILL_REDIS_URL."
                ) from None
            if isinstance(error, exceptions.AuthenticationError) or not _is_transient(error):
                raise UnfitRedis(
                    f"Redis refused us ({error}). Check the user, password and database in "
                    f"GRADMILL_REDIS_URL. The user needs the ACL rules ~{self.key('*')} +@all "
                    "-@dangerous +info."
                ) from None
            self._report(error)

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self.links.values()))

    async def run(self, operation: str, *arguments: Argument) -> Any:
        return await self._answer(self._evaluate(operation, *arguments))

    async def command(self, *words: Argument, link: str = "values") -> Any:
        return await self._answer(self.links[link].call(*words))

    async def run_with(
        self, value: Packed, operation: str, *arguments: Argument, owed: bool = False
    ) -> Any:
        """Run an operation whose last two arguments are a value: its bytes, or its chunks.

        An `owed` value is the reply to accepted work, which even a full Redis must take.
        """
        if len(value) <= INLINE_BYTES:
            return await self.run(operation, *arguments, bytes(value), b"")
        starts = range(0, len(value), _CHUNK_BYTES)
        blob, unused = f"{new_id()} {len(starts)}".encode(), True
        try:
            for key, start in zip(self._chunk_keys(blob), starts, strict=True):
                words = (key, bytes(value[start : start + _CHUNK_BYTES]), "EX", _ORPHAN_TTL_S)
                try:
                    await self.command("SET", *words)
                except QueueFull:
                    if not owed:
                        raise
                    log.warning("redis is past its maxmemory, to keep the reply to accepted work")
                    await self.run("set", *words)
            unused = False  # Without an answer, the operation may still have taken place.
            answer = await self.run(operation, *arguments, b"", blob)
            unused = answer[0] != b"accepted"
            return answer
        finally:
            with suppress(GradmillError):
                if unused:
                    await self.command("UNLINK", *self._chunk_keys(blob))

    def require_room(self, answer: list[Any], size: int) -> None:
        """Raise 429 or 413 if a script has answered with a shortage and its quota."""
        if answer[0] in (b"full", b"share"):
            shortage, quota = map(bytes.decode, answer)
            bound = bounds_of(self.settings)[cast(Quota, quota)]
            raise refusals.no_room(quota, shortage, size, bound)

    async def fetch(self, body: bytes, blob: bytes, command: str = "GET") -> bytes | None:
        """A value, or None if its chunks have been deleted since its record was read."""
        if not blob:
            return body
        chunks = [await self.command(command, key) for key in self._chunk_keys(blob)]
        return None if None in chunks else b"".join(chunks)

    def _chunk_keys(self, blob: bytes) -> list[str]:
        name, count = blob.decode().split()
        return [self.key(f"blob:{name}:{index + 1}") for index in range(int(count))]

    async def _evaluate(self, *arguments: Argument) -> Any:
        try:
            return await self.links["scripts"].call("EVALSHA", self._sha, 0, *arguments)
        except exceptions.NoScriptError:
            return await self.links["scripts"].call("EVAL", self._script, 0, *arguments)

    async def _answer(self, call: Awaitable[Any]) -> Any:
        try:
            answer = await call
        except exceptions.OutOfMemoryError:
            raise QueueFull("Redis has reached its maxmemory. Try again shortly.") from None
        except (exceptions.RedisError, UnfitRedis) as error:
            if not _is_transient(error):
                log.error("redis script failed", reason=str(error))
                # Not a 503: the same call would fail again.
                raise GradmillError(
                    "A script of the queue failed in Redis. The server has logged the reason.",
                    code="script_failed",
                ) from None
            self._report(error)
            if isinstance(error, exceptions.ReadOnlyError):
                # After a failover, the same address leads to the new primary.
                await self.close()
            raise refusals.no_queue() from None
        if self._fault:
            self._fault = None
            log.info("redis is back")
        return answer

    def _report(self, error: Exception) -> None:
        if str(error) != self._fault:
            self._fault = str(error)
            log.warning("redis is unavailable", reason=self._fault)

    async def _on_connect(self, connection: AbstractConnection) -> None:
        # INFO, because hosted Redis often disables CONFIG.
        await connection.send_command("INFO")
        lines = (await connection.read_response()).decode().splitlines()
        info = dict(line.partition(":")[::2] for line in lines)
        if info.get("loading") == "1":
            # Until it has read its append-only file, it says that it has none.
            raise exceptions.BusyLoadingError("Redis is loading its data")
        if objection := _objection_to(info):
            raise UnfitRedis(objection)
        logs = info.get("aof_enabled") == "1"
        # Only CONFIG tells whether the file is ever synced. Without it, trust Redis's default.
        with suppress(exceptions.ResponseError):
            await connection.send_command("CONFIG", "GET", "appendfsync")
            logs &= b"no" not in await connection.read_response()
        self.durable = self.settings.redis_durable or logs


def _objection_to(info: dict[str, str]) -> str | None:
    if int((version := info["redis_version"]).partition(".")[0]) < _OLDEST_REDIS:
        return f"This Redis is version {version}. Use version {_OLDEST_REDIS} or later."
    if info.get("cluster_enabled") == "1":
        return "Redis Cluster is not supported. Use one primary, with cluster mode off."
    if info.get("redis_mode") == "sentinel" or info.get("role") == "slave":
        return "This Redis is a replica or a Sentinel. Point GRADMILL_REDIS_URL at the primary."
    if (policy := info.get("maxmemory_policy")) != "noeviction":
        return f"This Redis may evict jobs: its maxmemory-policy is {policy}. Set it to noeviction."
    return None


def _is_transient(error: Exception) -> bool:
    """To redis-py 8, LOADING, NOAUTH and WRONGPASS are connection errors, and OOM is a reply."""
    refused = isinstance(error, exceptions.ResponseError) and not isinstance(error, _NOT_NOW)
    return not refused or str(error).startswith(_TRANSIENT)


def _script_for(settings: QueueSettings) -> str:
    config = {
        "prefix": settings.redis_prefix,
        "bounds": bounds_of(settings),
        "lanes": LANES,
        "lease": to_ms(settings.lease_s),
        "result_ttl": to_ms(settings.result_ttl_s),
        "never": to_ms(NEVER),
        "max_deliveries": MAX_DELIVERIES,
    }
    parts = ("quotas", "upgrade", "jobs", "leases", "records")
    texts = [(files(__package__) / "lua" / f"{part}.lua").read_text() for part in parts]
    return "\n".join([f"local config = cjson.decode('{json.encode(config).decode()}')", *texts])


def to_ms(seconds: float) -> int:
    return max(1, round(seconds * 1000))
