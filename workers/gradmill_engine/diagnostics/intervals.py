"""95% intervals, which allow for the outcomes that were never drawn.

    half-width = t sqrt(variance + allowance)

The variance is measured on the rows that were drawn, so it is blind to an outcome rarer than one in
their number. The allowance is the square of what such an outcome could add: a reward as far from
the mean as any that was seen, times the score of a rare draw. docs/error-bars.md has the figures.
"""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import BackendArray, as_tensor
from gradmill_engine.diagnostics.observations import Observations
from gradmill_engine.distributions.base import TAIL_DRAWS, Distribution, per_entry
from gradmill_engine.interface import Summary
from gradmill_protocol.wire.tensors import Array

NORMAL_QUANTILE = 1.959963984540054
# An undrawn reward is taken to lie up to this many times further out again than any seen.
MOST_STRETCH = 2
# With this share, an entry is covered if the examples that move it are rare enough to be absent
# from one minibatch in twelve.
_UNSEEN_EXAMPLES_SHARE = 0.5
_LEAST_SHARE = 1e-300
_NORMAL_90_PERCENT = 1.2815515655446004
_SMALL_SAMPLE_QUANTILES = (12.7062047, 4.3026527, 3.1824463, 2.7764451, 2.5705818, 2.4469119)


def variances_of(
    summary: Summary, observed: Observations, distribution: Distribution
) -> tuple[BackendArray, BackendArray]:
    """With their allowances: those of the gradient [B, *E] and of the expected reward [B]."""
    assert summary.variance is not None
    backend, measured = distribution.backend, summary.variance
    view, allowance = backend.view, summary.allowance
    share, reach, stretch = unseen = unseen_draw(summary, observed)
    if allowance is None:
        allowance = default_allowance(summary, distribution, unseen)
    if summary.minibatch_variance is not None:
        allowance = allowance + _for_unseen_examples(summary.minibatch_variance, distribution)
    if summary.categories is None:
        allowed = view(measured) + view(allowance)
    else:
        # A sparse summary brings no allowance of its own, so this one may be written to.
        allowed = view(allowance.scatter_add_(2, summary.categories, measured))
    of_reward, for_reward = summary.expected_reward_variance, summary.expected_reward_allowance
    plain = observed.mean.variance() if of_reward is None else view(of_reward)
    rare = TAIL_DRAWS * (reach * stretch * share) ** 2 if for_reward is None else view(for_reward)
    return allowed, plain + rare


def unseen_draw(summary: Summary, observed: Observations) -> tuple[BackendArray, ...]:
    """[B] each: the share of one more draw, how far off a reward was seen to be, and how many times
    further off that draw's may be."""
    backend, mean, reach = observed.backend, observed.mean, observed.largest_deviation()
    draws = summary.unseen_draws
    assert draws is not None
    share = backend.zeros((len(reach),)) + _LEAST_SHARE
    share += 1 / (backend.view(draws) if isinstance(draws, Tensor) else draws)
    # Where the largest reward holds most of the variance, the next may well be larger still.
    largest = reach * reach * share.clip(None, 1 / mean.rows)
    dominance = backend.xp.where(largest < mean.squares, largest / mean.squares, 1.0)
    return share, reach, 1 + MOST_STRETCH * dominance


def default_allowance(
    summary: Summary, distribution: Distribution, unseen: tuple[BackendArray, ...]
) -> Tensor:
    """[B, *E], for the `unseen_draw`."""
    share, rewards, stretch = unseen
    if (sensitivity := summary.sensitivity) is None:
        scores = distribution.unseen_score(as_tensor(share))
    else:
        scores = sensitivity * per_entry(as_tensor(share * TAIL_DRAWS**0.5), sensitivity)
    if summary.unseen_reward is not None:
        rewards = distribution.backend.view(summary.unseen_reward)
    rewards = rewards * per_entry(stretch, rewards)
    return scores.mul_(per_entry(as_tensor(rewards), scores)).square_()


