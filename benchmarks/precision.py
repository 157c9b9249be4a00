"""How often `precision` is met, what it spends, and the bias that stopping early brings.

The rival is the smallest fixed `samples` at which 90% of replies are as close, found with
hindsight. A problem is left out where that is over a quarter of the `samples` allowed.
"""

import argparse
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.error.driver import estimate, geometric_mean
from benchmarks.landscapes import Floats
from benchmarks.problems import CORE, Problem, make
from benchmarks.real import policy_problem

TARGETS = (0.3, 0.1)
REGIMES = ("flat", "mid", "peaked")
MOST_SAMPLES = 2**14


class Repeats(NamedTuple):
    errors: Floats
    """[repeats, entries], in units of the true gradient's length."""
    evaluations: float

    @property
    def lengths(self) -> Floats:
        return np.asarray(np.linalg.norm(self.errors, axis=1))

    @property
    def squared_bias(self) -> float:
        """Less what noise alone would give, so it may be negative."""
        noise = self.errors.var(0, ddof=1).sum() / len(self.errors)
        return float(np.square(self.errors.mean(0)).sum() - noise)


def repeat(problem: Problem, count: int, **fields: Any) -> Repeats:
    truth = problem.gradient()
    replies = [estimate(problem, seed=seed, **fields) for seed in range(count)]
    errors = np.array([(reply["gradient"] - truth).ravel() for reply in replies])
    spent = np.mean([reply["diagnostics"]["evaluations"] for reply in replies])
    return Repeats(errors / np.linalg.norm(truth), float(spent))


def fixed_budgets(problem: Problem, count: int, estimator: str) -> dict[float, float]:
    """The evaluations that each target takes, interpolated between doublings of `samples`."""
    found: dict[float, float] = {}
    before, samples = None, 8
    while len(found) < len(TARGETS) and samples <= MOST_SAMPLES // 4:
        runs = repeat(problem, count, estimator=estimator, samples=samples)
        now = math.log(max(np.quantile(runs.lengths, 0.9), 1e-9)), math.log(runs.evaluations)
        for target in TARGETS:
            if target not in found and now[0] <= math.log(target):
                ends = np.array([now, before or now]).T
                found[target] = math.exp(np.interp(math.log(target), *ends))
        before, samples = now, 2 * samples
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--problems", nargs="+", default=["wine", *CORE])
    parser.add_argument("--regimes", nargs="+", default=REGIMES)
    parser.add_argument("--estimator", default="auto")
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    count, name = arguments.repeats, arguments.estimator
    cells: dict[float, list[tuple[float, float, float]]] = {target: [] for target in TARGETS}
    for label in arguments.problems:
        for regime in arguments.regimes:
            problem = (policy_problem if label == "wine" else make)(label, regime)
            needed = fixed_budgets(problem, count, name)
            for target in TARGETS:
                if target not in needed:
                    print(f"{label} {regime} at {target}: out of reach")
                    continue
                runs = repeat(
                    problem, count, estimator=name, samples=MOST_SAMPLES, precision=target
                )
                within, price = np.mean(runs.lengths <= target), runs.evaluations / needed[target]
                cells[target].append((float(within), price, runs.squared_bias / target**2))
                print(
                    f"{label} {regime} at {target}: {within:.0%} within; {runs.evaluations:.0f} "
                    f"evaluations against {needed[target]:.0f}",
                    flush=True,
                )
    for target, rows in cells.items():
        shares, prices, biases = np.array(rows).T
        print(
            f"precision {target}, {len(rows)} cells: {shares.mean():.1%} within (worst cell "
            f"{shares.min():.0%}); {geometric_mean(list(prices)):.2f} times the fixed budget (at "
            f"most {prices.max():.1f}); root mean square bias "
            f"{math.sqrt(max(biases.mean(), 0)):.3f} of the precision"
        )


if __name__ == "__main__":
    main()
