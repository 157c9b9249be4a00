"""Dynamic batching: tables, asks and tells that wait at the same moment are computed as one.

Each job keeps its own task, and does its own I/O before and after. Only the computing is shared.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import structlog
import torch

from gradmill_engine import Answer, Question, fuse_key, may_fuse, start_estimation
from gradmill_engine.backend.devices import CPU
from gradmill_protocol.catalog.prices import Price
from gradmill_protocol.work.estimates import Ask, Estimate
from gradmill_protocol.work.kinds import Compare
from gradmill_protocol.work.plans import EstimationPlan
from gradmill_queue.jobs import Reply
from gradmill_worker import metrics
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.handle import JobHandle

log = structlog.get_logger()

# The share of a block that a batch may fill, which keeps it to about one turn.
_MOST_LOAD = 0.5


@dataclass(slots=True)
class Order:
    """An estimate to compute. A tell has its ask's plan, and the answers so far."""

    estimate: Estimate
    price: Price
    handle: JobHandle
    plan: EstimationPlan | None = None
    told: Sequence[tuple[Question, Answer]] = ()
    last_round: bool = False


class Computed(NamedTuple):
    """A reply, or an empty one and the questions that the caller must answer next."""

    plan: EstimationPlan
    reply: Reply
    asked: Sequence[Question] = ()
    told: Sequence[tuple[Question, Answer]] = ()


_Waiting = list[tuple[Order, asyncio.Future[Computed | None]]]
"""A result of None means that the order is to be computed alone."""


class Batcher:
    def __init__(self, compute: Compute, enabled: bool) -> None:
        self.compute, self._enabled = compute, enabled
        self._waiting: _Waiting = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, order: Order) -> Computed:
        if self._may_join(order):
            loop = asyncio.get_running_loop()
            if not self._waiting:
                loop.call_soon(self._dispatch)
            joined: asyncio.Future[Computed | None] = loop.create_future()
            self._waiting.append((order, joined))
            if computed := await joined:
                return computed
        alone = partial(self._drive, [order], order.handle)
        return (await self.compute.on_a_device(order.price, alone))[0]

    def _may_join(self, order: Order) -> bool:
        """A redelivered job may be what killed its last worker, and a comparison is timed."""
        delivery = order.handle.delivery
        usual = (delivery.lane, delivery.count) == ("short", 1) and len(order.told) <= 1
        timed = isinstance(delivery.job.work, Compare)
        return self._enabled and usual and not timed and may_fuse(order.estimate)

    def _dispatch(self) -> None:
        waiting, self._waiting = self._waiting, []
        for batch in self._batches(waiting) if len(waiting) > 1 else [waiting]:
            if len(batch) == 1:
                _settle(batch, [None])
            else:
                self._tasks.add(task := asyncio.create_task(self._run_batch(batch)))
                task.add_done_callback(self._tasks.discard)

    def _batches(self, waiting: _Waiting) -> list[_Waiting]:
        batches: dict[Hashable, _Waiting] = defaultdict(list)
        loads: dict[Hashable, float] = defaultdict(float)
        for order, future in waiting:
            estimate, share, key = order.estimate, order.handle.job.share, None
            with suppress(Exception):  # Then it runs alone, meets the same error, and reports it.
                question = order.told[0][0] if order.told else None
                kind, order.plan = fuse_key(estimate, order.plan, question)
                if kind and order.plan:
                    # A thread serves one API key, so keys mix only on the loop.
                    on_loop = order.price.brief and self.compute.has_loop(share)
                    kind = kind, on_loop or share
                    loads[kind] += estimate.policy.problems / order.plan.block.problems
                    key = kind, loads[kind] // _MOST_LOAD
            batches[key or future].append((order, future))
        return list(batches.values())

    async def _run_batch(self, batch: _Waiting) -> None:
        orders, started = [order for order, _ in batch], time.perf_counter()
        handle = JobHandle(orders[0].handle.delivery)
        handle.shares = [order.handle.job.share for order in orders]
        results: Sequence[Computed | None] = [None] * len(batch)
        try:
            if len(set(handle.shares)) == 1 or all(map(self.compute.has_loop, handle.shares)):
                results = await self._drive(orders, handle, CPU)
                metrics.FUSED_JOBS.inc(len(batch))
        except Exception as error:
            log.warning("fused batch split", jobs=len(batch), reason=type(error).__name__)
        for timings in (order.handle.timings for order in orders):
            timings.compute += handle.timings.compute
            timings.queue += time.perf_counter() - started - handle.timings.compute
        _settle(batch, results)

    async def _drive(
        self, orders: list[Order], handle: JobHandle, device: torch.device
    ) -> list[Computed]:
        steps, brief = _steps(orders, device), all(order.price.brief for order in orders)
        return await self.compute.repeat(handle, steps.__next__, brief)


def _steps(orders: list[Order], device: torch.device) -> Iterator[list[Computed] | None]:
    """None after each piece of work, and at last what each order gets."""
    first, told = orders[0], [pair for order in orders for pair in order.told]
    estimation = start_estimation([order.estimate for order in orders], device, plan=first.plan)
    estimation.last_round, asked = first.last_round, estimation.asked
    estimation.answered += told
    while not estimation.done:
        if estimation.advance():
            first.handle.report(estimation.progress())
            yield None
        elif isinstance(first.handle.job.work, Ask) or any(len(q.problems) for q in asked):
            break
        else:
            # No row is new, as when earlier rounds know them all, so the caller need not be asked.
            estimation.answered += ((each.for_storage(), Answer(np.empty(0))) for each in asked)
            told += estimation.answered
            asked.clear()
    plans = [order.plan or estimation.plan for order in orders]
    if estimation.done:
        yield list(map(Computed, plans, estimation.replies()))
    elif len(orders) == 1:
        yield [Computed(plans[0], {}, asked, told)]
    else:
        yield [Computed(plan, {}, [own]) for plan, own in zip(plans, asked, strict=True)]


def _settle(batch: _Waiting, results: Sequence[Computed | None]) -> None:
    for (_, future), result in zip(batch, results, strict=True):
        if not future.cancelled():
            future.set_result(result)
