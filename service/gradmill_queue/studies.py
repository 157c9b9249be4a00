"""Studies on the record store. Each is one record, whose entries are the study's log.

A process keeps the studies that it has read, and reads only the entries that are new to it. It
appends only to the log that it has checked against, so callers in any number of processes may
add at once.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from gradmill_protocol.studies.rows import Definition
from gradmill_protocol.studies.study import Added, Entry, Head, Reserved, Study
from gradmill_protocol.wire.errors import Forbidden, NotFound, quoted
from gradmill_protocol.work import stored
from gradmill_queue.records import ABSENT, Append, Key, Page, Put, RecordStore

T = TypeVar("T")

KIND = "study"
_CACHED_BYTES = 2**28
# More than this takes milliseconds, so it is read on a thread.
_INLINE_ROWS = 2_000
_ROWS_PER_ENTRY, _BYTES_PER_ROW = 20, 16


class Address(NamedTuple):
    owner: str
    name: str
    study_id: str | None = None
    """If given, a study that has replaced that one is not found."""

    @property
    def key(self) -> Key:
        return Key(KIND, self.owner, self.name)


class _Cached(NamedTuple):
    version: str
    study: Study


class Studies:
    """A `Study` that is returned may change at the caller's next await. Its `rows` never do."""

    def __init__(self, records: RecordStore) -> None:
        self._records = records
        # A study that is larger than the whole cache has it to itself.
        self._cache: LRUCache[Key, _Cached] = LRUCache(
            _CACHED_BYTES, lambda cached: min(cached.study.memory_bytes, _CACHED_BYTES)
        )
        self._locks: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()

    async def create(self, address: Address, definition: Definition, *, shared: bool) -> Study:
        """The study of that name, which has another definition if it was there before."""
        while True:
            async with self._lock(address):
                if cached := await self._read(address.key):
                    return cached.study
            head = stored.pack(Head(address.name, definition, secrets.token_hex(8), time.time()))
            put = Put("studies", head, shared=shared, if_version=ABSENT)
            await self._records.put(address.key, put)

    async def open(self, address: Address) -> Study:
        async with self._lock(address):
            return (await self._found(address)).study

    async def append(
        self, address: Address, entry_for: Callable[[Study], Entry | None], rows: int = 0
    ) -> Study:
        """Append what `entry_for` makes of the study, which is called again if another process
        got in first. `rows` is the size of its work."""
        async with self._lock(address):
            while True:
                version, study = cached = await self._found(address)
                if (entry := await _sized(rows, partial(entry_for, study))) is None:
                    return study
                # Rows must not be paid for unless the store has room for them.
                spare = study.definition.bytes_of(entry.rows) if isinstance(entry, Reserved) else 0
                append = Append(
                    stored.pack(entry), spare, if_version=version, if_count=study.entries
                )
                if await self._records.append(address.key, append):
                    self._cache.pop(address.key, None)
                    await _sized(rows, partial(study.apply, entry))
                    self._cache[address.key] = cached
                    return study

    async def add(self, address: Address, added: Added) -> Study:
        """Rows that a request has paid for. Where they contradict the study, it keeps its own."""
        return await self.append(
            address, lambda study: study.news(added, keep_stored=True), len(added.rewards)
        )

    async def page(self, owner: str, limit: int, before: int | None) -> Page[Head]:
        found = await self._records.list(KIND, owner, limit, before)
        return Page([stored.unpack(record.head, Head) for record in found.items], found.next)

    async def delete(self, address: Address) -> None:
        self._cache.pop(address.key, None)
        if not await self._records.delete(address.key):
            raise _not_found(address)

    async def hand_over(self, owner: str, name: str, new_owner: str) -> bool:
        """False if the new owner has a study of that name."""
        return await self._records.transfer(Address(owner, name).key, new_owner)

    def require_durable(self) -> None:
        """The API calls this before it accepts any change to a study."""
        if not self._records.durable:
            raise Forbidden(
                "This server's Redis would forget a study when it restarts. Its operator can turn "
                "on `appendonly` and `appendfsync`, or vouch for it with "
                "GRADMILL_REDIS_DURABLE=true.",
                code="store_not_durable",
            )

    def _lock(self, address: Address) -> asyncio.Lock:
        return self._locks.setdefault(address.key, asyncio.Lock())

    async def _found(self, address: Address) -> _Cached:
        cached = await self._read(address.key)
        if cached is None or address.study_id not in (None, cached.study.head.id):
            raise _not_found(address)
        return cached

    async def _read(self, key: Key) -> _Cached | None:
        cached = self._cache.get(key)
        record = await self._records.get(key, entries_from=cached.study.entries if cached else 0)
        # While it changes, a study is out of the cache: a cancelled caller leaves none half done.
        self._cache.pop(key, None)
        if record is None:
            return None
        if cached and (cached.version != record.version or record.count < cached.study.entries):
            return await self._read(key)
        study = cached.study if cached else Study(stored.unpack(record.head, Head))
        rows = sum(_ROWS_PER_ENTRY + len(entry) // _BYTES_PER_ROW for entry in record.entries)
        await _sized(rows, partial(_apply, study, record.entries))
        cached = self._cache[key] = _Cached(record.version, study)
        return cached


def _apply(study: Study, entries: list[bytes]) -> None:
    for entry in entries:
        study.apply(stored.unpack(entry, Entry))


async def _sized(rows: int, work: Callable[[], T]) -> T:
    return work() if rows <= _INLINE_ROWS else await asyncio.to_thread(work)


def _not_found(address: Address) -> NotFound:
    if address.study_id is not None:
        return NotFound(f"The study {quoted(address.name)} was deleted while this was under way.")
    return NotFound(
        f"This key has no study named {quoted(address.name)}. Create it with PUT, or list the "
        "studies at /v1/studies. Letter case matters."
    )
