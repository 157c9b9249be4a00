"""An API process's one reply stream, and the requests that wait on it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from gradmill_protocol.wire.errors import GradmillError
from gradmill_queue.jobs import new_id
from gradmill_queue.redis.client import BLOCK_MS, Client

# A waiting request is checked on this often, in case Redis lost its job.
_RECHECK_S = 2.0
# For how many leases a waiting request rides out the absence of Redis or of every worker.
_PATIENCE_LEASES = 1.5


class Notice(NamedTuple):
    """Word that a job has ended. For a waiting request it carries the stowed outcome."""

    ending: str
    body: bytes = b""
    blob: bytes = b""


class Replies:
    def __init__(self, client: Client) -> None:
        self.name = new_id()
        self._client = client
        self._listeners: dict[str, list[asyncio.Future[Notice]]] = {}
        self._checked_at: dict[str, float] = {}
        self._abandoned: set[str] = set()
        self._errand = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @contextmanager
    def listen(self, job_id: str) -> Iterator[asyncio.Future[Notice]]:
        # Started on first use, because a worker's process never listens.
        self._tasks = self._tasks or [
            asyncio.create_task(self._read()),
            asyncio.create_task(self._attend()),
        ]
        notice = asyncio.get_running_loop().create_future()
        listeners = self._listeners.setdefault(job_id, [])
        listeners.append(notice)
        try:
            yield notice
        finally:
            listeners.remove(notice)
            if not listeners:
                del self._listeners[job_id]
                self._checked_at.pop(job_id, None)

    def watch_over(self, job_id: str) -> None:
        """Make sure that this accepted job's listener hears something, whatever breaks."""
        self._checked_at[job_id] = time.monotonic()

    def abandon(self, job_id: str) -> None:
        self._abandoned.add(job_id)
        self._errand.set()

    def deliver(self, job_id: str, notice: Notice) -> None:
        for listener in self._listeners.get(job_id, ()):
            if not listener.done():
                listener.set_result(notice)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._abandoned:
            with suppress(GradmillError):
                await self._report(give_up=False)

    async def _read(self) -> None:
        link, stream = self._client.new_link(), self._client.key(f"replies:{self.name}")
        while True:
            # Always from the start, deleting what was read: a dropped connection loses nothing.
            read = link.call("XREAD", "COUNT", 256, "BLOCK", BLOCK_MS, "STREAMS", stream, "0")
            try:
                found = await self._client.answer(read)
            except GradmillError:
                await asyncio.sleep(0.1)
                continue
            if found:
                entries = found[0][1]
                for _, (_, job_id, _, ending, _, body, _, blob) in entries:
                    self.deliver(job_id.decode(), Notice(ending.decode(), body, blob))
                link.post("XDEL", stream, *(entry for entry, _ in entries))

    async def _attend(self) -> None:
        lease_s = self._client.settings.lease_s
        served_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(0.5, lease_s / 4)):
                    await self._errand.wait()
            self._errand.clear()
            give_up = time.monotonic() - served_at > _PATIENCE_LEASES * lease_s
            try:
                if await self._report(give_up=give_up):
                    served_at = time.monotonic()
            except GradmillError:
                for job_id in self._checked_at if give_up else ():
                    self.deliver(job_id, Notice("no_queue"))
            await asyncio.sleep(0.02)  # So that a rush of hang-ups is reported in batches.

    async def _report(self, *, give_up: bool) -> int:
        """Tell Redis who still waits and who does not. Returns the number of live workers."""
        abandoned = list(self._abandoned)
        now = time.monotonic()
        waiting = [job_id for job_id, at in self._checked_at.items() if at < now - _RECHECK_S]
        self._checked_at.update(dict.fromkeys(waiting, now))
        workers: int = await self._client.run(
            "attend", self.name, int(give_up), " ".join(abandoned), " ".join(waiting)
        )
        self._abandoned.difference_update(abandoned)
        return workers
