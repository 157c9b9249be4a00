"""Coverage on awkward rewards, and the width of the intervals on the core problems."""

import argparse
import json
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import torch

from benchmarks.coverage import core
from benchmarks.coverage.awkward import LEAST_COVERAGE, Coverage, measure, sweep
from benchmarks.coverage.policies import POLICIES
from benchmarks.coverage.rewards import JACKPOT, REWARDS
from benchmarks.error.driver import geometric_mean
from benchmarks.release import output_on_release
from gradmill_protocol.catalog.estimators import CATALOG

# A biased estimator's interval is for its own mean, which the exact gradient is not.
_UNBIASED = [name for name, spec in CATALOG.items() if spec.unbiased and name != "exact"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["awkward", "jackpot", "core"])
    parser.add_argument("--estimators", nargs="+", choices=[*_UNBIASED, "all"], default=["auto"])
    parser.add_argument("--samples", nargs="+", type=int, default=list(LEAST_COVERAGE))
    parser.add_argument("--policies", default="*", help=f"a pattern over {', '.join(POLICIES)}")
    parser.add_argument("--rewards", nargs="+", choices=REWARDS, default=list(REWARDS))
    parser.add_argument("--repeats", type=int, default=200, help="of each awkward reward")
    parser.add_argument("--core-repeats", type=int, default=48)
    parser.add_argument("--cells", action="store_true", help="list all, not only those that miss")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    parts = arguments.parts or ["awkward", "jackpot", "core"]
    if "awkward" in parts:
        _report_awkward(arguments)
    if "jackpot" in parts:
        for name in ("auto", "rloo"):
            found = measure(name, "bernoulli/flat", JACKPOT, 256, arguments.repeats)
            print(f"{name} on a jackpot that 256 samples usually miss: {found}")
    if "core" in parts:
        _report_core(arguments.core_repeats)


def _report_awkward(arguments: argparse.Namespace) -> None:
    policies = [name for name in POLICIES if fnmatch(name, arguments.policies)]
    for name in _UNBIASED if "all" in arguments.estimators else arguments.estimators:
        for samples in arguments.samples:
            cells = dict(sweep(name, policies, arguments.rewards, samples, arguments.repeats))
            if not cells:
                continue
            table = np.array(list(cells.values()))
            means, least = Coverage(*table.mean(0)), Coverage(*table.min(0))
            target = LEAST_COVERAGE.get(samples, max(LEAST_COVERAGE.values()))
            missing = sum(cell.worst < target for cell in cells.values())
            print(
                f"{name}, {samples} samples, {len(cells)} families: {missing} under {target:.0%}. "
                f"Worst entry {means.worst:.1%} on average, at least {least.worst:.1%} "
                f"({least.worst_excused:.1%} excused); all entries {means.mean:.1%}; "
                f"expected_reward {means.expected_reward:.1%}; median width "
                f"{np.median([cell.width for cell in cells.values()]):.1f}; ok {means.ok:.0%}",
                flush=True,
            )
            if left_out := len(policies) * len(arguments.rewards) - len(cells):
                print(f"    Not counted: {left_out} families that it refuses or seldom resolves.")
            for family, cell in cells.items():
                if arguments.cells or cell.worst < target:
                    print(f"    {family}: {cell}")


def _report_core(repeats: int) -> None:
    runs = {name: core.measure_cells(name, repeats) for name in ("auto", "rloo")}
    runs["auto of 0.1.0"] = json.loads(output_on_release(Path(core.__file__), str(repeats)))
    print(f"Core problems at {core.SAMPLES} samples. Geometric means, but for the shares:")
    for name, cells in runs.items():
        column = {key: [cell[key] for cell in cells.values()] for key in cells["nk30 flat"]}
        print(
            f"    {name}: interval {geometric_mean(column['interval']):.3g}, which is "
            f"{geometric_mean(column['width']):.2f} times the ideal (at most "
            f"{max(column['width']):.1f}); squared error {geometric_mean(column['error']):.3g}; "
            f"covered {np.mean(column['coverage']):.1%}; "
            f"unresolved {np.mean(column['unresolved']):.1%}"
        )


if __name__ == "__main__":
    main()
