"""The queue's two ends, the API's and a worker's: what is the same in process and on Redis.

Any method raises the 503 error while the queue cannot be reached. An id that is unknown, expired
or another owner's raises the 404 error.

A job is also a record, `Key("job", owner, id)`, to which its worker appends the answers that it
gets. Once it has succeeded, the body is its outcome and the answers are gone. Once it has failed
or been cancelled, the head is its outcome, if a worker gave one, and the body is the job.
"""

import asyncio
import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import NamedTuple, cast

from msgspec.structs import replace

from gradmill_protocol.wire.errors import (
    BodyTooLarge,
    Conflict,
    GradmillError,
    QueueFull,
    UnknownFormat,
)
from gradmill_queue import formats, refusals
from gradmill_queue.asks import Asks
from gradmill_queue.jobs import (
    Delivery,
    Idempotency,
    Job,
    JobView,
    Lane,
    Outcome,
    QueueStats,
    Status,
    calls_back,
    is_id,
)
from gradmill_queue.records import Key, Page, RecordStore
from gradmill_queue.runs import Runs
from gradmill_queue.studies import Studies

# Whoever waits for a job checks on it this often, in case word of its end was lost.
RECHECK_S = 2.0
# A probe must get its answer before its own timeout, even from a Redis that hangs.
_PROBE_TIMEOUT_S = 2.0
SKIPPING_WAIT_S = 0.02
"""A `take` that skips an owner ends this soon, since the worker may by then have room for it."""


class Notice(NamedTuple):
    ending: str
    """How it ended: "succeeded", "failed", "cancelled", or one of `refusals.ENDINGS`."""
    outcome: Outcome | Callable[[], Awaitable[Outcome]] | None = None
    """What a worker made of a waiting request, or a function that fetches it."""


class Notices:
    """Brings word that a job has ended to those in this process who wait for it."""

    def __init__(self) -> None:
        self._listeners: dict[str, list[asyncio.Future[Notice]]] = {}

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._listeners

    @contextmanager
    def listen(self, job_id: str) -> Iterator[asyncio.Future[Notice]]:
        notice = asyncio.get_running_loop().create_future()
        listeners = self._listeners.setdefault(job_id, [])
        listeners.append(notice)
        try:
            yield notice
        finally:
            listeners.remove(notice)
            if not listeners:
                del self._listeners[job_id]

    def deliver(self, job_id: str, notice: Notice) -> None:
        for listener in self._listeners.get(job_id, ()):
            if not listener.done():
                listener.set_result(notice)


class JobState(NamedTuple):
    name: str
    """A status, or one of `refusals.ENDINGS`."""
    progress: float

    @property
    def live(self) -> bool:
        return self.name in ("queued", "running")

    def view(self, job_id: str) -> JobView:
        status = "failed" if self.name in refusals.ENDINGS else cast(Status, self.name)
        return JobView(job_id, status, 1.0 if status == "succeeded" else self.progress)


class Feed(ABC):
    """Hands jobs to one worker, and keeps them leased to it until they end."""

    @abstractmethod
    async def take(
        self, lane: Lane, limit: int, *, wait: bool = True, skip: Collection[str] = ()
    ) -> list[Delivery]:
        """Up to `limit` new jobs of each owner. With `wait`, gives the first a while to arrive.

        The backlogs of the owners in `skip` stay in the queue, where the server has several keys.
        """

    @abstractmethod
    async def reclaim(self, limit: int) -> list[Delivery]:
        """Up to `limit` jobs that another worker held when it died or left."""

    @abstractmethod
    async def renew(self, *, has_gpu: bool = False) -> Collection[str]:
        """Report life and progress, a few times a second. Returns the ids of jobs to stop.

        Large fits wait a while for a worker that `has_gpu`, before any other may take them.
        """

    @abstractmethod
    async def finish(self, delivery: Delivery, outcome: Outcome) -> None:
        """Record how a job ended. Does nothing if it has ended already."""

    @abstractmethod
    async def retire(self) -> None:
        """Stop counting as a live worker, while still finishing the jobs in hand."""


