"""Filing an answered request under its training run. No estimator knows of this."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import structlog

from gradmill_engine.distributions.exploration import exploration_of
from gradmill_protocol.runs import MOST_TERMS, Filing, Run, Step, summary_of
from gradmill_protocol.wire.errors import GradmillError
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.rollouts import Ppo, Rollouts
from gradmill_queue.jobs import Reply
from gradmill_queue.records import Write
from gradmill_queue.runs import Runs
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.handle import JobHandle

log = structlog.get_logger()

_PATIENCE_S = 5.0
_ROUNDING = 1e-14
_NOT_FILED = "This step was not filed: its run was deleted, or the store is full or out of reach."


async def file_step(
    work: Estimate | Rollouts | Ppo,
    reply: Reply,
    id: str,
    runs: Runs,
    compute: Compute,
    handle: JobHandle,
    store: Callable[[Reply, Write], Awaitable[bool]] | None = None,
) -> Reply:
    """The reply with its run's summary in place of `state`, whatever becomes of the filing.

    `store` may be offered the reply, to keep if a write of the run succeeds, so that Redis syncs
    once for both. A reply that it keeps is the very one that is returned.
    """
    if work.run is None:
        return reply
    state, ranges, run = reply.pop("state", None), reply.pop("reward_range", None), None
    kept: list[Reply] = []

    async def offer(filed: Run, write: Write) -> None:
        with suppress(GradmillError):  # The tell then stores its reply in the usual way.
            if store and await store(offered := reply | {"run": summary_of(filed)}, write):
                kept.append(offered)

    try:
        measure = partial(_filing, work, reply, id, ranges)
        filing = await compute.run(handle, measure, brief=handle.job.price.brief)
        async with asyncio.timeout(_PATIENCE_S):
            run = await runs.file(
                handle.job.owner, work.run, filing, state, offer if store else None
            )
    except Exception:
        log.exception("step not filed", **handle.labels)
    if kept:
        return kept[0]
    if run is None:
        blank = Run(work.run.name, "", time.time(), time.time())
        return reply | {"run": summary_of(blank) | {"advice": _NOT_FILED}}
    return reply | {"run": summary_of(run)}


@np.errstate(all="ignore")
def _filing(work: Estimate | Rollouts | Ppo, reply: Reply, id: str, ranges: Array) -> Filing:
    filing = Filing(id, time.time(), {}, is_ppo=isinstance(work, Ppo))
    diagnostics, figures = reply["diagnostics"], dict[str, Any]()
    if isinstance(work, Estimate):
        figures = exploration_of(work.policy, np.arange(work.policy.problems))
        figures |= _of_estimate(work, reply, ranges)
        filing.evaluations = int(np.sum(diagnostics["evaluations"]))
        filing.problem = work.run_problem
    elif work.played:
        time_major = isinstance(work, Rollouts) and work.time_major
        live = work.live.T if work.live is not None and time_major else work.live
        steps = np.arange(work.played.policy.problems) if live is None else np.flatnonzero(live)
        figures = exploration_of(work.played.policy, steps) if len(steps) else {}
    if isinstance(work, Rollouts):
        filing.evaluations = int(work.ends.ended.sum()) if work.ends else len(work.rewards)
        figures["expected_reward"] = diagnostics["expected_return"]
        figures["expected_reward_interval"] = diagnostics["expected_return_interval"]
        if diagnostics["return_variance"] is not None:
            figures["no_signal_share"] = diagnostics["no_signal_share"]
    elif isinstance(work, Ppo):
        figures |= {name: diagnostics[name] for name in ("clip_fraction", "approx_kl", "kl")}
        figures |= {"objective": reply["objective"], "no_signal_share": not work.advantages.any()}
        figures["updates"] = 1
    known = ((name, value) for name, value in figures.items() if value is not None)
    filing.figures = {name: float(value) for name, value in known if math.isfinite(value)}
    if "expected_terms" in reply:
        terms = np.atleast_2d(reply["expected_terms"])[:, :MOST_TERMS]
        if len(terms := terms[np.isfinite(terms).all(1)]):
            filing.figures["expected_terms"] = terms.mean(0, dtype=float).tolist()
    return filing


def _of_estimate(estimate: Estimate, reply: Reply, ranges: Array) -> Step:
    problems, diagnostics = estimate.policy.problems, reply["diagnostics"]
    errors = diagnostics["expected_reward_interval"], diagnostics["variance"]
    each = np.array([reply["expected_reward"], *errors], float)
    rewards, intervals, variances = each.reshape(3, problems)
    gradient = reply["gradient"].reshape(problems, -1)
    lengths = np.einsum("ij,ij->i", gradient, gradient, dtype=float)
    # A closed form has no rows, and a seed's luck widens the range. In both cases, equal rewards
    # leave only rounding in the gradient.
    equal = (ranges == 0) & (diagnostics["evaluations"] > 0)
    equal |= np.sqrt(lengths) <= _ROUNDING * np.abs(rewards)
    columns = np.array([rewards, intervals**2, variances, lengths + 0 * variances])
    known = np.isfinite(columns)
    reward, squares, variance, length = columns.sum(1, where=known) / known.sum(1)
    return {
        "expected_reward": reward,
        "expected_reward_interval": math.sqrt(squares / problems),
        "variance": variance,
        "squared_length": length,
        "no_signal_share": np.count_nonzero(equal) / problems if estimate.samples > 1 else None,
    }
