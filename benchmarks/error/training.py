"""Evaluations that a training run needs: Adam from flat logits, with a budget of 16 a step."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from tqdm import tqdm

from benchmarks.error.driver import estimate
from benchmarks.error.sizes import Size
from benchmarks.landscapes import Floats
from benchmarks.problems import Problem, make

PROBLEMS = ("maxcut50", "nk30", "chain20x8")
BUDGET = 16
STEPS = 100
RATES = (0.14, 0.2, 0.28, 0.4, 0.56, 0.8)
# The control: RLOO on the least that `auto` ever spends, for twice the steps at lower rates.
HALF_BUDGET = BUDGET // 2
HALF_BUDGET_RATES = (0.1, *RATES[:-1])
_RESAMPLES = 200


def train(
    problem: Problem, estimator: str, rate: float, runs: int, seed: int, samples: int = BUDGET
) -> Iterator[tuple[Floats, Floats]]:
    """After each step: every run's expected reward, and the distinct evaluations that it spent."""
    logits = torch.tensor(np.stack([problem.logits] * runs))
    optimiser = torch.optim.Adam([logits], lr=rate, maximize=True)
    fields = {"estimator": estimator, "samples": samples, "seed": seed, "diagnostics": "summary"}
    fields |= {"batched": True, "problem_ids": [str(run) for run in range(runs)], "state": "new"}
    while True:
        reply = estimate(problem, logits.numpy(), **fields)
        fields["state"] = reply["state"]
        logits.grad = torch.tensor(reply["gradient"])
        optimiser.step()
        yield problem.value(logits.numpy()), reply["diagnostics"]["evaluations"]


@dataclass(frozen=True)
class Curves:
    """[runs, steps] each."""

    rewards: Floats
    spent: Floats

    @classmethod
    def of(
        cls, name: str, estimator: str, rate: float, size: Size, runs: int, samples: int = BUDGET
    ) -> Self:
        """Whatever the `samples` of a step, a run has the same budget in all."""
        trainings = (
            train(make(name, "flat", seed), estimator, rate, runs, seed, samples)
            for seed in size.training_instances
        )
        steps = [list(islice(training, STEPS * BUDGET // samples)) for training in trainings]
        rewards, spent = np.concatenate(steps, axis=2).transpose(1, 2, 0)
        return cls(rewards, spent.cumsum(1))

    def resampled(self, instances: int, rng: np.random.Generator) -> Self:
        """Runs drawn with replacement from each instance's own."""
        runs = len(self.rewards) // instances
        chosen = rng.integers(runs, size=(instances, runs)) + runs * np.arange(instances)[:, None]
        return type(self)(self.rewards[chosen.ravel()], self.spent[chosen.ravel()])


def savings(ours: Curves, rloo: Curves) -> Floats:
    """How many times fewer: evaluations, evaluations if RLOO merges its repeats too, and steps,
    to reach the mean reward that RLOO ends with. 0 when it is never reached."""
    reached = np.flatnonzero(ours.rewards.mean(0) >= rloo.rewards[:, -1].mean())
    if not len(reached):
        return np.zeros(3)
    spent = ours.spent[:, reached[0]].mean()
    return np.array(
        [BUDGET * STEPS / spent, rloo.spent[:, -1].mean() / spent, STEPS / (reached[0] + 1)]
    )


def measure(size: Size) -> list[dict[str, Any]]:
    """RLOO is cheap, so it gets every rate and more runs. `auto` gets RLOO's best and the next."""
    records, rng, instances = [], np.random.default_rng(0), len(size.training_instances)
    for name in tqdm(PROBLEMS, disable=None):
        rloo_rate, rloo = _best_rloo(name, size)
        tried = RATES[RATES.index(rloo_rate) :][:2]
        mine = {rate: Curves.of(name, "auto", rate, size, size.runs) for rate in tried}
        by_rate = {rate: savings(curves, rloo).tolist() for rate, curves in mine.items()}
        rate = max(by_rate, key=lambda rate: by_rate[rate])
        again = [
            savings(mine[rate].resampled(instances, rng), rloo.resampled(instances, rng))[0]
            for _ in range(_RESAMPLES)
        ]
        records.append(
            {
                "problem": name,
                "rates": {"auto": rate, "rloo": rloo_rate},
                "savings": by_rate[rate],
                "by_rate": by_rate,
                "range": np.quantile(again, [0.05, 0.95]).tolist(),
                "curves": {
                    estimator: [curves.spent.mean(0).tolist(), curves.rewards.mean(0).tolist()]
                    for estimator, curves in (("auto", mine[rate]), ("rloo", rloo))
                },
            }
        )
    return records


def measure_control(size: Size) -> list[dict[str, Any]]:
    """How much of the saving RLOO gets from half the samples a step, and more steps."""
    records = []
    for name in tqdm(PROBLEMS, disable=None):
        _, rloo = _best_rloo(name, size)
        halved = {
            rate: Curves.of(name, "rloo", rate, size, 4 * size.runs, HALF_BUDGET)
            for rate in HALF_BUDGET_RATES
        }
        by_rate = {rate: savings(curves, rloo).tolist() for rate, curves in halved.items()}
        records.append({"problem": name} | best_control(by_rate))
    return records


def best_control(by_rate: dict[float, list[float]]) -> dict[str, Any]:
    """Plain RLOO pays for its repeats, so its saving follows from its steps."""
    rate = max(by_rate, key=lambda rate: by_rate[rate][2])
    _, merged, steps = by_rate[rate]
    return {"rate": rate, "savings": [steps * BUDGET / HALF_BUDGET, merged, steps]}


def _best_rloo(name: str, size: Size) -> tuple[float, Curves]:
    curves = {rate: Curves.of(name, "rloo", rate, size, 4 * size.runs) for rate in RATES[:-1]}
    return max(curves.items(), key=lambda item: item[1].rewards[:, -1].mean())
