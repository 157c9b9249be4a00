"""REINFORCE (Williams 1992): g = (f(x) - b) score(x).

Unbiased, at one evaluation for each replicate. The baseline b is a constant or, with `state`, a
moving average of the rewards of earlier requests, shared by all the problems of a batch.
"""

from collections.abc import Mapping
from typing import Any

import torch

from gradmill_engine.method import Answers, Context, Findings, Learner, Method, Rows, Tensors
from gradmill_engine.moments import ReplicateMoments
from gradmill_engine.noise import Noise
from gradmill_protocol.layout import Layout
from gradmill_protocol.work import Estimate

# The average remembers about ten requests, which follows a reward that rises during training.
_LEAST_STEP = 0.1


def draw_independently(context: Context, noise: Noise) -> Rows:
    return Rows(context.distribution.sample(noise), 1 / context.plan.replicates)


def tell(context: Context, rows: Rows, answers: Answers) -> Findings:
    assert rows.samples is not None
    weights = answers.rewards - context.learned["baseline"]
    moments = ReplicateMoments.of_scores(
        context.distribution, rows.samples[:, :, None], weights[..., None]
    )
    return Findings(moments, {"reward": (answers.rewards * rows.weights).sum()})


def initial(layout: Layout, options: Mapping[str, Any]) -> Tensors:
    return {"baseline": torch.tensor(options["baseline"], dtype=torch.float64)}


def learn(learned: Tensors, lessons: Tensors, estimate: Estimate) -> Tensors:
    assert estimate.state is not None
    # A plain mean at first, so that the starting value is forgotten after one request.
    step = max(_LEAST_STEP, 1 / (estimate.state.step + 1))
    return {
        "baseline": learned["baseline"].lerp(lessons["reward"] / estimate.policy.problems, step)
    }


METHOD = Method(draw_independently, tell, learner=Learner(initial, learn))
