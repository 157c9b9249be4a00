"""Choosing the draws and the surrogate from the request alone, at a bounded cost.

Costs are rough seconds on one CPU core. They are fixed numbers, so that every machine makes the
same choice for a request.
"""

from dataclasses import dataclass
from typing import Literal

import torch

from gradmill_engine.distributions import open_distribution
from gradmill_engine.estimators.auto.history import rows_that_fit
from gradmill_protocol.work.estimates import Estimate

# What a request may spend on its race, and again on its surrogate.
_SECONDS = 4.0
# What one problem may hold at once: rows x variables, rows x features, and rows² x variables.
_MOST_CELLS = 2**22
_MOST_ENTRIES = 2**23
_MOST_COMPARISONS = 2**26
# Fewer rows cannot tell one regression from another.
_LEAST_ROWS = 8
_MOST_KERNEL_ROWS = 1024
_MOST_SINGLES = 2048
# Products are added up to this many features in all, which takes about a second at 4,096 rows.
_MOST_FEATURES = 1280


@dataclass(frozen=True, slots=True)
class Recipe:
    draws: Literal["race", "tilted"]
    surrogate: Literal["constant", "kernel", "features"]
    past_rows: int = 0
    """The most earlier rows that the kernel may use."""
    singles: int = 0
    pairs: int = 0

    @property
    def label(self) -> str:
        return f"{self.draws}+{self.surrogate}" + ("+history" if self.past_rows else "")


def choose_recipe(estimate: Estimate) -> Recipe | None:
    """None where nothing affordable is better than RLOO."""
    layout, rows = estimate.policy.layout, estimate.samples
    if rows < _LEAST_ROWS or rows * layout.variables > _MOST_CELLS or layout.categories == 1:
        return None
    draws: Literal["race", "tilted"] = "race" if _race_pays(estimate) else "tilted"
    if past_rows := _affordable_past(estimate):
        return Recipe(draws, "kernel", past_rows)
    # Distinct values of a lone variable say nothing about one another.
    if layout.variables == 1 and estimate.reward.deterministic:
        return Recipe(draws, "constant") if draws == "race" else None
    if layout.variables > 2 and rows <= _MOST_KERNEL_ROWS and _kernel_fits(estimate, 0):
        return Recipe(draws, "kernel")
    if features := _affordable_features(estimate):
        return Recipe(draws, "features", 0, *features)
    return Recipe(draws, "constant") if draws == "race" else None


def _race_pays(estimate: Estimate) -> bool:
    """Its random cutoff adds a share 1 / rows of variance; it saves the share that would repeat."""
    policy, rows = estimate.policy, estimate.samples
    variables, categories = policy.layout.variables, policy.layout.categories
    beam = categories if variables == 1 else rows * categories
    seconds = 5e-8 * policy.problems * variables * beam + 2e-4 * variables
    if not estimate.reward.deterministic or seconds > _SECONDS or beam > _MOST_CELLS:
        return False
    distribution = open_distribution(policy, slice(None), torch.device("cpu"))
    probs = distribution.as_categorical().probs  # type: ignore[attr-defined]
    chance_of_a_repeat = float(probs.square().sum(2).prod(1).max())
    return chance_of_a_repeat * rows > 1 / rows


def _kernel_fits(estimate: Estimate, past_rows: int) -> bool:
    policy, rows = estimate.policy, estimate.samples
    cells = (rows + past_rows) ** 2
    comparing = cells * (4e-8 + 3e-10 * policy.layout.variables)
    solving = 3 * _decomposition(rows) + (past_rows > 0) * 2 * _decomposition(rows)
    seconds = comparing + solving + 8e-11 * past_rows**3 + 5e-8 * policy.layout.parameters
    comparisons = cells * policy.layout.variables
    return policy.problems * seconds <= _SECONDS and comparisons <= _MOST_COMPARISONS


def _affordable_past(estimate: Estimate) -> int:
    labelled = estimate.problem_ids is not None or not estimate.batched
    if estimate.state is None or not labelled or estimate.samples > _MOST_KERNEL_ROWS:
        return 0
    rows = rows_that_fit(estimate.policy.layout, estimate.policy.problems)
    while rows >= _LEAST_ROWS and not _kernel_fits(estimate, rows):
        rows = rows * 3 // 4
    return rows if rows >= _LEAST_ROWS else 0


def _affordable_features(estimate: Estimate) -> tuple[int, int] | None:
    policy, rows = estimate.policy, estimate.samples
    variables, free = policy.layout.variables, policy.layout.categories - 1
    # A caller who pays for thousands of evaluations of a problem can wait a little longer.
    allowance = _SECONDS * min(max(rows / _MOST_KERNEL_ROWS, 1), 4)

    def fits(features: int) -> bool:
        smaller = min(rows, features)
        seconds = rows * features * (3e-8 + 1e-10 * smaller) + _decomposition(smaller)
        seconds += 5e-7 * rows + 5e-8 * policy.layout.parameters
        return policy.problems * seconds <= allowance and rows * features <= _MOST_ENTRIES

    singles = min(variables * free, _MOST_SINGLES)
    if not fits(singles):
        return None
    pairs = min(variables * (variables - 1) // 2 * free**2, max(_MOST_FEATURES - singles, 0))
    while pairs and not fits(singles + pairs):
        pairs //= 2
    return singles, min(pairs, singles**2)


def _decomposition(size: int) -> float:
    return 1e-5 + 8e-8 * size**2 + 2.4e-10 * size**3
