"""Asks as records. The head says what a tell must hold. The body is the ask, and then its reply."""

from typing import TypeVar

from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.wire.encoding import rfc3339
from gradmill_queue import formats, refusals
from gradmill_queue.jobs import Job, Reply, Told, is_id
from gradmill_queue.records import Append, Key, Page, Put, Record, RecordStore, Write

T = TypeVar("T")


class AlreadyTold(Exception):
    def __init__(self, told: Told) -> None:
        self.told = told


class Asks:
    """An id that is unknown, expired or another owner's raises the 404 error."""

    def __init__(self, records: RecordStore, ttl_s: float) -> None:
        self._records = records
        self._ttl_s = ttl_s

    async def store(
        self, job: Job, shape: Expected, body: object, *, durable: bool = False
    ) -> float:
        """Keep an ask under its job's id and return when it expires. Raises 429 without room.

        Set `durable` for an ask that holds paid rewards. It is then on disk when this returns.
        """
        key, head = Key("ask", job.owner, job.id), formats.pack(shape)
        # Nobody can have told an ask whose job is delivered again: its id was never sent.
        put = Put("asks", head, formats.pack(body), job.shared, self._ttl_s)
        expires_at = await self._records.put(key, put)
        assert expires_at is not None
        if durable:
            await self._records.flush(key)
        return expires_at

    async def shape(self, ask_id: str, owner: str) -> Expected:
        """What a tell for this ask must hold, without loading the ask."""
        return formats.unpack((await self._get(ask_id, owner, body=False)).head, Expected)

    async def load(self, ask_id: str, owner: str, body_type: type[T]) -> T | Told:
        """The body that was stored, or a `Told` once the ask has been answered."""
        record = await self._get(ask_id, owner)
        if record.quota == "repeats":
            return formats.unpack(record.body, Told)
        return formats.unpack(record.body, body_type)

    async def settle(
        self,
        ask_id: str,
        owner: str,
        told: Told,
        *,
        shared: bool = False,
        known: Record | None = None,
    ) -> Told:
        """Replace an ask with its answer. The first answer wins, and is the one returned.

        `known` is the ask as last read, which saves reading it again.
        """
        ask = known or await self._get(ask_id, owner, body=False)
        while ask.quota != "repeats":
            if await self.try_to_settle(ask, owner, told, shared):
                return told
            ask = await self._get(ask_id, owner, body=False)
        return await self.load(ask_id, owner, Told)

    async def try_to_settle(
        self, ask: Record, owner: str, told: Told, shared: bool, if_written: Write | None = None
    ) -> bool:
        """False if the ask has changed since it was read, or the other write has not been made."""
        put = Put("repeats", ask.head, formats.pack(told), shared, None, ask.version, if_written)
        return await self._records.put(Key("ask", owner, ask.id), put) is not None

    async def append(self, ask: Record, owner: str, entry: formats.Packed) -> bool:
        """Add a partial tell and renew the ask, unless it has changed since it was read."""
        append = Append(entry, ask.version, ask.count, self._ttl_s)
        return await self._records.append(Key("ask", owner, ask.id), append) is not None

    async def list(self, owner: str, limit: int, before: int | None = None) -> Page[Reply]:
        """The open asks, as `AskSummary` describes them."""
        records, following = await self._records.list("ask", owner, limit, before)
        asks = [
            {
                "id": ask.id,
                "rows": formats.unpack(ask.head, Expected).rows,
                "created_at": rfc3339(ask.created_at),
                "expires_at": rfc3339(ask.expires_at),
            }
            for ask in records
        ]
        return Page(asks, following)

    async def delete(self, ask_id: str, owner: str) -> None:
        if not (is_id(ask_id) and await self._records.delete(Key("ask", owner, ask_id))):
            raise refusals.unknown_ask()

    async def read(
        self, ask_id: str, owner: str, *, body: bool = True, entries_from: int | None = None
    ) -> Record:
        """An open ask, whose entries are its partial tells. Raises `AlreadyTold` for any other."""
        record = await self._get(ask_id, owner, body=body, entries_from=entries_from)
        if record.quota != "repeats":
            return record
        raise AlreadyTold(await self.load(ask_id, owner, Told))

    async def _get(
        self, ask_id: str, owner: str, *, body: bool = True, entries_from: int | None = None
    ) -> Record:
        key = Key("ask", owner, ask_id)
        if is_id(ask_id) and (
            record := await self._records.get(key, body=body, entries_from=entries_from)
        ):
            return record
        raise refusals.unknown_ask()
