"""What a gradient gives on real problems: training with a study, and the error of one estimate."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from msgspec.structs import replace
from numpy.random import Generator

from benchmarks.landscapes import Floats
from benchmarks.real import policy_problem
from benchmarks.studies.ours import empty_study
from benchmarks.studies.tasks import Task
from gradmill_engine import Answer, Question, estimate_from_function
from gradmill_protocol.studies.study import Added
from gradmill_protocol.validation import read_ask
from gradmill_protocol.validation.study_use import use_of
from gradmill_protocol.wire.limits import Limits

# The fewest samples at which `auto` uses a study, and the Adam that suits RLOO best at that number.
SAMPLES, RATE, BETAS = 8, 0.8, (0.5, 0.999)
# A policy that draws only known rows for this many steps has settled.
_PATIENCE = 10
_ERROR_REPEATS = 5


def train(task: Task, rng: Generator) -> Iterator[float]:
    """For a task of bits: the best reward so far, after each evaluation."""
    study, logits = empty_study(task), torch.zeros(len(task.sizes), dtype=torch.float64)
    optimiser = torch.optim.Adam([logits], RATE, BETAS, maximize=True)
    request = {"distribution": "bernoulli", "reward": {"deterministic": True}, "samples": SAMPLES}
    request["seed"] = int(rng.integers(2**53))

    def answer(question: Question) -> Answer:
        assert question.samples is not None
        samples = question.samples.astype(np.uint8)
        new = samples[study.rows.find(samples) < 0]
        study.apply(Added(new, task.reward(new)))
        rewards: Floats = study.rows.totals.means[study.rows.find(samples)]
        return Answer(rewards)

    best, idle_steps = -math.inf, 0
    while idle_steps < _PATIENCE:
        paid = study.evaluations
        estimate = read_ask(request | {"logits": logits.tolist()}, Limits()).estimate
        estimate = replace(estimate, study=use_of(study, study.rows, estimate))
        reply = estimate_from_function(estimate, torch.device("cpu"), answer)
        logits.grad = torch.from_numpy(reply["gradient"])
        optimiser.step()
        idle_steps = 0 if study.evaluations > paid else idle_steps + 1
        for reward in study.rows.rewards[paid:]:
            yield (best := max(best, reward))
    yield from itertools.repeat(best)


def _squared_error(estimator: str, instance: int, seed: int) -> float:
    problem = policy_problem("wine", "flat", instance)
    request = {"logits": problem.logits.tolist(), "distribution": "bernoulli", "seed": seed}
    request |= {"reward": {"deterministic": True}, "estimator": estimator, "samples": 256}
    reply = estimate_from_function(
        read_ask(request, Limits()).estimate,
        torch.device("cpu"),
        lambda question: Answer(problem.reward(question.samples)),
    )
    return float(np.square(reply["gradient"] - problem.gradient()).sum())


def error(instances: range) -> None:
    """On wine, which alone of the real problems has an exact gradient."""
    cases = [
        (i, _ERROR_REPEATS * i + repeat) for i in instances for repeat in range(_ERROR_REPEATS)
    ]
    rloo, auto = (sum(_squared_error(name, *case) for case in cases) for name in ("rloo", "auto"))
    print(f"\nSquared error of RLOO over auto's, at 256 samples and flat logits: {rloo / auto:.1f}")
