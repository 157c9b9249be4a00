"""An estimate whose reward is a callback. Asking, calling and telling overlap."""

import asyncio
from collections import deque
from functools import partial

import numpy as np

from gradmill_engine import Question, Run
from gradmill_protocol.work.estimates import Callback, Estimate
from gradmill_queue.jobs import Reply
from gradmill_worker.callbacks.client import RewardClient
from gradmill_worker.compute import Compute
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.rows import Answer, RowBatch, Spool, rows_of

# Whatever `max_rows` says, a call carries no more than this, unless one row is larger.
MAX_CALL_BYTES = 32 * 2**20
# Asking pauses while the questions that wait for rewards hold this much.
_AHEAD_BYTES = 256 * 2**20


class Pipeline:
    """The engine's chunks and the callback's calls have different sizes, so rows are recut on the
    way out and rewards on the way back. Asks run only as far ahead as the next calls need."""

    def __init__(
        self, callback: Callback, client: RewardClient, compute: Compute, handle: JobHandle
    ) -> None:
        self._callback = callback
        self._client = client
        self._compute = compute
        self._handle = handle
        self._slots = asyncio.Semaphore(callback.concurrency)
        self._unsent, self._answered = Spool(), Spool()
        self._calls: deque[asyncio.Task[Answer]] = deque()
        self._untold: deque[Question] = deque()
        self._untold_bytes = 0
        self._told = 0

    async def run(self, estimate: Estimate) -> Reply:
        run = await self._compute.run(self._handle, partial(Run, [estimate], self._compute.device))
        try:
            async with asyncio.TaskGroup() as tasks:
                for step in range(run.steps):
                    await self._ask(run, step, tasks)
                await self._tell(run)
                while self._calls:
                    await self._collect(run)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return (await self._compute.run(self._handle, run.replies))[0]

    async def _ask(self, run: Run, step: int, tasks: asyncio.TaskGroup) -> None:
        while self._calls and self._untold_bytes > _AHEAD_BYTES:
            await self._collect(run)
        question = await self._compute.run(self._handle, partial(run.ask, step))
        self._untold.append(question)
        self._untold_bytes += _size(question)
        rows = rows_of([question])
        self._unsent.add(rows.problems, rows.values, rows.weights)
        per_call = max(1, min(self._callback.max_rows, MAX_CALL_BYTES // rows.row_bytes))
        # Questions can hold far more than their rows. Rather a short call than unbounded memory.
        flush = step == run.steps - 1 or (self._untold_bytes > _AHEAD_BYTES and not self._calls)
        while len(self._unsent) >= (1 if flush else per_call):
            # Twice the slots, so that one slow call does not leave the other slots empty.
            while len(self._calls) >= 2 * self._callback.concurrency:
                await self._collect(run)
            problems, values, weights = self._unsent.take(min(per_call, len(self._unsent)))
            call = self._call(RowBatch(problems, values, weights, rows.with_gradients))
            self._calls.append(tasks.create_task(call))

    async def _call(self, rows: RowBatch) -> Answer:
        await self._slots.acquire()
        answer = await self._client.call(self._callback, rows, self._handle)
        # Not released after a failure, or the next call would set out before the job is stopped.
        self._slots.release()
        return answer

    async def _collect(self, run: Run) -> None:
        answer = await self._calls.popleft()
        self._answered.add(*(column for column in answer if column is not None))
        await self._tell(run)

    async def _tell(self, run: Run) -> None:
        while self._untold and len(self._untold[0].problems) <= len(self._answered):
            question = self._untold.popleft()
            self._untold_bytes -= _size(question)
            if count := len(question.problems):
                columns = self._answered.take(count)
            else:
                columns = (
                    (np.empty(0),) if question.points is None else (np.empty(0), question.points)
                )
            await self._compute.run(self._handle, partial(run.tell, question, *columns))
            self._told += 1
        begun = len(self._answered) / len(self._untold[0].problems) if self._untold else 0
        self._handle.report((self._told + begun) / run.steps)


def _size(question: Question) -> int:
    return sum(array.nbytes for array in question.memo.values())
