"""What each learned control variate gains from 300 requests of 64 samples, on `quad50`."""

import numpy as np

from benchmarks.estimators.running import estimate, train
from benchmarks.problems import Problem, make
from benchmarks.speed.timing import heading, report
from gradmill_protocol.catalog.estimators import CATALOG

STEPS, SAMPLES = 300, 64
# The most variance that one replicate may keep, over REINFORCE's with the best constant baseline.
TARGETS = {"relax": 0.5, "rebar": 0.25}
_ROWS = {"rebar": 3, "double_cv": 4, "rodeo": 4}


def best_reinforce_variance(problem: Problem, draws: int = 100_000) -> float:
    """Of one replicate, with the constant baseline that makes it least. For bits."""
    p = problem.probabilities()[:, 1]
    samples = np.random.default_rng(0).random((draws, len(p))) < p
    rewards, lengths = problem.reward(samples), np.square(samples - p).sum(1)
    centred = rewards - np.average(rewards, weights=lengths)
    return float(np.mean(centred**2 * lengths) - np.square(problem.gradient()).sum())


def replicate_variance(problem: Problem, name: str, state: str, replicates: int = 4000) -> float:
    samples = replicates * _ROWS.get(name, 1)
    reply = estimate(problem, name, samples=samples, seed=1, state=state)
    return float(reply["diagnostics"]["variance"][0]) * replicates


def main() -> None:
    problems = [make("quad50", "mid", seed) for seed in range(3)]
    yardsticks = [best_reinforce_variance(problem) for problem in problems]
    heading("One trained replicate's variance over the best REINFORCE's: worst of 3 instances")
    for name, entry in CATALOG.items():
        if not entry.learns or name == "auto":
            continue
        figures = []
        for problem, yardstick in zip(problems, yardsticks, strict=True):
            state = train(problem, name, STEPS, SAMPLES)
            ends = [
                replicate_variance(problem, name, s, 16_000) / yardstick for s in (state, "new")
            ]
            figures.append((*ends, len(state)))
        after, before, size = max(figures)
        note = f"untrained {before:.2f}; state of {size:,} characters"
        report(name, after, note, most=TARGETS.get(name))
