"""Work that needs nothing from outside, a chunk at a time: table rewards, rollouts and PPO."""

import time
from collections.abc import Sequence
from functools import partial

from gradmill_engine import BlackBoxAnswerer, Calculation, Run, TableAnswerer, is_out_of_memory
from gradmill_protocol.catalog.prices import BRIEF_SECONDS, price_of
from gradmill_protocol.work.estimates import BlackBox, Estimate
from gradmill_protocol.work.rollouts import Ppo, Rollouts
from gradmill_queue.jobs import Reply
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.driver import RewardSource, drive
from gradmill_worker.jobs.handle import JobHandle

_TURN_SECONDS = 0.02


class _TableRewards(RewardSource):
    local = True

    def open(self, run: Run) -> TableAnswerer:
        hidden = isinstance(run.estimate.reward, BlackBox)
        return (BlackBoxAnswerer if hidden else TableAnswerer)(run.estimate)

    async def exchange(self, idle: bool) -> bool:
        return True


async def run_tables(
    estimates: Sequence[Estimate], compute: Compute, handle: JobHandle
) -> list[Reply]:
    prices = [price_of(estimate) for estimate in estimates]
    brief = sum(price.seconds for price in prices) <= BRIEF_SECONDS
    # Only small jobs are fused, and all are of one shape.
    device = await compute.device_for(prices[0])

    async def attempt(blocks_per_chunk: int | None) -> list[Reply]:
        start = partial(Run, estimates, device, blocks_per_chunk)
        replies = await drive(start, _TableRewards(), compute, handle, brief=brief)
        assert replies is not None
        return replies

    try:
        return await attempt(None)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    # Retry with the smallest chunks. Chunk size does not change the samples.
    return await attempt(1)


async def run_played(work: Rollouts | Ppo, compute: Compute, handle: JobHandle) -> Reply:
    price = price_of(work)
    calculation = Calculation(work, await compute.device_for(price))

    # One piece takes less time than the trip to the thread.
    def turn() -> Reply | None:
        end = time.perf_counter() + _TURN_SECONDS
        while (reply := calculation.advance()) is None and time.perf_counter() < end:
            pass
        return reply

    while (reply := await compute.run(handle, turn, brief=price.brief)) is None:
        pass
    return reply
