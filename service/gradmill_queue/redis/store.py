"""The record store in Redis."""

import asyncio
from typing import Any
from urllib.parse import quote, unquote

from gradmill_queue.records import Append, Key, Page, Put, Record, RecordStore, Terms
from gradmill_queue.redis.client import Client, to_ms


class RedisStore(RecordStore):
    def __init__(self, client: Client) -> None:
        self._client = client

    @property
    def durable(self) -> bool:
        return self._client.durable

    async def put(self, key: Key, put: Put) -> float | None:
        other = (_place(put.if_written[0])[0], put.if_written[1].id) if put.if_written else ("", "")
        contents = (put.quota, put.id, int(put.shared), bytes(put.head), put.size)
        arguments = (*_place(key), *_terms(put), *other, *contents)
        answer = await self._client.run_with(
            put.body, "put", *arguments, owed=put.quota == "repeats"
        )
        self._client.require_room(answer, put.size)
        return answer[1] / 1000 if answer[0] == b"accepted" else None

    async def append(self, key: Key, append: Append) -> int | None:
        arguments = (*_place(key), *_terms(append), append.room, bytes(append.entry))
        answer = await self._client.run("append", *arguments)
        self._client.require_room(answer, append.room)
        return int(answer[1]) if answer[0] == b"accepted" else None

    async def get(
        self, key: Key, *, body: bool = True, entries_from: int | None = None
    ) -> Record | None:
        start = -1 if entries_from is None else entries_from
        # Twice, because another process may replace the chunks while we read them.
        for _ in range(2):
            if not (found := await self._client.run("get", *_place(key), int(body), start)):
                break
            if (value := await self._client.fetch(*found[-2:])) is not None:
                return _record(key, found, value)
        return None

    async def list(
        self, kind: str, owner: str, limit: int, before: int | None = None
    ) -> Page[Record]:
        end = "+inf" if before is None else f"({before}"
        found = await self._client.run("list", kind, owner, end, limit + 1)
        ids = [unquote(name.rpartition(b":")[2]) for name in found[: 2 * limit : 2]]
        records = await asyncio.gather(*(self.get(Key(kind, owner, i), body=False) for i in ids))
        following = int(float(found[2 * limit - 1])) if len(found) > 2 * limit else None
        return Page([record for record in records if record], following)

    async def delete(self, key: Key) -> bool:
        return bool(await self._client.run("delete", *_place(key)))

    async def transfer(self, key: Key, owner: str) -> bool:
        target = key._replace(owner=owner)
        return bool(await self._client.run("transfer", *_place(key), *_place(target)))


def _place(key: Key) -> tuple[str, str]:
    """A record's name and its owner. The ids of jobs and asks are unique by themselves."""
    scope = key.kind if key.kind in ("job", "ask") else f"{key.kind}:{key.owner}"
    return f"{scope}:{quote(key.id, safe='')}", key.owner


def _terms(terms: Terms) -> tuple[str, int, int | str]:
    version = "*" if terms.if_version is None else terms.if_version
    count = -1 if terms.if_count is None else terms.if_count
    return version, count, "" if terms.ttl_s is None else to_ms(terms.ttl_s)


def _record(key: Key, found: Any, body: bytes) -> Record:
    version, quota, created_us, expires_ms, count, head, entries, _, _ = found
    return Record(
        id=key.id,
        version=version.decode(),
        quota=quota.decode(),
        created_at=float(created_us) / 1e6,
        expires_at=expires_ms / 1000,
        count=count,
        head=head,
        body=body,
        entries=entries,
    )
