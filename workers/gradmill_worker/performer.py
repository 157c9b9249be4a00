"""From jobs to outcomes. Whatever goes wrong here fails one job and nothing else."""

import asyncio
import time
from functools import partial
from typing import cast

import structlog

from gradmill_engine import Comparison
from gradmill_protocol.errors import GradmillError, LimitExceeded
from gradmill_protocol.work import Ask, Callback, Compare, Estimate, Rollouts, Tell
from gradmill_queue import refusals
from gradmill_queue.interface import Feed
from gradmill_queue.jobs import Outcome, Reply
from gradmill_worker import asks, metrics
from gradmill_worker.callbacks.caller import Caller
from gradmill_worker.callbacks.pipeline import Pipeline
from gradmill_worker.compute import Compute, is_out_of_memory
from gradmill_worker.meter import Meter
from gradmill_worker.stepping import run_rollouts, run_tables

log = structlog.get_logger()


class Performer:
    def __init__(self, compute: Compute, caller: Caller, feed: Feed) -> None:
        self.compute = compute
        self._caller = caller
        self._feed = feed

    async def perform(self, meters: list[Meter]) -> list[Outcome]:
        """One job, or several with the same fuse key."""
        if len(meters) > 1:
            try:
                return await self._fused(meters)
            except Exception as error:
                log.warning("fused batch split", jobs=len(meters), reason=type(error).__name__)
        return [await self._alone(meter) for meter in meters]

    def failure(self, meter: Meter, error: Exception) -> Outcome:
        if is_out_of_memory(error):
            error = LimitExceeded(
                "The worker ran out of memory on this request. Split the batch.",
                code="out_of_memory",
            )
        elif not isinstance(error, GradmillError):
            log.error("job crashed", exc_info=error, **meter.labels)
            self.compute.in_doubt.set()
            error = GradmillError("The worker met an internal error, and has logged it.")
        # A copy, since an outcome may be kept for a day and a traceback holds on to tensors.
        return Outcome(error=GradmillError.from_problem(error.to_problem()), timings=meter.timings)

    async def _fused(self, meters: list[Meter]) -> list[Outcome]:
        estimates = [cast(Estimate, meter.job.work) for meter in meters]
        replies = await run_tables(estimates, self.compute, meters[0])
        metrics.FUSED_JOBS.inc(len(meters))
        for meter, reply in zip(meters, replies, strict=True):
            meter.timings.compute = meters[0].timings.compute
            metrics.count_evaluations(reply)
        return [Outcome(reply=r, timings=m.timings) for m, r in zip(meters, replies, strict=True)]

    async def _alone(self, meter: Meter) -> Outcome:
        # The queue stops an overdue job. This is for when the queue cannot be reached.
        deadline = asyncio.timeout(meter.job.deadline_s)
        try:
            async with deadline:
                return Outcome(reply=await self._reply(meter), timings=meter.timings)
        except Exception as error:
            return self.failure(meter, refusals.overdue() if deadline.expired() else error)

    async def _reply(self, meter: Meter) -> Reply:
        match work := meter.job.work:
            case Estimate():
                return await self._estimate(work, meter)
            case Ask():
                return await asks.ask(work, self._feed, self.compute, meter)
            case Tell():
                return await asks.tell(work, self._feed, self.compute, meter)
            case Compare():
                return await self._compare(work, meter)
            case Rollouts():
                return await run_rollouts(work, self.compute, meter)

    async def _estimate(self, estimate: Estimate, meter: Meter) -> Reply:
        if isinstance(estimate.reward, Callback):
            reply = await Pipeline(estimate.reward, self._caller, self.compute, meter).run(estimate)
        else:
            (reply,) = await run_tables([estimate], self.compute, meter)
        metrics.count_evaluations(reply)
        return reply

    async def _compare(self, compare: Compare, meter: Meter) -> Reply:
        comparison = await self.compute.run(meter, partial(Comparison, compare))
        while estimate := await self.compute.run(meter, comparison.next_estimate):
            started, queued = time.perf_counter(), meter.timings.queue
            reply = await self._estimate(estimate, meter)
            # Waiting behind other jobs is no cost of this estimator's.
            seconds = time.perf_counter() - started - (meter.timings.queue - queued)
            await self.compute.run(meter, partial(comparison.record, reply, seconds))
        return await self.compute.run(meter, comparison.reply)
