"""Starting an estimation, and taking one to its end for callers with nothing to do meanwhile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradmill_engine.estimation.estimation import Estimation
from gradmill_engine.estimation.planning import choose
from gradmill_engine.estimation.questions import Answer, Question
from gradmill_engine.estimation.rounds import Rounds
from gradmill_engine.estimation.schedule import blocks_that_fit
from gradmill_engine.estimation.seeded import Seeded
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import EstimationPlan


def start_estimation(
    estimates: Sequence[Estimate],
    device: torch.device,
    blocks_per_chunk: int | None = None,
    plan: EstimationPlan | None = None,
) -> Estimation:
    """Given an earlier estimation's `plan`, it makes the same draws, and can be told that one's
    stored questions instead. Work goes to a GPU only where it gains, unless `blocks_per_chunk` is
    given: chunks of that size are then computed on `device`, which changes no draw."""
    estimator, plan = choose(estimates[0], plan)
    course = Rounds if plan.first_round else Seeded if plan.seeds else Estimation
    return course(estimates, estimator, plan, device, blocks_per_chunk)


def estimate_from_tables(
    estimates: Sequence[Estimate], device: torch.device, blocks_per_chunk: int | None = None
) -> list[dict[str, Any]]:
    estimation = start_estimation(estimates, device, blocks_per_chunk)
    while estimation.advance():
        pass
    return estimation.replies()


def estimate_from_function(
    estimate: Estimate, device: torch.device, reward: Callable[[Question], Answer]
) -> dict[str, Any]:
    """For a reward that is a function in this process, on `device` whatever its size."""
    estimation = start_estimation([estimate], device, blocks_that_fit(device))
    while estimation.advance():
        while estimation.asked:
            estimation.answered.append((question := estimation.asked.popleft(), reward(question)))
    return estimation.replies()[0]
