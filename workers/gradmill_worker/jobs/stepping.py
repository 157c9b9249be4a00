"""Work that needs nothing from outside, a chunk at a time: table rewards, and rollouts."""

from collections.abc import Callable, Sequence
from functools import partial

from gradmill_engine import RolloutsRun, Run
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.rollouts import Rollouts
from gradmill_queue.jobs import Reply
from gradmill_queue.sizing import elements_of
from gradmill_worker.compute import Compute, is_out_of_memory
from gradmill_worker.jobs.handle import JobHandle

# With these estimators, and for rollouts, this many elements take a few milliseconds at most.
_BRIEF_ESTIMATORS = ("auto", "exact", "reinforce", "rloo")
_BRIEF_ELEMENTS = 2**19


async def run_tables(
    estimates: Sequence[Estimate], compute: Compute, handle: JobHandle
) -> list[Reply]:
    brief = (
        estimates[0].estimator in _BRIEF_ESTIMATORS
        and sum(map(elements_of, estimates)) <= _BRIEF_ELEMENTS
    )
    start = partial(Run, estimates, compute.device)
    try:
        return await _step_through(partial(start, None), compute, handle, brief)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    # Chunks are sized from the memory that was free at the start. The smallest draw the same.
    return await _step_through(partial(start, 1), compute, handle, brief)


async def run_rollouts(rollouts: Rollouts, compute: Compute, handle: JobHandle) -> Reply:
    elements = rollouts.rewards.size + (rollouts.steps.policy.logits.size if rollouts.steps else 0)
    start = partial(RolloutsRun, rollouts, compute.device)
    # Discounting costs more for each element than sampling does.
    return (await _step_through(start, compute, handle, 8 * elements <= _BRIEF_ELEMENTS))[0]


async def _step_through(
    start: Callable[[], Run | RolloutsRun], compute: Compute, handle: JobHandle, brief: bool
) -> list[Reply]:
    run: Run | RolloutsRun | None = None
    done = 0

    # Opening and closing ride along with the first and last chunks: most jobs have only one.
    def step() -> list[Reply] | None:
        nonlocal run, done
        run = run or start()
        run.advance()
        done += 1
        handle.report(done / run.steps)
        return run.replies() if done == run.steps else None

    while (replies := await compute.run(handle, step, brief=brief)) is None:
        pass
    return replies
