"""An API process's one reply stream, and the requests that wait on it."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from gradmill_protocol.wire.errors import GradmillError
from gradmill_queue import formats, refusals
from gradmill_queue.jobs import Outcome, new_id
from gradmill_queue.notices import Notice, Notices
from gradmill_queue.queue import RECHECK_S
from gradmill_queue.redis.client import BLOCK_MS, Client

# For how many leases a waiting request rides out the absence of Redis or of every worker.
_PATIENCE_LEASES = 1.5
# Seconds between reports to Redis. A job may outlast its caller for this long.
_REPORT_S = 0.1


class Replies:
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
