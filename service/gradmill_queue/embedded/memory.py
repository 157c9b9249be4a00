"""The in-process queue. A waiting request's job and reply pass as they are, without encoding."""

import asyncio
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

import msgspec

from gradmill_protocol.wire.errors import GradmillError
from gradmill_queue import formats, refusals
from gradmill_queue.embedded.slots import Slot
from gradmill_queue.embedded.store import EmbeddedStore
from gradmill_queue.jobs import (
    LANES,
    MAX_DELIVERIES,
    Delivery,
    Job,
    Lane,
    Outcome,
    QueueStats,
    destination_of,
    lane_of,
    weigh,
)
from gradmill_queue.queue import SKIPPING_WAIT_S, Feed, JobState, Notice, Queue
from gradmill_queue.quotas import Quota, Usage
from gradmill_queue.records import Key
from gradmill_queue.settings import QueueSettings


class _Notes(msgspec.Struct):
    """The `state` of a job's record."""

    lane: Lane
    submitted_at: float
    overdue_at: float
    token: str = ""
    digest: str = ""
    deliveries: int = 0
    ending: str = ""
    progress: float = 0.0
    answers: int = 0
    """How many calls it had stored when it was last delivered."""
    alone: bool = False
    """Whether that delivery had the server to itself, so that a crash was the job's own doing."""


@dataclass(slots=True)
class _Live:
    slot: Slot
    notes: _Notes
    waiting: Job | None
    """A waiting request's job. A background one is the body of its record."""
    timer: asyncio.TimerHandle | None = None

    @property
    def advanced(self) -> bool:
        """Whether it has stored an answer since it was last delivered."""
        return len(self.slot.entries) > self.notes.answers


