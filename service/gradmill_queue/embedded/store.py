"""The record store of an embedded server.

Jobs and asks lie in memory, and a journal copies them to disk. Studies and runs are shared with
other servers, so they lie on disk alone.
"""

import heapq
import time

from gradmill_queue import refusals
from gradmill_queue.embedded.journal import Journal
from gradmill_queue.embedded.shared import SharedStore
from gradmill_queue.embedded.slots import Slot, Slots
from gradmill_queue.quotas import Usage
from gradmill_queue.records import ABSENT, Append, Key, Page, Put, Record, RecordStore
from gradmill_queue.settings import QueueSettings


class EmbeddedStore(RecordStore):
    def __init__(self, settings: QueueSettings, address: str | None) -> None:
        self.slots = Slots(settings)
        self.journal = Journal(self.slots, settings, address or "")
        self.shared = SharedStore(settings)

    async def get(
        self, key: Key, *, body: bool = True, entries_from: int | None = None
    ) -> Record | None:
        if _is_shared(key.kind):
            return await self.shared.get(key, body=body, entries_from=entries_from)
        if entries_from is not None and (slot := self.slots.by_key.get(key)) and slot.entries:
            # A partial tell is acknowledged as a repeat of these entries, so they must be on disk.
            await self.flush(key)
        if not (slot := self.slots.find(key)):
            return None
        record = _record(slot)
        record.body = slot.body if body else b""
        record.entries = [] if entries_from is None else slot.entries[entries_from:]
        return record

    async def list(
        self, kind: str, owner: str, limit: int, before: int | None = None
    ) -> Page[Record]:
        if _is_shared(kind):
            return await self.shared.list(kind, owner, limit, before)
        self.slots.require_complete()
        listed = (
            slot
            for key, slot in self.slots.by_key.items()
            if slot.lasting and key[:2] == (kind, owner)
            if before is None or slot.created_us < before
        )
        slots = heapq.nlargest(limit + 1, listed, key=lambda slot: slot.created_us)
        following = slots[limit - 1].created_us if len(slots) > limit else None
        return Page([_record(slot) for slot in slots[:limit]], following)

    async def delete(self, key: Key) -> bool:
        if _is_shared(key.kind):
            return await self.shared.delete(key)
        if slot := self.slots.find(key):
            self.slots.erase(key)
            if not slot.lasting:
                self.journal.log_reply(slot, expires_at=0.0)
            await self.journal.save([key])
        return slot is not None

    async def flush(self, key: Key) -> None:
        if (slot := self.slots.by_key.get(key)) and slot.lasting and self.slots.tracking:
            await self.journal.save([key])
            if not self.journal.working:
                raise refusals.no_disk()

    async def transfer(self, key: Key, owner: str) -> bool:
        return await self.shared.transfer(key, owner)

    async def put(self, key: Key, put: Put) -> float | None:
        if _is_shared(key.kind):
            return await self.shared.put(key, put)
        old = self.slots.by_key.get(key)
        if not (put.hold_for(old.version, len(old.entries)) if old else put.hold_for(ABSENT, 0)):
            return None
        stays = old and old.quota == put.quota
        more = Usage(0, put.size - old.size) if old and stays else Usage(1, put.size)
        self.slots.require_room(put.quota, key.owner, put.shared, more)
        slot = old or self.slots.new(key, put.shared)
        slot.replace_body(put.body)
        slot.head, slot.shared, slot.lasting = bytes(put.head), put.shared, put.quota != "repeats"
        expires_at = slot.expires_at if put.ttl_s is None else time.time() + put.ttl_s
        self.slots.charge(slot, put.quota, put.size, expires_at)
        if not slot.lasting:
            self.journal.log_reply(slot, expires_at)
        return expires_at

    async def append(self, key: Key, append: Append) -> int | None:
        if _is_shared(key.kind):
            return await self.shared.append(key, append)
        if not self.journal.working:
            # An entry stays in memory if its write fails. Retries must not add it again and again.
            await self.flush(key)
        slot = self.slots.by_key.get(key)
        if not (slot and append.hold_for(slot.version, count := len(slot.entries))):
            return None
        self.slots.require_room(slot.quota, key.owner, slot.shared, Usage(0, append.room))
        slot.entries.append(bytes(append.entry))
        expires_at = slot.expires_at if append.ttl_s is None else time.time() + append.ttl_s
        self.slots.charge(slot, slot.quota, slot.size + len(append.entry), expires_at)
        await self.flush(key)
        return count + 1


def _is_shared(kind: str) -> bool:
    return kind.startswith(("study", "run"))


def _record(slot: Slot) -> Record:
    return Record(
        id=slot.key.id,
        version=slot.version,
        quota=slot.quota,
        created_at=slot.created_us / 1e6,
        expires_at=slot.expires_at,
        count=len(slot.entries),
        head=slot.head,
    )
