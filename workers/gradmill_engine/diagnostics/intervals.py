"""95% intervals for the entries of a gradient."""

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import as_tensor
from gradmill_engine.diagnostics.observations import Observations
from gradmill_engine.distributions.base import Distribution, per_entry
from gradmill_engine.interface import Summary

_NORMAL_QUANTILE = 1.959963984540054
_SMALL_SAMPLE_QUANTILES = (12.7062047, 4.3026527, 3.1824463, 2.7764451, 2.5705818, 2.4469119)


def student_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t. Past the table, Fisher's expansion is good to 3e-5."""
    if degrees <= len(_SMALL_SAMPLE_QUANTILES):
        return _SMALL_SAMPLE_QUANTILES[degrees - 1]
    z = _NORMAL_QUANTILE
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def half_widths(
    summary: Summary,
    variance: Tensor,
    distribution: Distribution,
    observed: Observations,
    draws: int,
) -> Tensor:
    """t sqrt(variance + (R min(p (1 - p), 1 / N))²): the plain interval, widened by what one more
    draw of a rare value could do. Without that, a category never drawn would look certain."""
    if (mass := distribution.unseen_mass) is not None:
        reach = summary.unseen_reward
        if reach is None:
            lowest, highest = as_tensor(observed.lowest), as_tensor(observed.highest)
            centre = as_tensor(observed.expected).clamp(lowest, highest)
            reach = torch.maximum(highest - centre, centre - lowest)
        count = draws if summary.unseen_draws is None else summary.unseen_draws
        if isinstance(count, Tensor):
            unseen = torch.minimum(mass, per_entry(1 / count, mass))
        else:
            unseen = mass.clamp(max=1 / count)
        variance = variance + unseen.mul_(per_entry(reach, mass)).square_()
    return variance.sqrt().mul_(student_quantile(summary.degrees))
