"""The calls of one job: their ids and sizes, and keeping their answers so that none is paid twice.

While an answer cannot be kept, in the job's record and in its study, the job pays for no more.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np
import structlog
from msgspec.structs import replace

from gradmill_protocol.wire.answers import REFUSAL_HINT
from gradmill_protocol.wire.errors import (
    BodyTooLarge,
    CallbackFailed,
    InvalidRequest,
    QueueFull,
    Unavailable,
    UnknownFormat,
)
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import DEFAULT_MAX_ROWS, Callback, Estimate, fill_of
from gradmill_protocol.work.plans import EstimationPlan
from gradmill_queue import formats
from gradmill_queue.queue import Queue
from gradmill_queue.records import Append, Key, RecordStore
from gradmill_worker.jobs.callbacks.call_sizes import CallSizes
from gradmill_worker.jobs.callbacks.client import RewardClient, RowsOutOfRange
from gradmill_worker.jobs.callbacks.transport import NoAnswer
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.ledger import Bookmark, Entry, Ledger
from gradmill_worker.jobs.rows import RowBatch, digest_of
from gradmill_worker.jobs.study_link import StudyLink

_LEAST_PATIENCE_S = 10.0

log = structlog.get_logger()

T = TypeVar("T")

_PAUSE_S = 0.2
# Jobs that all wait for room may be the ones that take it up, so the wait must end.
_WAIT_FOR_ROOM_S = 60.0


class JobCalls:
    """`rows` is about how many the whole job has. Call `load` first."""

    def __init__(
        self,
        estimate: Estimate,
        rows: int,
        client: RewardClient,
        queue: Queue,
        handle: JobHandle,
    ) -> None:
        assert isinstance(estimate.reward, Callback)
        self.callback = estimate.reward
        self.patience_s = _LEAST_PATIENCE_S
        """How long a call that is under way is likely to need at most."""
        self._estimate, self._client, self._handle = estimate, client, handle
        owner = handle.job.owner
        self._study = StudyLink(queue.studies, owner, estimate) if estimate.study else None
        self._log = _AnswerLog(queue.records, self._study, handle)
        self._fill = fill_of(self.callback.on_missing)
        self._sizes = CallSizes(rows, self.callback.timeout_s)
        self._estimation, self._calls_made, self._has_answered = -1, 0, False

    @property
    def rows_per_call(self) -> int:
        default = self._sizes.rows if self._handle.job.background else DEFAULT_MAX_ROWS
        return self.callback.max_rows or default

    async def load(self) -> None:
        if (latest := await self._log.load()) and (mark := latest.bookmark):
            # The call that was cut off then comes again as it was, and a server may recognise it.
            self._calls_made, self._sizes.rows = mark.calls_made, mark.next_call_rows
            self._has_answered = True

    def begin(self, estimate: Estimate) -> tuple[EstimationPlan | None, list[Entry]]:
        """The job's next estimation: the plan that it had and what it got, newest first."""
        self._estimate, self._estimation = estimate, self._estimation + 1
        earlier = self._log.earlier.pop(self._estimation, [])[::-1]
        plan = earlier[0][0] if earlier else None
        usable = (entry.select(~self._refused(entry)) for its, entry in earlier if its == plan)
        return plan, [replace(entry, fill=self._fill) for entry in usable if len(entry.rows)]

    async def answer(self, rows: RowBatch, plan: EstimationPlan, ledger: Ledger) -> None:
        """Record the rows' rewards. Those that a deterministic study has are not asked for."""
        if self._study is None:
            await self._call(rows, plan, ledger)
            return
        async with self._study.claim(rows.values):
            new = await _despite_outages(partial(self._study.new_among, rows.values))
            self._study.release(rows.values[new.sources < 0])
            if len(new.places):
                await self._call(rows[new.places], plan, ledger)
        new.record_the_others(ledger, rows.numbers, self._fill)

    async def _call(self, rows: RowBatch, plan: EstimationPlan, ledger: Ledger) -> None:
        await self._log.catch_up()
        digest = digest_of(np.append(rows.numbers, self._estimation), rows.problems, rows.values)
        call_id = f"{self._handle.job.id}-{self._calls_made}-{digest[:16]}"
        self._calls_made += 1
        started = time.monotonic()
        try:
            entry = await self._client.call(
                self._estimate, call_id, rows, self._handle, self._waits_out_outages
            )
        except CallbackFailed as error:
            if isinstance(error, RowsOutOfRange) and error.finite.any():
                await self._keep(error.entry.select(error.finite), rows[error.finite], plan)
            if self._counts_as_missing(error):
                ledger.record(Entry(rows.numbers, np.full(len(rows), np.nan)))
                return
            raise CallbackFailed(f"{error.detail} {_describe(call_id, rows)}") from None
        seconds = time.monotonic() - started
        self._has_answered, entry.fill = True, self._fill
        self._sizes.record(len(rows), seconds)
        self.patience_s = max(self.patience_s, 2 * seconds)
        try:
            ledger.expect_columns(entry.rewards)
        except InvalidRequest as error:
            raise CallbackFailed(f"The callback answered wrongly. {error.detail}") from None
        await self._keep(entry, rows, plan)
        if (refused := self._refused(entry)).any():
            first = int(refused.argmax())
            raise CallbackFailed(
                f"The callback answered null or NaN for row {rows.numbers[first]}, of problem "
                f"{rows.problems[first]}: rewards[{first}] in call {call_id}. {REFUSAL_HINT}"
            )
        ledger.record(entry)

    async def _keep(self, entry: Entry, rows: RowBatch, plan: EstimationPlan) -> None:
        entry.bookmark = Bookmark(self._estimation, plan, self._calls_made, self._sizes.rows)
        entry.fingerprints = rows.fingerprints()
        entry.samples = rows.values if self._study else None
        if self._study or not self._refused(entry).all():
            await self._log.keep(entry)

    def _refused(self, entry: Entry) -> Array:
        return entry.failed & (self.callback.on_missing == "refuse")

    def _waits_out_outages(self) -> bool:
        return self._handle.job.background and self._has_answered

    def _counts_as_missing(self, error: CallbackFailed) -> bool:
        """An address that has never been reached is more likely mistyped than down."""
        return (
            self.callback.on_missing == "drop"
            and isinstance(error, NoAnswer)
            and (error.connected or self._has_answered)
        )