class MemoryQueue(Queue, Feed):
    """Both ends in one object, for an API and a worker on the same event loop."""

    records: EmbeddedStore

    def __init__(self, settings: QueueSettings, address: str | None = None) -> None:
        self._store = EmbeddedStore(settings, address)
        super().__init__(self._store, settings.ask_ttl_s, defers_runs=True)
        self._settings, self._address = settings, address
        self._slots, self._journal = self._store.slots, self._store.journal
        self._live: dict[str, _Live] = {}
        self._by_token: WeakValueDictionary[str, Slot] = WeakValueDictionary()
        self._queued: dict[Lane, dict[str, OrderedDict[str, _Live]]] = {
            lane: defaultdict(OrderedDict) for lane in LANES
        }
        self._arrivals = {lane: asyncio.Event() for lane in LANES}
        self._running: dict[str, Delivery] = {}
        self._stopping: set[str] = set()
        self._interrupted: list[_Live] = []
        """Jobs that were running when the last server crashed, and may have been the cause."""
        self._last_tries: OrderedDict[str, _Live] = OrderedDict()
        """Jobs that one more crash would fail. They wait for `reclaim`."""
        self._suspect: _Live | None = None
        """The first of those. It runs before any other job, and alone."""
        self._alone_until = math.inf
        self._has_worker = False

    @property
    def durable(self) -> bool:
        return self._journal.working

    async def __aenter__(self) -> Self:
        if self._address:
            await self._journal.open(self._take_up)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._journal.close()
        await self.runs.close()
        await self._store.shared.close()

    async def stats(self) -> QueueStats:
        backlogs = [jobs for lane in self._queued.values() for jobs in lane.values() if jobs]
        firsts = [next(iter(jobs.values())).notes.submitted_at for jobs in backlogs]
        return QueueStats(
            workers=int(self._has_worker),
            queued=sum(map(len, backlogs)) + len(self._last_tries),
            running=len(self._running),
            oldest_queued_s=time.time() - min(firsts) if firsts else 0.0,
            usage={**self._slots.totals, **self._store.shared.usage},  # type: ignore[dict-item]
        )

    @asynccontextmanager
    async def feed(self) -> AsyncIterator[Feed]:
        self._has_worker = True
        try:
            yield self
        finally:
            self._has_worker = False
            for job_id, live in list(self._live.items()):
                if live.waiting:
                    self._close(job_id, "no_worker")
                elif self._running.pop(job_id, None):
                    live.notes.deliveries -= 1
                    self._note(live)
                    self._backlog(live)[job_id] = live
            self._stopping.clear()

    async def take(
        self, lane: Lane, limit: int, *, wait: bool = True, skip: Collection[str] = ()
    ) -> list[Delivery]:
        def backlogs() -> list[OrderedDict[str, _Live]]:
            return [
                jobs for owner, jobs in self._queued[lane].items() if jobs and owner not in skip
            ]

        if self._suspect and self._waits_for_suspect():
            await asyncio.sleep(SKIPPING_WAIT_S if wait else 0)
            return []
        if wait and not backlogs() and self._has_worker:
            self._arrivals[lane].clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(SKIPPING_WAIT_S if skip else None):
                    await self._arrivals[lane].wait()
        taken = [
            jobs.popitem(last=False)[1] for jobs in backlogs() for _ in range(min(limit, len(jobs)))
        ]
        deliveries = [delivery for live in taken if (delivery := self._deliver(live))]
        if suspects := [live.slot.key for live in taken if live.notes.deliveries > 1]:
            # The count must be on disk before a job can kill the server again.
            await self._journal.save(suspects)
        return deliveries

    async def reclaim(self, limit: int) -> list[Delivery]:
        """A last try runs beside no other job that may have caused the crash."""
        self._interrupted = [
            live
            for live in self._interrupted
            if self._live.get(live.slot.key.id) is live and not live.advanced
        ]
        live = next(iter(self._last_tries.values()), None)
        if live is None or (self._interrupted and live is not self._suspect):
            return []
        del self._last_tries[live.slot.key.id]
        if live is self._suspect:
            self._alone_until = time.monotonic() + self._settings.lease_s
        self._interrupted.append(live)
        delivery = self._deliver(live)
        await self._journal.save([live.slot.key])
        return [delivery] if delivery else []

    async def renew(self, *, has_gpu: bool = False) -> Collection[str]:
        stop, self._stopping = self._stopping, set()
        return stop

    async def finish(self, delivery: Delivery, outcome: Outcome) -> None:
        job_id = delivery.job.id
        if self._running.get(job_id) is delivery:
            self._close(job_id, "failed" if outcome.error else "succeeded", outcome)
        self._stopping.discard(job_id)

    async def retire(self) -> None:
        self._has_worker = False
        for arrival in self._arrivals.values():
            arrival.set()

    async def _submitted_under(self, token: str) -> tuple[str, str] | None:
        if not ((slot := self._by_token.get(token)) and slot.key in self._slots.by_key):
            self._slots.require_complete()
            return None
        await self._journal.save([slot.key])
        return slot.key.id, formats.unpack(slot.state, _Notes).digest

    async def _enqueue(self, job: Job, token: str, digest: str) -> str | None:
        if token and (earlier := await self._submitted_under(token)):
            if earlier[1] != digest:
                raise refusals.reused_key()
            return earlier[0]
        key = Key("job", job.owner, job.id)
        if slot := self._slots.by_key.get(key):
            before = formats.unpack(slot.state, _Notes)
            if before.ending in ("", "succeeded"):
                return job.id
            token, digest = before.token, before.digest
        if not (job.background or self._has_worker):
            raise refusals.no_worker()
        body = formats.pack(job) if job.background else b""
        size = (len(body) or weigh(job)) + (sum(map(len, slot.entries)) if slot else 0)
        self._slots.require_room("queue", job.owner, job.shared, Usage(1, size))
        if destination := destination_of(job):
            self._slots.require_room(destination, job.owner, job.shared, Usage(1, 1))

        slot = slot or self._slots.new(key, job.shared)
        entries = slot.entries
        slot.replace_body(body)
        slot.head, slot.entries, slot.lasting = b"", entries, job.background
        overdue_at = time.time() + job.deadline_s
        self._slots.charge(slot, "queue", size, overdue_at + self._settings.result_ttl_s)
        notes = _Notes(lane_of(job, size), job.submitted_at, overdue_at, token, digest)
        self._start(live := _Live(slot, notes, None if job.background else job))
        if token:
            self._by_token[token] = slot
        if job.background:
            self._note(live)
            await self._journal.save([key])
        return None

    async def _state(
        self, job_id: str, owner: str, *, end: str = "", watch: bool = False
    ) -> JobState | None:
        key = Key("job", owner, job_id)
        if not (slot := self._slots.find(key)) or not (slot.lasting or end == "overdue"):
            return None
        if end:
            self._close(job_id, end)
            await self._journal.save([key])
        if delivery := self._running.get(job_id):
            return JobState("running", delivery.progress)
        if not slot.lasting:
            return None
        notes = formats.unpack(slot.state, _Notes)
        return JobState(notes.ending or "queued", notes.progress)

    async def _mark_read(self, job_id: str, owner: str) -> None:
        slot = self._slots.by_key.get(Key("job", owner, job_id))
        if slot and slot.quota == "results":
            succeeded = formats.unpack(slot.state, _Notes).ending == "succeeded"
            quota: Quota = "repeats" if succeeded else "failures"
            self._slots.charge(slot, quota, slot.size, slot.expires_at)

    def _abandon(self, job_id: str) -> None:
        if (live := self._live.get(job_id)) and live.waiting:
            self._close(job_id, "cancelled")

    def _backlog(self, live: _Live) -> OrderedDict[str, _Live]:
        return self._queued[live.notes.lane][live.slot.key.owner if live.slot.shared else ""]

    def _start(self, live: _Live) -> None:
        job_id = live.slot.key.id
        self._live[job_id] = live
        if not live.waiting:
            left_s = live.notes.overdue_at - time.time()
            live.timer = asyncio.get_running_loop().call_later(
                left_s, self._close, job_id, "overdue"
            )
        self._backlog(live)[job_id] = live
        self._arrivals[live.notes.lane].set()

    def _take_up(self, slots: list[Slot]) -> None:
        for slot in [slot for slot in slots if slot.state]:
            notes = formats.unpack(slot.state, _Notes)
            if notes.token:
                self._by_token[notes.token] = slot
            if not notes.ending:
                self._restore(_Live(slot, notes, None))
        self._suspect = next(iter(self._last_tries.values()), None)

    def _restore(self, live: _Live) -> None:
        """Take up a job that the last server left unfinished."""
        job_id, notes = live.slot.key.id, live.notes
        if live.advanced:
            # It is getting somewhere, so it cannot crash the server for ever.
            notes.deliveries, notes.answers = min(notes.deliveries, 1), len(live.slot.entries)
        self._start(live)
        if notes.deliveries >= MAX_DELIVERIES and notes.alone:
            self._close(job_id, "killed")
        elif notes.deliveries >= MAX_DELIVERIES - 1:
            self._last_tries[job_id] = self._backlog(live).pop(job_id)
            # A last try among other jobs has proved nothing. That job goes first now, and alone.
            self._last_tries.move_to_end(job_id, last=notes.deliveries < MAX_DELIVERIES)
            notes.deliveries = MAX_DELIVERIES - 1
        elif notes.deliveries:
            self._interrupted.append(live)

    def _waits_for_suspect(self) -> bool:
        """Until it ends or stores an answer, but no longer than a lease."""
        live = self._suspect
        in_doubt = live and self._live.get(live.slot.key.id) is live and not live.advanced
        if not (in_doubt and time.monotonic() < self._alone_until):
            self._suspect = None
        return self._suspect is not None

    def _deliver(self, live: _Live) -> Delivery | None:
        try:
            job = live.waiting or formats.unpack(live.slot.body, Job)
        except GradmillError as error:
            self._close(live.slot.key.id, "failed", Outcome(error=error))
            return None
        # If it was cancelled and resumed, this delivery itself stops the last one.
        self._stopping.discard(job.id)
        live.notes.deliveries += 1
        live.notes.answers, live.notes.alone = len(live.slot.entries), live is self._suspect
        if not live.waiting:
            self._note(live)
        self._running[job.id] = Delivery(job, live.notes.lane, live.notes.deliveries)
        return self._running[job.id]

    def _note(self, live: _Live) -> None:
        live.slot.state = formats.pack(live.notes)
        self._slots.touch(live.slot)

    def _close(self, job_id: str, ending: str, outcome: Outcome | None = None) -> None:
        """End a job, unless it has ended. `Queue` says what its record then holds."""
        if not (live := self._live.get(job_id)):
            return
        slot, succeeded = live.slot, ending == "succeeded"
        kept = not live.waiting or (slot.entries and not succeeded)
        # First, since a reply that cannot be stored raises, and the worker then reports that.
        packed = formats.pack_outcome(outcome) if kept and outcome else b""
        del self._live[job_id]
        self._backlog(live).pop(job_id, None)
        self._last_tries.pop(job_id, None)
        if live.timer:
            live.timer.cancel()
        if delivery := self._running.pop(job_id, None):
            self._stopping.add(job_id)
            live.notes.progress = delivery.progress
        self._notices.deliver(job_id, Notice(ending, outcome))
        if slot.key not in self._slots.by_key:
            return
        if not kept:
            self._slots.erase(slot.key)
            return
        if succeeded:
            slot.replace_body(packed)
        else:
            slot.head, slot.body = bytes(packed), slot.body or formats.pack(live.waiting)
        slot.lasting, live.notes.ending = True, ending
        self._note(live)
        quota: Quota = "failures" if live.waiting else "results"
        size = len(packed) if succeeded else slot.size
        self._slots.charge(slot, quota, size, time.time() + self._settings.result_ttl_s)
