"""The worker loop: take jobs, keep their leases, report how they ended, and drain."""

import asyncio
from collections.abc import Awaitable
from contextlib import nullcontext, suppress

import structlog

from gradmill_protocol.wire.errors import GradmillError, Unavailable
from gradmill_queue.jobs import LANES, Delivery, Lane, Outcome
from gradmill_queue.queue import Feed
from gradmill_worker import allocator, metrics
from gradmill_worker.jobs.executor import JobExecutor
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.settings import WorkerSettings
from gradmill_worker.shares import MemoryBudget, Shares, is_budgeted

log = structlog.get_logger()

# Seconds between lease renewals. Cancelled work may go on for this long.
_BEAT_S = 0.2
# Seconds between polls of the queue, for a worker that is too busy for a blocking read.
_POLL_S = 0.02
_IDLE_BEATS_BEFORE_RELEASE = 10
_BATCH = 64
# With this many of a key's turns waiting for a thread, a worker leaves its new jobs to others.
_SHORT_BACKLOG, _LONG_BACKLOG = 8, 4

# Made now, so that each series is there from the start.
_PHASES = {phase: metrics.JOB_SECONDS.labels(phase) for phase in ("queue", "compute", "callback")}

_Task = asyncio.Task[Outcome]


class Worker:
    def __init__(self, feed: Feed, executor: JobExecutor, settings: WorkerSettings) -> None:
        self._feed = feed
        self._executor = executor
        self._compute = executor.compute
        self._settings = settings
        self._places = {lane: Shares(settings.max_worker_jobs) for lane in LANES}
        self._memory = MemoryBudget(settings.max_worker_bytes)
        self._tasks: set[_Task] = set()
        self._stoppable: dict[str, _Task] = {}
        self._taking = True
        self._idle_beats = 0
        self._redelivery_ended = asyncio.Event()

    async def run(self, stop: asyncio.Event, ready: asyncio.Event) -> None:
        """Work until `stop` is set, then give the jobs in hand `drain_s` to finish."""
        metrics.JOBS_IN_HAND.set_function(lambda: self._in_hand)
        try:
            async with asyncio.TaskGroup() as loops:
                heartbeat = loops.create_task(self._beat(ready))
                device = loops.create_task(self._compute.watch())
                intakes = [*map(self._take, LANES), self._take_over()]
                taking = [loops.create_task(intake) for intake in intakes]
                await stop.wait()
                log.info("worker draining", jobs=self._in_hand)
                self._taking = False
                await self._feed.retire()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._settings.drain_s):
                        await asyncio.wait(taking)
                        await asyncio.gather(*self._tasks, return_exceptions=True)
                for loop in (heartbeat, device, *taking):
                    loop.cancel()
        except Exception:
            log.exception("worker failed")
            raise
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def _in_hand(self) -> int:
        return sum(places.held.total() for places in self._places.values())

    async def _beat(self, ready: asyncio.Event) -> None:
        while True:
            with suppress(GradmillError):  # The queue has logged it. The next beat tries again.
                has_gpu = self._compute.devices.fastest.type != "cpu"
                for job_id in await self._feed.renew(has_gpu=has_gpu):
                    if task := self._stoppable.get(job_id):
                        task.cancel()
                if not ready.is_set():
                    ready.set()
                    log.info("worker ready", device=str(self._compute.devices.fastest))
            self._idle_beats = 0 if self._in_hand else self._idle_beats + 1
            if self._idle_beats == _IDLE_BEATS_BEFORE_RELEASE:
                allocator.release_freed_memory()
            await asyncio.sleep(_BEAT_S)

    def _full_shares(self, lane: Lane) -> set[str]:
        """The keys of which this worker has enough jobs in this lane."""
        places, backlog = self._places[lane], self._compute.backlog(lane)
        most = _LONG_BACKLOG if lane.startswith("long") else _SHORT_BACKLOG
        return {
            share
            for share in places.held
            if backlog[share] >= most
            or not (places.has_room(share) and self._memory.has_room(lane, share))
        }

    async def _take(self, lane: Lane) -> None:
        while self._taking:
            full, busy = self._full_shares(lane), self._compute.backlog(lane).total() > 0
            if "" in full or self._places[lane].free <= 0:
                await asyncio.sleep(_POLL_S / 10 if lane == "short" else _POLL_S)
                continue
            # Short jobs come in batches, to be fused. The others must fit, one by one.
            limit = 1 if lane != "short" else _SHORT_BACKLOG // 2 if busy else _BATCH
            # Only an idle worker waits for a long job, so that a new one goes to it.
            wait = not (busy and lane.startswith("long"))
            limit = min(limit, self._places[lane].free)
            await self._accept(self._feed.take(lane, limit, wait=wait, skip=full))
            # Even a sleep of 0 lets the new tasks start, so the next pass sees their load.
            await asyncio.sleep(0 if wait else _POLL_S)

    async def _take_over(self) -> None:
        while self._taking:
            self._redelivery_ended.clear()
            room = min(places.free for places in self._places.values())
            await self._accept(self._feed.reclaim(max(1, room)))
            # A job on its final delivery never runs beside another redelivered job, so reclaim
            # again as soon as a redelivered job ends.
            with suppress(TimeoutError):
                async with asyncio.timeout(_BEAT_S):
                    await self._redelivery_ended.wait()

    async def _accept(self, arrival: Awaitable[list[Delivery]]) -> None:
        try:
            deliveries = await arrival
        except GradmillError:
            await asyncio.sleep(_BEAT_S)
            return
        for delivery in deliveries:
            self._start(JobHandle(delivery))

    def _start(self, handle: JobHandle) -> None:
        if handle.delivery.count > 1:
            metrics.REDELIVERIES.inc()
            log.warning("job redelivered", delivery=handle.delivery.count, **handle.labels)
        # It was cancelled and resumed before this worker heard of it.
        if earlier := self._stoppable.get(handle.job.id):
            earlier.cancel()
        task = self._stoppable[handle.job.id] = asyncio.create_task(self._serve(handle))
        self._tasks.add(task)
        self._places[handle.delivery.lane].add(handle.job.share, 1)
        self._idle_beats = 0
        task.add_done_callback(lambda task: self._release(task, handle))

    def _release(self, task: _Task, handle: JobHandle) -> None:
        self._tasks.discard(task)
        self._places[handle.delivery.lane].add(handle.job.share, -1)
        if self._stoppable.get(handle.job.id) is task:
            del self._stoppable[handle.job.id]
        if handle.delivery.count > 1:
            self._redelivery_ended.set()
        # On the loop's next turn, when an embedded API has written the reply.
        task.get_loop().call_soon(_record, handle, None if task.cancelled() else task.result())

    async def _serve(self, handle: JobHandle) -> Outcome:
        delivery = handle.delivery
        async with self._memory.hold(delivery) if is_budgeted(delivery) else nullcontext():
            return await self._finish(handle, await self._executor.execute(handle))

    async def _finish(self, handle: JobHandle, outcome: Outcome) -> Outcome:
        """Keep a result through an outage of the queue, rather than compute it again."""
        while True:
            try:
                await self._feed.finish(handle.delivery, outcome)
            except Unavailable:
                await asyncio.sleep(_BEAT_S)
            except Exception as error:
                if outcome.error:  # Not even an error can be stored. The deadline ends the job.
                    return outcome
                outcome = self._executor.failure(handle, error)
            else:
                return outcome


def _record(handle: JobHandle, outcome: Outcome | None) -> None:
    kind, timings = type(handle.job.work).__name__.lower(), handle.timings
    ending = "stopped" if outcome is None else outcome.error.code if outcome.error else "ok"
    metrics.JOBS.labels(kind, ending).inc()
    for phase, histogram in _PHASES.items():
        if seconds := getattr(timings, phase):
            histogram.observe(seconds)
    log.info(
        "job ended",
        kind=kind,
        outcome=ending,
        compute_ms=round(timings.compute * 1000, 3),
        **handle.labels,
    )