def _describe(call_id: str, rows: RowBatch) -> str:
    def span(noun: str, values: Array) -> str:
        first, last = values[0], values[-1]
        return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"

    return f"Call {call_id} held {span('row', rows.numbers)}, of {span('problem', rows.problems)}."


class _AnswerLog:
    def __init__(self, records: RecordStore, study: StudyLink | None, handle: JobHandle) -> None:
        self._records, self._study, self._handle = records, study, handle
        self._key = Key("job", handle.job.owner, handle.job.id)
        self._unsaved: deque[Entry] = deque()
        self._saving = asyncio.Lock()
        self.earlier: dict[int, list[tuple[EstimationPlan, Entry]]] = defaultdict(list)
        """What earlier deliveries stored, for each of the job's estimations."""

    async def load(self) -> Entry | None:
        """Returns the latest entry."""
        record = await _despite_outages(
            partial(self._records.get, self._key, body=False, entries_from=0)
        )
        entries = [formats.unpack(entry, Entry) for entry in record.entries] if record else []
        for entry in entries:
            assert entry.bookmark is not None
            self.earlier[entry.bookmark.estimation].append((entry.bookmark.plan, entry))
        await self._feed_study(entries)
        return entries[-1] if entries else None

    async def keep(self, entry: Entry) -> None:
        self._unsaved.append(entry)
        # If this was the job's last call, its result will keep the answer.
        with suppress(QueueFull, BodyTooLarge):
            await self._save()
        await self._feed_study([entry])

    async def catch_up(self) -> None:
        """Call this before paying for more rows."""
        until = None
        while self._unsaved:
            try:
                await self._save()
            except (QueueFull, BodyTooLarge) as error:
                if not self._handle.job.background:
                    # The caller is waiting, and gets the answers' worth in the reply.
                    self._unsaved.clear()
                    return
                if until is None:
                    until = time.monotonic() + _WAIT_FOR_ROOM_S
                    log.warning(
                        "waiting for room to store a callback's answer", **self._handle.labels
                    )
                if isinstance(error, BodyTooLarge) or time.monotonic() > until:
                    raise _no_room(error.detail) from None
                await asyncio.sleep(_PAUSE_S)

    async def _save(self) -> None:
        async with self._saving:
            while self._unsaved:
                append = Append(formats.pack(self._unsaved[0]))
                await _despite_outages(partial(self._records.append, self._key, append))
                self._unsaved.popleft()
                self._handle.delivery.count = 1

    async def _feed_study(self, entries: list[Entry]) -> None:
        if self._study and entries:
            job_id = self._handle.job.id
            keyed = {f"job {job_id} {digest_of(e.rows, e.rewards)[:16]}": e for e in entries}
            try:
                await _despite_outages(partial(self._study.feed, keyed))
            except (QueueFull, BodyTooLarge) as error:
                raise _no_room(error.detail) from None


async def _despite_outages(step: Callable[[], Awaitable[T]]) -> T:
    """Repeat a step until the store is back. The job's deadline ends the wait."""
    while True:
        try:
            return await step()
        except Unavailable as error:
            if isinstance(error, UnknownFormat):
                raise
        await asyncio.sleep(_PAUSE_S)


def _no_room(detail: str) -> Unavailable:
    # A 429 would say that nothing was done, and a client would pay for the rows again.
    return Unavailable(
        f"Rewards that were paid for cannot be stored. {detail} Then resume the job.",
        code="no_room",
    )