def _for_unseen_examples(variance: Tensor, distribution: Distribution) -> Tensor:
    """A variable may matter only to examples that the minibatch lacks, and then shows no variance.
    So it gets a part of what all entries showed, `variance` [B], by the size of its score."""
    sizes = distribution.unseen_score(torch.ones_like(variance)).square()
    each = (variance / sizes.flatten(1).sum(1)).nan_to_num_(0.0, 0.0)
    return sizes * per_entry(_UNSEEN_EXAMPLES_SHARE * each, sizes)


@lru_cache(maxsize=256)
def student_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t. Past the table, Fisher's expansion is good to 3e-5."""
    if degrees <= len(_SMALL_SAMPLE_QUANTILES):
        return _SMALL_SAMPLE_QUANTILES[degrees - 1]
    z = NORMAL_QUANTILE
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def error_length(variance: Array, concentration: Array) -> Array:
    """A length that the whole error stays under 90% of the time.

    `variance` is the sum of the entries' variances, and `concentration` the sum of their squared
    shares of it. The squared length is then about chi-squared (Satterthwaite), whose quantile is
    Wilson and Hilferty's. Its degrees are halved, because a variable's entries move together.
    """
    spread = np.fmin(2 * concentration, 1) * (2 / 9)
    return np.sqrt(variance * (1 - spread + _NORMAL_90_PERCENT * np.sqrt(spread)) ** 3)  # type: ignore[no-any-return]


# The chance that true scopes are called false, in a whole request.
_FALSE_ALARM = 1e-3
# An entry this many standard deviations out proves nothing, but its interval allows for it.
_SUSPICIOUS = 2.5
# The same for all of a problem's entries together, which show many small omissions sooner.
_SUSPICIOUS_TOGETHER = 1.0


def checked(summary: Summary, problems: int) -> tuple[Summary, Tensor | None]:
    """Hold a gradient that was credited by terms against what its scopes left out.

    If the scopes are true, that is noise about 0. Adding it back always gives an unbiased gradient
    of the whole reward. Returns the summary to report, for a request of this many problems, and the
    entries whose interval must also cover the gradient of the whole reward.
    """
    if (left_out := summary.left_out) is None:
        return summary, None
    squares, null = left_out.change.square(), left_out.null_variance
    # Bounds on the tails of sums whose terms are not normal. The two tests share the false alarms.
    rarity, entries = math.log(2 * problems / _FALSE_ALARM), squares[0].numel()
    contradicted = (squares > 2 * (rarity + math.log(2 * entries)) * null).flatten(1).any(1)
    # Two categories of a variable may give the same entry, so only half of the entries count.
    live = (null > 0).flatten(1).sum(1)
    mean_square, degrees = (squares / null).nan_to_num(0, 0).flatten(1).sum(1) / live, live / 2
    excess = (mean_square - 1) * (degrees / 2).sqrt()
    # Laurent and Massart's bound on a chi-square, in standard deviations.
    together = excess > math.sqrt(2 * rarity) + rarity * (2 / degrees).sqrt()
    contradicted |= together & ~left_out.doubted
    restored, variance = per_entry(contradicted, squares), summary.variance
    summary = replace(
        summary,
        gradient=summary.gradient + left_out.change * restored,
        variance=None
        if variance is None
        else torch.where(restored, left_out.whole_variance, variance),
        biased=contradicted | left_out.doubted | summary.biased,
    )
    suspect = left_out.doubted | (excess > _SUSPICIOUS_TOGETHER)
    doubts = per_entry(suspect, squares) | (squares > _SUSPICIOUS**2 * null)
    return summary, doubts & ~restored


def covering_the_whole(
    summary: Summary, doubts: Tensor, allowed: Tensor, quantile: float
) -> Tensor:
    """`allowed` is the variance behind each interval. Where there are doubts, widen it to hold the
    interval of the whole reward's gradient."""
    assert summary.left_out is not None and summary.variance is not None
    allowance = (allowed - summary.variance).clamp_(min=0)
    whole = (summary.left_out.whole_variance + allowance).sqrt_()
    hull = (whole + summary.left_out.change.abs() / quantile).square_()
    return torch.where(doubts, torch.maximum(hull, allowed), allowed)