class Queue(ABC):
    """Takes jobs from the API and brings their outcomes back."""

    def __init__(
        self, records: RecordStore, ask_ttl_s: float, *, defers_runs: bool = False
    ) -> None:
        self.records = records
        self.asks = Asks(records, ask_ttl_s)
        self.studies = Studies(records)
        self.runs = Runs(records, deferred=defers_runs)
        self._notices = Notices()

    @property
    def durable(self) -> bool:
        """Whether background jobs survive a crash."""
        return self.records.durable

    async def run(self, job: Job) -> Outcome:
        """Queue a job and wait for it. Cancelling the calling task abandons the job.

        Raises when the job is refused: no room (429, or 413 if it could never fit) or no worker
        (503). An error after that, a missed deadline among them, comes back in the outcome.
        A job that ends badly after it got answers is kept, as a background job.
        """
        loop = asyncio.get_running_loop()
        timer = loop.call_later(job.deadline_s, self._notices.deliver, job.id, Notice("overdue"))
        # If a connection drops under the call, the job may have been queued all the same.
        may_be_live = True
        try:
            with self._notices.listen(job.id) as arrival:
                await self._enqueue(job, "", "")
                ending, found = await arrival
            may_be_live = ending not in ("succeeded", "failed")
            found = await found() if callable(found) else found
            outcome = found or Outcome(error=refusals.ENDINGS[ending]())
            if ending in ("failed", "overdue", "killed", "no_worker"):
                outcome.resumable = await self.keep_for_resume(job)
            return outcome
        except (QueueFull, BodyTooLarge):
            may_be_live = False
            raise
        finally:
            timer.cancel()
            if may_be_live:
                self._abandon(job.id)

    async def keep_for_resume(self, job: Job) -> bool:
        """End a waiting request's job if it is still live. True if it has answers to go on from."""
        if calls_back(job.work):
            with suppress(GradmillError):
                return bool(await self._state(job.id, job.owner, end="overdue"))
        return False

    async def submit(self, job: Job, idempotency: Idempotency | None = None) -> JobView:
        """Queue a background job, or return the one that this owner's key already made.

        Raises 409 for a key used with another request, and 429 or 413 as `run` does. The job is
        accepted even while there is no worker.
        """
        token = digest = ""
        if idempotency:
            token, digest = _token(job.owner, idempotency.key), idempotency.request_digest
        if earlier := await self._enqueue(replace(job, background=True), token, digest):
            return await self.view(earlier, job.owner)
        return JobView(job.id, "queued")

    async def submitted_under(self, key: str, owner: str) -> tuple[str, str] | None:
        """The id of the job that an Idempotency-Key has made, and the digest of its request."""
        return await self._submitted_under(_token(owner, key))

    async def view(self, job_id: str, owner: str) -> JobView:
        """A background job as it stands. Its result stays unread."""
        return await self._view(job_id, owner, await self._known(job_id, owner))

    async def look(self, job_id: str, owner: str, wait_s: float = 0.0) -> JobView:
        """A background job, after waiting up to `wait_s` for it to end."""
        until = time.monotonic() + wait_s
        while True:
            left_s = until - time.monotonic()
            with self._notices.listen(job_id) as arrival:
                state = await self._known(job_id, owner, watch=left_s > 0)
                if not state.live or left_s <= 0:
                    break
                await asyncio.wait([arrival], timeout=min(left_s, RECHECK_S))
        view = await self._view(job_id, owner, state)
        if not state.live:
            await self._mark_read(job_id, owner)
        return view

    async def cancel(self, job_id: str, owner: str) -> JobView:
        """Stop a background job. One that has ended stays as it is."""
        await self._known(job_id, owner, end="cancelled")
        return await self.look(job_id, owner)

    async def resume(self, job_id: str, owner: str, deadline_s: float = 0.0) -> JobView:
        """Queue a failed or cancelled job again, with its answers and a fresh deadline.

        A job that is queued or running stays as it is. Raises 409 for one that succeeded. A
        waiting request becomes a background job, and gets at least `deadline_s`.
        """
        state = await self._known(job_id, owner)
        if state.name == "succeeded":
            raise Conflict(
                "This job has succeeded, so there is nothing to resume. Fetch its result."
            )
        record = None if state.live else await self.records.get(Key("job", owner, job_id))
        if record is None or record.quota == "queue":
            return (await self._known(job_id, owner)).view(job_id)
        try:
            job = formats.unpack(record.body, Job)
        except UnknownFormat:
            raise
        except GradmillError:
            raise Conflict(
                "This job ended under a release that kept no requests. Submit it again."
            ) from None
        if not job.background:
            job = replace(job, deadline_s=max(job.deadline_s, deadline_s))
        return await self.submit(replace(job, submitted_at=time.time()))

    async def jobs(self, owner: str, limit: int, before: int | None = None) -> Page[JobView]:
        """An owner's background jobs, newest first. They have no outcomes, and stay unread."""
        records, following = await self.records.list("job", owner, limit, before)
        states = await asyncio.gather(*(self._state(record.id, owner) for record in records))
        views = [
            replace(state.view(record.id), created_at=record.created_at)
            for record, state in zip(records, states, strict=True)
            if state
        ]
        return Page(views, following)

    async def probe(self) -> QueueStats | None:
        """`stats` for a health check or a scraper. None unless the queue answers at once."""
        with suppress(TimeoutError, GradmillError):
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                return await self.stats()
        return None

    @abstractmethod
    async def stats(self) -> QueueStats:
        """The service is ready when this answers and counts a worker."""

    @abstractmethod
    def feed(self) -> AbstractAsyncContextManager[Feed]:
        """Join as a worker. Leaving hands unfinished jobs back without counting a delivery."""

    @abstractmethod
    async def _enqueue(self, job: Job, token: str, digest: str) -> str | None:
        """Admit a job, or return the id of an earlier one with its id or its idempotency token.

        The id of a job that failed or was cancelled is free, and its answers stay.
        """

    @abstractmethod
    async def _submitted_under(self, token: str) -> tuple[str, str] | None: ...

    @abstractmethod
    async def _state(
        self, job_id: str, owner: str, *, end: str = "", watch: bool = False
    ) -> JobState | None:
        """A background job's state, after giving it the ending `end` if it is live.

        "overdue" also ends a waiting request's job. `watch` asks for a notice when it ends.
        """

    @abstractmethod
    async def _mark_read(self, job_id: str, owner: str) -> None:
        """Move a job that has ended out of `results`, to `repeats` or `failures`."""

    @abstractmethod
    def _abandon(self, job_id: str) -> None:
        """Cancel a waiting request's job, now or soon."""

    async def _known(
        self, job_id: str, owner: str, *, end: str = "", watch: bool = False
    ) -> JobState:
        if is_id(job_id) and (state := await self._state(job_id, owner, end=end, watch=watch)):
            return state
        raise refusals.unknown_job()

    async def _view(self, job_id: str, owner: str, state: JobState) -> JobView:
        view, key = state.view(job_id), Key("job", owner, job_id)
        if state.name in refusals.ENDINGS:
            view.outcome = Outcome(error=refusals.ENDINGS[state.name]())
        elif state.name in ("succeeded", "failed"):
            record = await self.records.get(key, body=state.name == "succeeded")
            if record and state.name == "failed" and not record.head:
                # Release 0.1.0 kept an error in the body.
                record = await self.records.get(key)
            if record is None:
                raise refusals.unknown_job()
            if record.quota == "queue":  # It has just been resumed.
                return JobView(job_id, "queued", state.progress)
            view.outcome = formats.unpack_outcome(record.head or record.body)
        return view


def _token(owner: str, key: str) -> str:
    return hashlib.sha256(f"{owner} {key}".encode()).hexdigest()
