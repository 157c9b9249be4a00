"""Asks as records. The head says what a tell must hold. The body is the ask, and then its reply."""

from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.wire.encoding import rfc3339
from gradmill_queue import formats, refusals
from gradmill_queue.jobs import Job, Reply, Told, is_id
from gradmill_queue.records import Append, Key, Page, Put, Record, RecordStore, Write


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
        put = Put("asks", head, formats.pack(body), job.shared, ttl_s=self._ttl_s)
        expires_at = await self._records.put(key, put)
        assert expires_at is not None
        if durable:
            await self._records.flush(key)
        return expires_at

    async def shape(self, ask_id: str, owner: str) -> Expected:
        """What a tell for this ask must hold, without loading the ask."""
        return formats.unpack((await self._get(ask_id, owner, body=False)).head, Expected)

    async def told(self, ask_id: str, owner: str) -> Told | None:
        """None while the ask is open."""
        record = await self._get(ask_id, owner)
        return formats.unpack(record.body, Told) if record.quota == "repeats" else None

    async def settle(
        self,
        ask: Record,
        job: Job,
        told: Told,
        final: bool = False,
        if_written: Write | None = None,
    ) -> bool:
        """Replace an ask with its answer, unless another answer was first. A `final` one also gives
        way to rows that have come since the ask was read."""
        key, count = Key("ask", job.owner, ask.id), ask.count if final else None
        put = Put("repeats", ask.head, formats.pack(told), job.shared, if_written, if_count=count)
        # After a failover in Redis, the same ask has another version.
        while put.if_version != ask.version and ask.quota != "repeats":
            put.if_version = ask.version
            if await self._records.put(key, put):
                return True
            ask = await self._get(ask.id, job.owner, body=False)
        return False

    async def append(self, ask: Record, owner: str, entry: formats.Packed) -> bool:
        """Add a partial tell and renew the ask, unless it has changed since it was read."""
        append = Append(entry, if_version=ask.version, if_count=ask.count, ttl_s=self._ttl_s)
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
        told = record if body else await self._get(ask_id, owner)
        raise AlreadyTold(formats.unpack(told.body, Told))

    async def _get(
        self, ask_id: str, owner: str, *, body: bool = True, entries_from: int | None = None
    ) -> Record:
        key = Key("ask", owner, ask_id)
        if is_id(ask_id) and (
            record := await self._records.get(key, body=body, entries_from=entries_from)
        ):
            return record
        raise refusals.unknown_ask()
