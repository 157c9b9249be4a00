"""A callback as the source of a run's rewards. Asking, calling and telling overlap."""

import asyncio
from collections import deque
from collections.abc import Callable

import numpy as np

from gradmill_engine import Answer, Question, Relay, Run
from gradmill_protocol.work.estimates import Callback
from gradmill_queue.jobs import Reply
from gradmill_worker.callbacks.client import RewardClient
from gradmill_worker.compute import Compute
from gradmill_worker.jobs.driver import RewardSource, drive
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.rows import RowBatch, Spool, rows_of

# Whatever `max_rows` says, a call carries no more than this, unless one row is larger.
MAX_CALL_BYTES = 32 * 2**20
# Asking pauses while the questions that wait for rewards hold this much.
_AHEAD_BYTES = 256 * 2**20


async def run_with_callback(
    start: Callable[[], Run],
    callback: Callback,
    client: RewardClient,
    compute: Compute,
    handle: JobHandle,
) -> Reply:
    try:
        async with asyncio.TaskGroup() as tasks:
            replies = await drive(start, Pipeline(callback, client, handle, tasks), compute, handle)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    assert replies is not None
    return replies[0]


class Pipeline(RewardSource):
    """The engine's chunks and the callback's calls have different sizes, so rows are recut on the
    way out and rewards on the way back. Asks run only as far ahead as the next calls need."""

    def __init__(
        self, callback: Callback, client: RewardClient, handle: JobHandle, tasks: asyncio.TaskGroup
    ) -> None:
        self._callback = callback
        self._client = client
        self._handle = handle
        self._tasks = tasks
        self._slots = asyncio.Semaphore(callback.concurrency)
        self._unsent, self._answered = Spool(), Spool()
        self._calls: deque[asyncio.Task[Answer]] = deque()
        self._waiting: deque[Question] = deque()
        self._waiting_bytes = 0
        self._rows_per_call = callback.max_rows
        self._with_gradients = False

    def open(self, run: Run) -> Relay:
        self._run, self._relay = run, Relay(run)
        return self._relay

    async def exchange(self, idle: bool) -> bool:
        while self._relay.asked:
            self._accept(self._relay.asked.popleft())
        self._send_calls()
        if not self._relay.answered and (idle or not self._run.can_ask):
            answer = await self._calls.popleft()
            self._answered.add(*(column for column in answer if column is not None))
            self._pass_on_answers()
            self._send_calls()
        self._relay.full = (
            len(self._unsent) >= self._rows_per_call or self._waiting_bytes > _AHEAD_BYTES
        )
        return True

    def rows_in_hand(self) -> float:
        return len(self._answered) / len(self._waiting[0].problems) if self._waiting else 0.0

    def _accept(self, question: Question) -> None:
        rows = rows_of([question])
        self._waiting.append(question)
        self._waiting_bytes += _size(question)
        self._unsent.add(rows.problems, rows.values, rows.weights)
        self._rows_per_call = max(1, min(self._callback.max_rows, MAX_CALL_BYTES // rows.row_bytes))
        self._with_gradients = rows.with_gradients
        self._pass_on_answers()

    def _send_calls(self) -> None:
        # Questions can hold far more than their rows. Rather a short call than unbounded memory.
        flush = not self._run.can_ask or (self._waiting_bytes > _AHEAD_BYTES and not self._calls)
        least = 1 if flush else self._rows_per_call
        # Twice the slots, so that one slow call does not leave the other slots empty.
        while len(self._unsent) >= least and len(self._calls) < 2 * self._callback.concurrency:
            count = min(self._rows_per_call, len(self._unsent))
            problems, values, weights = self._unsent.take(count)
            call = self._call(RowBatch(problems, values, weights, self._with_gradients))
            self._calls.append(self._tasks.create_task(call))

    async def _call(self, rows: RowBatch) -> Answer:
        await self._slots.acquire()
        answer = await self._client.call(self._callback, rows, self._handle)
        # Not released after a failure, or the next call would set out before the job is stopped.
        self._slots.release()
        return answer

    def _pass_on_answers(self) -> None:
        while self._waiting and len(self._waiting[0].problems) <= len(self._answered):
            question = self._waiting.popleft()
            self._waiting_bytes -= _size(question)
            count = len(question.problems)
            columns = self._answered.take(count) if count else (np.empty(0), question.points)
            self._relay.answered.append((question, Answer(*columns)))


def _size(question: Question) -> int:
    return sum(array.nbytes for array in question.memo.values())
