"""Records in memory, with their quotas and expiry. `redis/lua/quotas.lua` has the same rules."""

import asyncio
import time
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field

from gradmill_queue.embedded.database import BODY
from gradmill_queue.jobs import new_id
from gradmill_queue.quotas import Quota, Usage, bounds_of
from gradmill_queue.records import NEVER, Key, NoRoom
from gradmill_queue.settings import QueueSettings

# Of each key's newest replies to tells, this many go to disk, and past the first this many bytes.
_NEWEST_REPLIES, _NEWEST_REPLY_BYTES = 16, 2**20


@dataclass(slots=True, weakref_slot=True, eq=False)
class Slot:
    """One record."""

    key: Key
    shared: bool
    created_us: int
    version: str = field(default_factory=new_id)
    head: bytes = b""
    body: bytes = b""
    entries: list[bytes] = field(default_factory=list)
    state: bytes = b""
    """What the queue notes about a job."""
    quota: Quota = "queue"
    size: int = 0
    expires_at: float = NEVER
    timer: asyncio.TimerHandle | None = None
    """Set once the record is charged to its quota."""
    lasting: bool = True
    """Whether it is listed and goes to disk. A waiting request's job is not, nor a told ask."""
    saved: bool = False
    unsaved_from: int = BODY
    """The position of the first part that the disk lacks."""

    def replace_body(self, body: bytes) -> None:
        self.version, self.body, self.entries, self.unsaved_from = new_id(), body, [], BODY


class Slots:
    def __init__(self, settings: QueueSettings) -> None:
        self.bounds = bounds_of(settings)
        self.totals = dict.fromkeys(self.bounds, Usage())
        self.by_key: dict[Key, Slot] = {}
        self.changed_at: dict[Key, float] = {}
        """The records that the disk is behind on, and since when. Empty unless `tracking`."""
        self.tracking = False
        self._own_bytes: dict[tuple[Quota, str], int] = defaultdict(int)
        self._own: dict[tuple[Quota, str], OrderedDict[Key, Slot]] = defaultdict(OrderedDict)
        self._newest_us = 0
        self._newest_replies: dict[str, deque[tuple[Key, int]]] = defaultdict(deque)

    def new(self, key: Key, shared: bool) -> Slot:
        # Pages need times that differ, whatever the clock's resolution.
        self._newest_us = max(self._newest_us + 1, time.time_ns() // 1000)
        return Slot(key, shared, self._newest_us)

    def lack_of_room(self, quota: Quota, owner: str, shared: bool, more: Usage) -> NoRoom | None:
        if self.bounds[quota].evicts:
            return None
        shortage = self.bounds[quota].shortage(*self._usage(quota, owner, shared), more)
        return NoRoom(quota, shortage) if shortage else None

    def charge(self, slot: Slot, quota: Quota, size: int, expires_at: float) -> None:
        """Keep a record under a quota, in place of its earlier charge."""
        self._refund(slot)
        bound, owner = self.bounds[quota], slot.key.owner
        own = self._own[quota, owner]
        while own and bound.evicts:
            if not bound.shortage(*self._usage(quota, owner, slot.shared), Usage(1, size)):
                break
            self.erase(next(iter(own)))
        slot.quota, slot.size, slot.expires_at = quota, size, expires_at
        loop = asyncio.get_running_loop()
        slot.timer = loop.call_later(expires_at - time.time(), self.erase, slot.key)
        self.by_key[slot.key] = own[slot.key] = slot
        self._count(slot, 1)
        self.touch(slot)

    def erase(self, key: Key) -> None:
        self._refund(slot := self.by_key.pop(key))
        if slot.saved:
            self.touch(slot)
        else:
            self.changed_at.pop(key, None)

    def touch(self, slot: Slot) -> None:
        if self.tracking and (slot.lasting or slot.saved):
            self.changed_at.setdefault(slot.key, time.monotonic())
        else:
            self.changed_at.pop(slot.key, None)

    def touch_while_newest(self, slot: Slot) -> None:
        """For a told ask, whose caller may never have got the reply. A quick training loop has
        told many more before this one is due on disk, and so writes nothing until it stops."""
        if not self.tracking:
            return
        newest = self._newest_replies[slot.key.owner]
        newest.append((slot.key, slot.size))
        self.changed_at.setdefault(slot.key, time.monotonic())
        excess = sum(size for _, size in newest) - slot.size - _NEWEST_REPLY_BYTES
        while len(newest) > _NEWEST_REPLIES or excess > 0:
            key, size = newest.popleft()
            excess -= size
            if (older := self.by_key.get(key)) and not older.saved:
                self.changed_at.pop(key, None)

    def _usage(self, quota: Quota, owner: str, shared: bool) -> tuple[Usage, Usage | None]:
        own = Usage(len(self._own[quota, owner]), self._own_bytes[quota, owner])
        return self.totals[quota], own if shared else None

    def _refund(self, slot: Slot) -> None:
        if slot.timer:
            slot.timer.cancel()
            slot.timer = None
            del self._own[slot.quota, slot.key.owner][slot.key]
            self._count(slot, -1)

    def _count(self, slot: Slot, sign: int) -> None:
        total = self.totals[slot.quota]
        self.totals[slot.quota] = Usage(total.entries + sign, total.bytes + sign * slot.size)
        self._own_bytes[slot.quota, slot.key.owner] += sign * slot.size
