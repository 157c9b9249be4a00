"""From jobs to outcomes. Whatever goes wrong here fails one job and nothing else."""

import asyncio
import time
from functools import partial

import structlog
import torch

from gradmill_engine import Calculation, Comparison, is_out_of_memory
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.wire.errors import GradmillError, LimitExceeded
from gradmill_protocol.work.estimates import Ask, Callback, Estimate, Tell
from gradmill_protocol.work.kinds import Compare, FindBest, Suggest
from gradmill_protocol.work.rollouts import Ppo, Rollouts
from gradmill_queue import refusals
from gradmill_queue.jobs import Outcome, Reply
from gradmill_queue.queue import Queue
from gradmill_worker import metrics
from gradmill_worker.jobs import asks, tells
from gradmill_worker.jobs.batching import Batcher, Order
from gradmill_worker.jobs.callbacks.client import RewardClient
from gradmill_worker.jobs.callbacks.job_calls import JobCalls
from gradmill_worker.jobs.callbacks.pipeline import run_with_callback
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.runs import file_step
from gradmill_worker.jobs.searches import Searches

log = structlog.get_logger()


class JobExecutor:
    def __init__(
        self, compute: Compute, client: RewardClient, queue: Queue, *, fuse: bool = False
    ) -> None:
        self.compute, self._client, self._queue = compute, client, queue
        self._batcher = Batcher(compute, fuse)
        self._searches = Searches(queue.studies, compute)

    async def execute(self, handle: JobHandle) -> Outcome:
        # The queue stops an overdue job. This is for when the queue cannot be reached.
        deadline = asyncio.timeout(handle.job.deadline_s)
        try:
            async with deadline:
                reply = await self.reply(handle)
        except Exception as error:
            return self.failure(handle, refusals.overdue() if deadline.expired() else error)
        return Outcome(reply=reply, form=handle.form, timings=handle.timings)

    def failure(self, handle: JobHandle, error: Exception) -> Outcome:
        if is_out_of_memory(error):
            error = LimitExceeded(
                "The worker ran out of memory on this request. Split the batch.",
                code="out_of_memory",
            )
        elif not isinstance(error, GradmillError):
            log.error("job crashed", exc_info=error, **handle.labels)
            self.compute.in_doubt.set()
            error = GradmillError("The worker met an internal error, and has logged it.")
        # A copy, since an outcome may be kept for a day and a traceback holds on to tensors.
        return Outcome(error=GradmillError.from_problem(error.to_problem()), timings=handle.timings)

    async def reply(self, handle: JobHandle) -> Reply:
        match work := handle.job.work:
            case Estimate():
                handle.form = work.form
                calls = await self._calls(work, work.policy.problems * work.samples, handle)
                reply = await self._estimate(work, calls, handle)
            case Ask():
                handle.form = work.estimate.form
                return await asks.ask(work, self._queue, self._batcher, handle)
            case Tell():
                return await tells.tell(work, self._queue, self._batcher, handle)
            case Suggest():
                return await self._searches.suggest(work, handle)
            case FindBest():
                return await self._searches.best(work, handle)
            case Compare():
                return await self._compare(work, handle)
            case Rollouts() | Ppo():
                calculate = partial(self._calculate, work, handle)
                reply = await self.compute.on_a_device(handle.job.price, calculate)
        return await file_step(work, reply, handle.job.id, self._queue.runs, self.compute, handle)

    async def _calls(self, estimate: Estimate, rows: int, handle: JobHandle) -> JobCalls | None:
        """For a job with a callback, starting from the answers that it has stored."""
        if not isinstance(estimate.reward, Callback):
            return None
        calls = JobCalls(estimate, rows, self._client, self._queue, handle)
        await calls.load()
        return calls

    async def _estimate(
        self, estimate: Estimate, calls: JobCalls | None, handle: JobHandle
    ) -> Reply:
        if calls:
            reply = await run_with_callback(estimate, calls, self.compute, handle)
        else:
            price = handle.job.price if estimate is handle.job.work else price_of(estimate)
            reply = (await self._batcher.run(Order(estimate, price, handle))).reply
        metrics.count_evaluations(reply)
        return reply

    async def _calculate(
        self, work: Rollouts | Ppo, handle: JobHandle, device: torch.device
    ) -> Reply:
        step = Calculation(work, device).advance
        return await self.compute.repeat(handle, step, handle.job.price.brief)

    async def _compare(self, compare: Compare, handle: JobHandle) -> Reply:
        comparison = await self.compute.run(handle, partial(Comparison, compare))
        calls = await self._calls(compare.estimate, compare.most_evaluations(), handle)
        while estimate := await self.compute.run(handle, comparison.next_estimate):
            handle.fixed_progress = comparison.progress()
            started, queued = time.perf_counter(), handle.timings.queue
            reply = await self._estimate(estimate, calls, handle)
            # Waiting behind other jobs is no cost of this estimator's.
            seconds = time.perf_counter() - started - (handle.timings.queue - queued)
            await self.compute.run(handle, partial(comparison.record, reply, seconds))
        return await self.compute.run(handle, comparison.reply)
