"""A callback as the source of an estimation's rewards. Asking, calling and telling overlap."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from gradmill_engine import Estimation, Question, start_estimation
from gradmill_protocol.catalog.memory import AHEAD_BYTES, JSON_BYTES_PER_GRADIENT, MAX_CALL_BYTES
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.wire.encoding import JSON
from gradmill_protocol.work.estimates import Estimate
from gradmill_queue.jobs import Reply
from gradmill_worker.jobs.callbacks.job_calls import JobCalls
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.ledger import Entry, Ledger
from gradmill_worker.jobs.rows import RowBatch


async def run_with_callback(
    estimate: Estimate, calls: JobCalls, compute: Compute, handle: JobHandle
) -> Reply:
    plan, earlier = calls.begin(estimate)
    device = await compute.device_for(price_of(estimate))

    # Starting and replying share the first and last trips to the thread: most jobs make few.
    def turns() -> Iterator[Estimation | Reply]:
        estimation = start_estimation([estimate], device, plan=plan)
        while True:
            estimation.advance()
            yield estimation.replies()[0] if estimation.done else estimation

    turn = turns().__next__
    with closing(Pipeline(calls, earlier, handle)) as pipeline:
        while isinstance(found := await compute.run(handle, turn), Estimation):
            await pipeline.exchange(found)
    return found


class Pipeline:
    """The engine's chunks and the callback's calls have different sizes, so rows are recut on the
    way out, and the ledger joins their rewards. Asks run only as far ahead as the calls need."""

    def __init__(self, calls: JobCalls, earlier: list[Entry], handle: JobHandle) -> None:
        self._calls, self._earlier, self._handle = calls, earlier, handle
        self._ledger = Ledger()
        self._open: deque[Question] = deque()
        self._unsent: list[RowBatch] = []
        self._open_bytes = self._unsent_rows = 0
        self._rows_that_fit = MAX_CALL_BYTES
        self._in_flight: set[asyncio.Task[None]] = set()
        self._call_ended = asyncio.Event()
        self._failure: BaseException | None = None
        self._closed = False

    async def exchange(self, estimation: Estimation) -> None:
        """Send out what has been asked, and wait until the engine has something to do."""
        self._plan, self._more_to_ask = estimation.plan, estimation.can_ask
        while estimation.asked:
            self._accept(estimation.asked.popleft())
        while self._failure is None:
            self._send_calls()
            begun = self._pass_on_answers(estimation)
            self._handle.report(estimation.progress(1 if estimation.answered else begun))
            estimation.full = self._unsent_rows >= self._rows_per_call or self._is_crowded
            if estimation.answered or (self._more_to_ask and not estimation.full):
                return
            self._call_ended.clear()
            await self._call_ended.wait()
        # The other calls are being paid for, so their answers are kept for a resume.
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=self._calls.patience_s)
        raise self._failure

    def close(self) -> None:
        """Hang up on the calls that are still open."""
        self._closed = True
        for call in self._in_flight:
            call.cancel()

    @property
    def _rows_per_call(self) -> int:
        return min(self._calls.rows_per_call, self._rows_that_fit)

    @property
    def _is_crowded(self) -> bool:
        return self._open_bytes > AHEAD_BYTES

    def _accept(self, question: Question) -> None:
        rows = RowBatch.of(question, self._ledger.extend(len(question.problems)))
        self._open.append(question)
        self._open_bytes += _bytes_of(question)
        # Gradients in JSON are the longest text, and parsing them takes several times as much.
        as_text = rows.point_shape is not None and self._calls.callback.media_type == JSON
        width = JSON_BYTES_PER_GRADIENT if as_text else rows.values.itemsize
        row_bytes = width * math.prod(rows.values.shape[1:])
        if terms := self._calls.callback.terms:
            row_bytes += JSON_BYTES_PER_GRADIENT * terms.count
        self._rows_that_fit = max(1, MAX_CALL_BYTES // row_bytes)
        if self._earlier and len(rows):
            self._replay(rows)
            rows = rows[self._ledger.is_open(rows.numbers)]
        if len(rows):
            self._unsent.append(rows)
            self._unsent_rows += len(rows)

    def _replay(self, rows: RowBatch) -> None:
        """Record what earlier deliveries got. An answer counts only for the very row that earned
        it, since another release may draw other rows."""
        first, last = rows.numbers[0], rows.numbers[-1]
        for entry in (each for each in self._earlier if each.rows[0] <= last):
            own = entry.select(slice(*np.searchsorted(entry.rows, [first, last + 1])))
            if own.fingerprints is not None and len(own.rows):
                same = rows[own.rows - first].matches(own.fingerprints)
                self._ledger.record(own.select(same & self._ledger.is_open(own.rows)))
        self._earlier = [entry for entry in self._earlier if entry.rows[-1] > last]

    def _send_calls(self) -> None:
        while len(self._in_flight) < self._calls.callback.concurrency:
            # Questions can hold far more than their rows. Rather a short call than more memory.
            crowded = self._is_crowded and not self._in_flight
            count = min(self._rows_per_call, self._unsent_rows)
            if not count or (count < self._rows_per_call and self._more_to_ask and not crowded):
                return
            self._unsent_rows -= count
            rows = RowBatch.join(self._unsent)
            self._unsent = [rows[count:]] if self._unsent_rows else []
            call = asyncio.create_task(self._calls.answer(rows[:count], self._plan, self._ledger))
            call.add_done_callback(self._end_call)
            self._in_flight.add(call)

    def _end_call(self, call: asyncio.Task[None]) -> None:
        """The next call leaves at once, even while the engine is busy on its thread."""
        self._in_flight.discard(call)
        if not call.cancelled() and (failure := call.exception()):
            self._failure = self._failure or failure
        if not (self._failure or self._closed):
            self._send_calls()
        self._call_ended.set()

    def _pass_on_answers(self, estimation: Estimation) -> float:
        """Returns the share of the next question's rows that have their rewards."""
        while self._open:
            rows = len(self._open[0].problems)
            if unanswered := len(self._ledger.open_rows(rows)):
                return 1 - unanswered / rows
            self._open_bytes -= _bytes_of(self._open[0])
            estimation.answered.append((self._open.popleft(), self._ledger.take(rows)))
        return 0.0


def _bytes_of(question: Question) -> int:
    arrays = (question.samples, question.points, *question.memo.values())
    return sum(array.nbytes for array in arrays if array is not None)
