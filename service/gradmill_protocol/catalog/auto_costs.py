"""What `auto` spends beyond plain draws, on choosing distinct rows and on its surrogate."""

from typing import NamedTuple

from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import CHOICES

_MOST_SECONDS = 4.0
_MOST_KERNEL_ROWS = 1024


class AutoCost(NamedTuple):
    draw_seconds: float
    fit_seconds: float
    """Both for the whole request, on one CPU core."""
    problem_bytes: int


def auto_cost(estimate: Estimate) -> AutoCost:
    layout, problems = estimate.policy.layout, estimate.policy.problems
    if layout.distribution not in CHOICES:
        return AutoCost(0.0, 0.0, 0)
    rows = min(estimate.samples, _MOST_KERNEL_ROWS)
    beam = layout.categories * (1 if layout.variables == 1 else estimate.samples)
    draws = layout.variables * (5e-8 * problems * beam + 1e-4) * estimate.reward.deterministic
    fit = 1e-3 + problems * (layout.variables > 1) * (3e-7 * rows**2 + 7e-10 * rows**3)
    return AutoCost(min(draws, _MOST_SECONDS), min(fit, _MOST_SECONDS), 200 * rows**2)
