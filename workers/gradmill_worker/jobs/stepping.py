"""Work that needs nothing from outside, a chunk at a time: table rewards, and rollouts."""

from collections.abc import Sequence
from functools import partial

from gradmill_engine import RolloutsRun, Run, TableAnswerer
from gradmill_protocol.catalog.prices import BRIEF_SECONDS, price_of
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.rollouts import Rollouts
from gradmill_queue.jobs import Reply
from gradmill_worker.compute import Compute, is_out_of_memory
from gradmill_worker.jobs.driver import RewardSource, drive
from gradmill_worker.jobs.handle import JobHandle


class _TableRewards(RewardSource):
    def open(self, run: Run) -> TableAnswerer:
        return TableAnswerer(run.estimate)

    async def exchange(self, idle: bool) -> bool:
        return True


async def run_tables(
    estimates: Sequence[Estimate], compute: Compute, handle: JobHandle
) -> list[Reply]:
    brief = sum(price_of(estimate).seconds for estimate in estimates) <= BRIEF_SECONDS

    async def attempt(blocks_per_chunk: int | None) -> list[Reply]:
        start = partial(Run, estimates, compute.device, blocks_per_chunk)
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


async def run_rollouts(rollouts: Rollouts, compute: Compute, handle: JobHandle) -> Reply:
    run: RolloutsRun | None = None
    done = 0

    # Opening and closing share the first and last trips to the thread: most jobs make only one.
    def turn() -> Reply | None:
        nonlocal run, done
        run = run or RolloutsRun(rollouts, compute.device)
        run.advance()
        done += 1
        handle.report(done / run.steps)
        return run.replies()[0] if done == run.steps else None

    brief = price_of(rollouts).brief
    while (reply := await compute.run(handle, turn, brief=brief)) is None:
        pass
    return reply
