"""The API's end of the Redis queue."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self, cast

from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.wire.errors import BodyTooLarge, QueueFull
from gradmill_queue import formats, refusals
from gradmill_queue.bounds import Shortage, Store
from gradmill_queue.interface import Feed, Queue
from gradmill_queue.jobs import Idempotency, Job, JobView, Outcome, QueueStats, Usage, is_id
from gradmill_queue.redis.client import INLINE_BYTES, Client, to_ms
from gradmill_queue.redis.feed import RedisFeed
from gradmill_queue.redis.replies import Notice, Replies
from gradmill_queue.settings import QueueSettings
from gradmill_queue.sizing import destination_of, lane_of

# A long poll looks again this often, in case the word that its job ended was lost.
_RECHECK_S = 2.0
# Endings that no worker wrote an outcome for.
_ENDINGS = {
    "overdue": refusals.overdue,
    "killed": refusals.killed_workers,
    "no_worker": refusals.no_worker,
    "no_queue": refusals.no_queue,
    "vanished": refusals.vanished,
}


class RedisQueue(Queue):
    durable = True

    def __init__(self, settings: QueueSettings) -> None:
        self._settings = settings
        self._client = Client(settings)
        self._replies = Replies(self._client)

    async def __aenter__(self) -> Self:
        await self._client.check()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._replies.close()
        await self._client.close()

    async def run(self, job: Job) -> Outcome:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(job.deadline_s, self._replies.deliver, job.id, Notice("overdue"))
        # If the connection drops under the call, the job may have been queued all the same.
        may_be_live = self._client.connected
        try:
            with self._replies.listen(job.id) as arrival:
                await self._enqueue(job, self._replies.name, None)
                may_be_live = True
                self._replies.watch_over(job.id)
                notice = await arrival
            may_be_live = notice.ending not in ("succeeded", "failed")
        except (QueueFull, BodyTooLarge):
            may_be_live = False
            raise
        finally:
            timer.cancel()
            if may_be_live:
                self._replies.abandon(job.id)
        try:
            return await self._outcome(notice) or Outcome(error=refusals.vanished())
        finally:
            self._client.discard(notice.blob)

    async def submit(self, job: Job, idempotency: Idempotency | None = None) -> JobView:
        job_id = await self._enqueue(job, "", idempotency)
        if job_id == job.id:
            return JobView(job_id, "queued")
        return await self._view(job_id, job.owner)

    async def look(self, job_id: str, owner: str, wait_s: float = 0.0) -> JobView:
        until = time.monotonic() + wait_s
        while (left_s := until - time.monotonic()) > 0:
            with self._replies.listen(job_id) as arrival:
                view = await self._view(job_id, owner, self._replies.name)
                if view.status not in ("queued", "running"):
                    break
                await asyncio.wait([arrival], timeout=min(left_s, _RECHECK_S))
        else:
            view = await self._view(job_id, owner)
        if view.status not in ("queued", "running"):
            await self._client.run("mark_read", job_id)
        return view

    async def cancel(self, job_id: str, owner: str) -> JobView:
        if is_id(job_id):
            await self._client.run("cancel", job_id, owner)
        return await self.look(job_id, owner)

    async def ask_shape(self, ask_id: str, owner: str) -> Expected:
        shape = is_id(ask_id) and await self._client.run("ask_shape", ask_id, owner)
        if not shape:
            raise refusals.unknown_ask()
        return formats.unpack(shape, Expected)

    async def stats(self) -> QueueStats:
        workers, queued, running, oldest_ms, stores = await self._client.run("stats")
        return QueueStats(
            workers=workers,
            queued=queued,
            running=running,
            oldest_queued_s=oldest_ms / 1000,
            usage={store.decode(): Usage(entries, size) for store, entries, size in stores},
        )

    @asynccontextmanager
    async def feed(self) -> AsyncIterator[Feed]:
        feed = RedisFeed(self._client)
        try:
            yield feed
        finally:
            await feed.leave()

    async def _enqueue(self, job: Job, waiter: str, idempotency: Idempotency | None) -> str:
        """Returns the job's id, or that of the earlier job with the same idempotency key."""
        message = formats.pack(job)
        size = len(message)
        token = digest = ""
        if idempotency:
            token = hashlib.sha256(f"{job.owner} {idempotency.key}".encode()).hexdigest()
            digest = idempotency.request_digest
        terms = (job.id, job.owner, int(job.shared), size, to_ms(job.deadline_s))
        route = (lane_of(job.work, size), destination_of(job.work, not waiter) or "", waiter)

        async def offer(body: bytes, blob: bytes) -> str:
            answer = await self._client.run("submit", *terms, *route, token, digest, body, blob)
            verdict, subject = answer[0].decode(), answer[1].decode()
            if verdict != "accepted":
                self._client.discard(blob)
            return self._judge(verdict, subject, size)

        if size > INLINE_BYTES and (job_id := await offer(b"", b"")) != job.id:
            return job_id
        return await offer(*await self._client.stow(message))

    def _judge(self, verdict: str, subject: str, size: int) -> str:
        if verdict in ("accepted", "repeat"):
            return subject
        if verdict == "conflict":
            raise refusals.reused_key()
        if verdict == "no_worker":
            raise refusals.no_worker()
        store, shortage = cast(Store, subject), cast(Shortage, verdict)
        raise refusals.no_room(store, shortage, size if store == "queue" else 1, self._settings)

    async def _view(self, job_id: str, owner: str, watcher: str = "") -> JobView:
        found = is_id(job_id) and await self._client.run("look", job_id, owner, watcher)
        if not found:
            raise refusals.unknown_job()
        state, progress = found[0].decode(), float(found[1])
        if state in ("queued", "running", "cancelled"):
            return JobView(job_id, state, progress)
        outcome = await self._outcome(Notice(state, found[2], found[3]))
        if outcome is None:
            raise refusals.unknown_job()
        if outcome.error:
            return JobView(job_id, "failed", progress, outcome)
        return JobView(job_id, "succeeded", 1.0, outcome)

    async def _outcome(self, notice: Notice) -> Outcome | None:
        if notice.ending in _ENDINGS:
            return Outcome(error=_ENDINGS[notice.ending]())
        packed = await self._client.fetch(notice.body, notice.blob)
        return None if packed is None else formats.unpack_outcome(packed)
