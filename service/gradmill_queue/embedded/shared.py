"""The records that all embedded servers of one data folder share. Each write is synced."""

import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

import structlog

from gradmill_queue import refusals
from gradmill_queue.embedded.database import BODY, Database, parts_of, record_of
from gradmill_queue.quotas import Quota, Usage, bounds_of
from gradmill_queue.records import ABSENT, NEVER, Append, Key, Page, Put, Record, RecordStore
from gradmill_queue.settings import QueueSettings

log = structlog.get_logger()

T = TypeVar("T")

_QUOTAS: tuple[Quota, ...] = ("studies", "runs", "run_steps")
_AT_KEY = "kind = ? AND owner = ? AND id = ?"
# How long to wait for another server's write.
_LOCK_WAIT_S = 20.0


class SharedStore(RecordStore):
    def __init__(self, settings: QueueSettings) -> None:
        self.usage = dict.fromkeys(_QUOTAS, Usage())
        """As of this process's last write."""
        self._bounds = bounds_of(settings)
        path = settings.data_dir / "studies.sqlite"
        self._database = Database(path, exclusive=False, wait_s=_LOCK_WAIT_S)

    async def close(self) -> None:
        await self._database.close()

    async def get(
        self, key: Key, *, body: bool = True, entries_from: int | None = None
    ) -> Record | None:
        def read(connection: sqlite3.Connection) -> Record | None:
            if not (row := _find(connection, key)):
                return None
            record = record_of(row)
            if body:
                (record.body,) = parts_of(connection, row, BODY, 0)
            if entries_from is not None:
                record.entries = parts_of(connection, row, entries_from, record.count)
            return record

        return await self._transact(read, "DEFERRED")

    async def list(
        self, kind: str, owner: str, limit: int, before: int | None = None
    ) -> Page[Record]:
        query = (
            "SELECT * FROM records WHERE kind = ? AND owner = ? AND expires_at > ? "
            "AND created_us < ? ORDER BY created_us DESC LIMIT ?"
        )
        terms = (kind, owner, time.time(), NEVER * 1e6 if before is None else before, limit + 1)
        rows = await self._transact(lambda db: db.execute(query, terms).fetchall(), "DEFERRED")
        following = rows[limit - 1]["created_us"] if len(rows) > limit else None
        return Page([record_of(row) for row in rows[:limit]], following)

    async def delete(self, key: Key) -> bool:
        return await self._change(f"DELETE FROM records WHERE {_AT_KEY}", *key)

    async def transfer(self, key: Key, owner: str) -> bool:
        statement = f"UPDATE OR IGNORE records SET owner = ? WHERE {_AT_KEY}"
        return owner != key.owner and await self._change(statement, owner, *key)

    async def put(self, key: Key, put: Put) -> float | None:
        def write(connection: sqlite3.Connection) -> float | None:
            old, now = _find(connection, key), time.time()
            if not (put.hold_for(old["version"], old["count"]) if old else put.hold_for(ABSENT, 0)):
                return None
            more = Usage(0, put.size - old["size"]) if old else Usage(1, put.size)
            self._require_room(connection, put.quota, key.owner, put.shared, more)
            created_us = old["created_us"] if old else time.time_ns() // 1000
            expires_at: float = old["expires_at"] if old else NEVER
            expires_at = expires_at if put.ttl_s is None else now + put.ttl_s
            connection.execute(f"DELETE FROM records WHERE {_AT_KEY}", key)
            row = connection.execute(
                "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?, ?, x'')",
                (*key, put.id, put.quota, put.shared, created_us, expires_at, put.size, put.head),
            ).lastrowid
            connection.execute("INSERT INTO parts VALUES (?, ?, ?)", (row, BODY, put.body))
            return expires_at

        return await self._write(write)

    async def append(self, key: Key, append: Append) -> int | None:
        def write(connection: sqlite3.Connection) -> int | None:
            row, entry = _find(connection, key), append.entry
            if not (row and append.hold_for(row["version"], row["count"])):
                return None
            count: int = row["count"]
            more = Usage(0, append.room)
            self._require_room(connection, row["quota"], key.owner, row["shared"], more)
            connection.execute("INSERT INTO parts VALUES (?, ?, ?)", (row["number"], count, entry))
            connection.execute(
                "UPDATE records SET count = count + 1, size = size + ? WHERE number = ?",
                (len(entry), row["number"]),
            )
            return count + 1

        return await self._write(write)

    def _require_room(
        self, connection: sqlite3.Connection, quota: Quota, owner: str, shared: bool, more: Usage
    ) -> None:
        bound, own = self._bounds[quota], _usage(connection, quota, owner) if shared else None
        if shortage := bound.shortage(_usage(connection, quota), own, more):
            raise refusals.no_room(quota, shortage, more.bytes, bound)

    async def _change(self, statement: str, *terms: str) -> bool:
        return await self._write(lambda db: db.execute(statement, terms).rowcount > 0)

    async def _write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def write(connection: sqlite3.Connection) -> T:
            connection.execute("DELETE FROM records WHERE expires_at <= ?", (time.time(),))
            result = work(connection)
            self.usage = {quota: _usage(connection, quota) for quota in _QUOTAS}
            return result

        return await self._transact(write, "IMMEDIATE")

    async def _transact(self, work: Callable[[sqlite3.Connection], T], begin: str) -> T:
        try:
            return await self._database.transact(work, begin)
        except (sqlite3.Error, OSError) as error:
            log.error("data folder failed", file=str(self._database.path), reason=str(error))
            raise refusals.no_disk() from None


def _find(connection: sqlite3.Connection, key: Key) -> sqlite3.Row | None:
    query = f"SELECT * FROM records WHERE {_AT_KEY} AND expires_at > ?"
    row: sqlite3.Row | None = connection.execute(query, (*key, time.time())).fetchone()
    return row


def _usage(connection: sqlite3.Connection, quota: Quota, owner: str = "%") -> Usage:
    query = "SELECT count(*), coalesce(sum(size), 0) FROM records WHERE quota = ? AND owner LIKE ?"
    return Usage(*connection.execute(query, (quota, owner)).fetchone())
