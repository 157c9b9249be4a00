"""The API's end of the Redis queue."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Self

from gradmill_protocol.wire.errors import GradmillError
from gradmill_queue import formats, refusals
from gradmill_queue.jobs import (
    Job,
    Outcome,
    QueueStats,
    destination_of,
    is_large_fit,
    lane_of,
    new_id,
)
from gradmill_queue.queue import RECHECK_S, Feed, JobState, Notice, Notices, Queue
from gradmill_queue.quotas import Usage
from gradmill_queue.redis.client import BLOCK_MS, INLINE_BYTES, Client, to_ms
from gradmill_queue.redis.feed import RedisFeed
from gradmill_queue.redis.store import RedisStore
from gradmill_queue.settings import QueueSettings

# For how many leases a waiting request rides out the absence of Redis or of every worker.
_PATIENCE_LEASES = 1.5
# Seconds between reports to Redis. A job may outlast its caller for this long.
_REPORT_S = 0.1


class RedisQueue(Queue):
    def __init__(self, settings: QueueSettings) -> None:
        self._client = Client(settings)
        super().__init__(RedisStore(self._client), settings.ask_ttl_s)
        self._replies = Replies(self._client, self._notices)

    async def __aenter__(self) -> Self:
        await self._client.check()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._replies.close()
        await self._client.close()

    async def stats(self) -> QueueStats:
        workers, queued, running, oldest_ms, quotas = await self._client.run("stats")
        return QueueStats(
            workers=workers,
            queued=queued,
            running=running,
            oldest_queued_s=oldest_ms / 1000,
            usage={quota.decode(): Usage(entries, size) for quota, entries, size in quotas},
        )

    @asynccontextmanager
    async def feed(self) -> AsyncIterator[Feed]:
        feed = RedisFeed(self._client)
        try:
            yield feed
        finally:
            await feed.leave()

    async def _enqueue(self, job: Job, token: str, digest: str) -> str | None:
        message = formats.pack(job)
        size, waiter = len(message), "" if job.background else self._replies.address()
        route = (lane_of(job, size), int(is_large_fit(job)), destination_of(job) or "", waiter)
        terms = (job.id, job.owner, int(job.shared), to_ms(job.deadline_s), *route, token, digest)
        answer = [b"accepted"]
        if size > INLINE_BYTES:
            answer = await self._client.run("submit", *terms, size, b"", b"")
        if answer[0] == b"accepted":
            answer = await self._client.run_with(message, "submit", *terms, size)
        self._client.require_room(answer, size if answer[1] == b"queue" else 1)
        if answer[0] == b"conflict":
            raise refusals.reused_key()
        if answer[0] == b"no_worker":
            raise refusals.no_worker()
        if waiter:
            self._replies.watch_over(job.id)
        return answer[1].decode() if answer[0] == b"repeat" else None

    async def _submitted_under(self, token: str) -> tuple[str, str] | None:
        job_id, digest = await self._client.run("submitted_under", token)
        return (job_id.decode(), digest.decode()) if job_id else None

    async def _state(
        self, job_id: str, owner: str, *, end: str = "", watch: bool = False
    ) -> JobState | None:
        watcher = self._replies.address() if watch else ""
        found = await self._client.run("look", job_id, owner, end, watcher)
        return JobState(found[0].decode(), float(found[1])) if found else None

    async def _mark_read(self, job_id: str, owner: str) -> None:
        await self._client.run("mark_read", job_id)

    def _abandon(self, job_id: str) -> None:
        self._replies.abandon(job_id)


class Replies:
    """An API process's one reply stream, and the requests that wait on it."""

    def __init__(self, client: Client, notices: Notices) -> None:
        self._name = new_id()
        self._client = client
        self._notices = notices
        self._waiting_since: dict[str, float] = {}
        self._abandoned: set[str] = set()
        self._read_up_to = b"0"
        self._tasks: list[asyncio.Task[None]] = []

    def address(self) -> str:
        """Where Redis should send notices. Reading starts now, since a worker never needs it."""
        self._tasks = self._tasks or [asyncio.create_task(f()) for f in (self._read, self._watch)]
        return self._name

    def watch_over(self, job_id: str) -> None:
        """Make sure that this job's listener hears something, whatever breaks."""
        self._waiting_since[job_id] = time.monotonic()

    def abandon(self, job_id: str) -> None:
        self._abandoned.add(job_id)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._abandoned:
            with suppress(GradmillError):
                await self._report(give_up=False)

    async def _read(self) -> None:
        stream = self._client.key(f"replies:{self._name}")
        read = ("XREAD", "COUNT", 256, "BLOCK", BLOCK_MS, "STREAMS", stream)
        while True:
            try:
                found = await self._client.command(*read, self._read_up_to, link="replies")
            except GradmillError:
                # The next Redis may have another clock. Reading a notice twice does no harm.
                self._read_up_to = b"0"
                await asyncio.sleep(0.1)
                continue
            for entry, (_, job_id, _, ending, _, body, _, blob) in found[0][1] if found else ():
                self._read_up_to = entry
                fetch = partial(self._outcome, body, blob) if body or blob else None
                self._notices.deliver(job_id.decode(), Notice(ending.decode(), fetch))

    async def _outcome(self, body: bytes, blob: bytes) -> Outcome:
        packed = await self._client.fetch(body, blob, "GETDEL")
        return formats.unpack_outcome(packed) if packed else Outcome(error=refusals.vanished())

    async def _watch(self) -> None:
        served_at = time.monotonic()
        while True:
            await asyncio.sleep(_REPORT_S)
            give_up = (
                time.monotonic() - served_at > _PATIENCE_LEASES * self._client.settings.lease_s
            )
            try:
                if await self._report(give_up=give_up):
                    served_at = time.monotonic()
            except GradmillError:
                for job_id in self._waiting_since if give_up else ():
                    self._notices.deliver(job_id, Notice("no_queue"))

    async def _report(self, *, give_up: bool) -> int:
        """Tell Redis who still waits and who does not. Returns the number of live workers."""
        abandoned, now = list(self._abandoned), time.monotonic()
        since = {job: at for job, at in self._waiting_since.items() if job in self._notices}
        waiting = [job for job, at in since.items() if at < now - RECHECK_S]
        self._waiting_since = since | dict.fromkeys(waiting, now)
        terms = (self._read_up_to, int(give_up), " ".join(abandoned), " ".join(waiting))
        workers: int = await self._client.run("report", self._name, *terms)
        self._abandoned.difference_update(abandoned)
        return workers
