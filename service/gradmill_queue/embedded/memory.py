"""The in-process queue. Objects pass as they are, and nothing outlives the process."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from gradmill_protocol.wire.answers import Expected
from gradmill_queue import refusals
from gradmill_queue.bounds import Store, bounds_of
from gradmill_queue.embedded.ledger import Ledger
from gradmill_queue.interface import Feed, Queue
from gradmill_queue.jobs import (
    Delivery,
    Idempotency,
    Job,
    JobView,
    Lane,
    Outcome,
    QueueStats,
    Status,
    Told,
)
from gradmill_queue.settings import QueueSettings
from gradmill_queue.sizing import destination_of, lane_of, weigh


@dataclass(kw_only=True, slots=True)
class _Record:
    name: str
    owner: str
    store: Store
    timer: asyncio.TimerHandle
    """Fires at the deadline of a live job, and at the expiry of anything else."""


@dataclass(kw_only=True, slots=True)
class _JobRecord(_Record):
    view: JobView
    background: bool
    delivery: Delivery | None
    """Dropped when the job ends, and its tensors with it."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    idempotency: Idempotency | None = None


@dataclass(kw_only=True, slots=True)
class _AskRecord(_Record):
    shape: Expected
    content: Any


class MemoryQueue(Queue, Feed):
    """Both ends in one object, for an API and a worker on the same event loop."""

    durable = False

    def __init__(self, settings: QueueSettings) -> None:
        self._settings = settings
        self._ledgers = {store: Ledger(bound) for store, bound in bounds_of(settings).items()}
        self._records: dict[str, _Record] = {}
        self._idempotent: dict[tuple[str, str], _JobRecord] = {}
        self._queued: dict[Lane, OrderedDict[str, Delivery]] = {
            "short": OrderedDict(),
            "long": OrderedDict(),
        }
        self._arrivals = {lane: asyncio.Event() for lane in self._queued}
        self._running: dict[str, Delivery] = {}
        self._to_stop: set[str] = set()
        self._has_worker = False

    async def run(self, job: Job) -> Outcome:
        if not self._has_worker:
            raise refusals.no_worker()
        record = self._admit(job, background=False)
        try:
            await record.ended.wait()
        finally:
            self._close(job.id, "cancelled")
        assert record.view.outcome is not None
        return record.view.outcome

    async def submit(self, job: Job, idempotency: Idempotency | None = None) -> JobView:
        if idempotency and (earlier := self._idempotent.get((job.owner, idempotency.key))):
            if earlier.idempotency != idempotency:
                raise refusals.reused_key()
            return self._view(earlier)
        record = self._admit(job, background=True)
        if idempotency:
            record.idempotency = idempotency
            self._idempotent[job.owner, idempotency.key] = record
        return self._view(record)

    async def look(self, job_id: str, owner: str, wait_s: float = 0.0) -> JobView:
        record = self._records.get(f"job:{job_id}")
        if not (isinstance(record, _JobRecord) and record.background and record.owner == owner):
            raise refusals.unknown_job()
        if wait_s > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await record.ended.wait()
        if record.store == "results" and record.name in self._records:
            self._keep_for_repeats(record, self._ledgers["results"].refund(record.name))
        return self._view(record)

    async def cancel(self, job_id: str, owner: str) -> JobView:
        await self.look(job_id, owner)
        self._close(job_id, "cancelled")
        return await self.look(job_id, owner)

    async def ask_shape(self, ask_id: str, owner: str) -> Expected:
        return self._ask(ask_id, owner).shape

    async def stats(self) -> QueueStats:
        firsts = [next(iter(lane.values())).job for lane in self._queued.values() if lane]
        return QueueStats(
            workers=int(self._has_worker),
            queued=sum(map(len, self._queued.values())),
            running=len(self._running),
            oldest_queued_s=max((time.time() - job.submitted_at for job in firsts), default=0.0),
            usage={store: ledger.total for store, ledger in self._ledgers.items()},
        )

    @asynccontextmanager
    async def feed(self) -> AsyncIterator[Feed]:
        self._has_worker = True
        try:
            yield self
        finally:
            self._has_worker = False
            for delivery in self._running.values():
                self._enqueue(delivery)
            self._running.clear()
            for record in list(self._records.values()):
                if isinstance(record, _JobRecord) and not record.background:
                    self._close(record.view.id, "failed", Outcome(error=refusals.no_worker()))

    async def take(self, lane: Lane, limit: int, *, wait: bool = True) -> list[Delivery]:
        queued = self._queued[lane]
        if wait and not queued and self._has_worker:
            self._arrivals[lane].clear()
            await self._arrivals[lane].wait()
        taken = [queued.popitem(last=False) for _ in range(min(limit, len(queued)))]
        self._running.update(taken)
        return [delivery for _, delivery in taken]

    async def reclaim(self, limit: int) -> list[Delivery]:
        return []

    async def renew(self) -> Collection[str]:
        stop, self._to_stop = self._to_stop, set()
        return stop

    async def finish(self, delivery: Delivery, outcome: Outcome) -> None:
        self._running.pop(delivery.job.id, None)
        self._close(delivery.job.id, "failed" if outcome.error else "succeeded", outcome)

    async def retire(self) -> None:
        self._has_worker = False
        for arrival in self._arrivals.values():
            arrival.set()

    async def store_ask(self, job: Job, shape: Expected, body: Any) -> float:
        name, size, ttl_s = f"ask:{job.id}", weigh(body), self._settings.ask_ttl_s
        if name in self._records:
            self._erase(name)
        self._require_room("asks", job, size)
        timer = asyncio.get_running_loop().call_later(ttl_s, self._erase, name)
        self._records[name] = _AskRecord(
            name=name, owner=job.owner, store="asks", timer=timer, shape=shape, content=body
        )
        self._ledgers["asks"].charge(name, job.owner, size)
        return time.time() + ttl_s

    async def load_ask(self, ask_id: str, owner: str, body_type: type[Any]) -> Any:
        return self._ask(ask_id, owner).content

    async def settle_ask(self, ask_id: str, owner: str, told: Told) -> Told:
        record = self._ask(ask_id, owner)
        if isinstance(record.content, Told):
            return record.content
        record.content = told
        self._ledgers["asks"].refund(record.name)
        self._keep_for_repeats(record, weigh(told))
        return told

    def _ask(self, ask_id: str, owner: str) -> _AskRecord:
        record = self._records.get(f"ask:{ask_id}")
        if not (isinstance(record, _AskRecord) and record.owner == owner):
            raise refusals.unknown_ask()
        return record

    def _require_room(self, store: Store, job: Job, size: int) -> None:
        if shortage := self._ledgers[store].shortage(job.owner, job.shared, size):
            raise refusals.no_room(store, shortage, size, self._settings)

    def _admit(self, job: Job, *, background: bool) -> _JobRecord:
        size = weigh(job)
        self._require_room("queue", job, size)
        if destination := destination_of(job.work, background):
            self._require_room(destination, job, 1)
        delivery = Delivery(job, lane_of(job.work, size))
        record = _JobRecord(
            name=f"job:{job.id}",
            owner=job.owner,
            store="queue",
            timer=asyncio.get_running_loop().call_later(job.deadline_s, self._overdue, job.id),
            view=JobView(job.id, "queued"),
            background=background,
            delivery=delivery,
        )
        self._records[record.name] = record
        self._ledgers["queue"].charge(record.name, job.owner, size)
        self._enqueue(delivery)
        return record

    def _enqueue(self, delivery: Delivery) -> None:
        self._queued[delivery.lane][delivery.job.id] = delivery
        self._arrivals[delivery.lane].set()

    def _view(self, record: _JobRecord) -> JobView:
        if delivery := self._running.get(record.view.id):
            return JobView(record.view.id, "running", delivery.progress)
        return record.view

    def _overdue(self, job_id: str) -> None:
        self._close(job_id, "failed", Outcome(error=refusals.overdue()))

    def _close(self, job_id: str, status: Status, outcome: Outcome | None = None) -> None:
        record = self._records.get(f"job:{job_id}")
        if not isinstance(record, _JobRecord) or record.delivery is None:
            return
        delivery, record.delivery = record.delivery, None
        self._queued[delivery.lane].pop(job_id, None)
        if self._running.pop(job_id, None):
            self._to_stop.add(job_id)
        progress = 1.0 if status == "succeeded" else delivery.progress
        record.view = JobView(job_id, status, progress, outcome)
        record.ended.set()
        if not record.background:
            self._erase(record.name)
            return
        record.timer.cancel()
        loop = asyncio.get_running_loop()
        record.timer = loop.call_later(self._settings.result_ttl_s, self._erase, record.name)
        self._ledgers["queue"].refund(record.name)
        self._ledgers["results"].charge(record.name, record.owner, weigh(outcome))
        record.store = "results"

    def _keep_for_repeats(self, record: _Record, size: int) -> None:
        repeats = self._ledgers["repeats"]
        while repeats.shortage(record.owner, False, size) and (oldest := repeats.oldest()):
            self._erase(oldest)
        repeats.charge(record.name, record.owner, size)
        record.store = "repeats"

    def _erase(self, name: str) -> None:
        record = self._records.pop(name)
        record.timer.cancel()
        self._ledgers[record.store].refund(name)
        if isinstance(record, _JobRecord) and record.idempotency:
            del self._idempotent[record.owner, record.idempotency.key]
