"""Estimates whose reward is a table, a chunk at a time."""

from collections.abc import Sequence

from gradmill_engine import Run
from gradmill_protocol.work import Estimate
from gradmill_queue.jobs import Reply
from gradmill_queue.sizing import elements_of
from gradmill_worker.compute import Compute, is_out_of_memory
from gradmill_worker.meter import Meter

# With these estimators, this many elements take a few milliseconds at most.
_BRIEF_ESTIMATORS = ("auto", "exact", "reinforce", "rloo")
_BRIEF_ELEMENTS = 2**19


async def run_tables(estimates: Sequence[Estimate], compute: Compute, meter: Meter) -> list[Reply]:
    try:
        return await _run(estimates, compute, meter, None)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    # Chunks are sized from the memory that was free at the start. The smallest draw the same.
    return await _run(estimates, compute, meter, 1)


async def _run(
    estimates: Sequence[Estimate], compute: Compute, meter: Meter, blocks_per_chunk: int | None
) -> list[Reply]:
    run: Run | None = None
    done = 0

    # Opening and closing ride along with the first and last chunks: most jobs have only one.
    def step() -> list[Reply] | None:
        nonlocal run, done
        run = run or Run(estimates, compute.device, blocks_per_chunk)
        run.advance()
        done += 1
        meter.report(done / run.steps)
        return run.replies() if done == run.steps else None

    brief = (
        estimates[0].estimator in _BRIEF_ESTIMATORS
        and sum(map(elements_of, estimates)) <= _BRIEF_ELEMENTS
    )
    while (replies := await compute.run(meter, step, brief=brief)) is None:
        pass
    return replies
