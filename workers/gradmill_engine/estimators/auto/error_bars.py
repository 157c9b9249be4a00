"""The estimate and its error bars, from the draws and their surrogate."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from gradmill_engine.diagnostics.intervals import MOST_STRETCH
from gradmill_engine.distributions.base import MOST_RARE_DRAWS, TAIL_DRAWS, per_entry
from gradmill_engine.estimators.auto.draws import Draws
from gradmill_engine.interface import Summary
from gradmill_engine.surrogates.fit import Fit

# A few large errors make up most of an entry's variance, so it is known far less well than the
# number of rows suggests. Student's t gets at most this many degrees of freedom.
MOST_DEGREES = 12
# The covariance between rows is estimated from the pairs that this many of them are in.
_PAIRED_ROWS = 16


def summarise(
    draws: Draws,
    rewards: Tensor,
    fit: Fit,
    *,
    independent: bool,
    paired: bool,
    remembered: bool,
    also_seen: Tensor | None = None,
) -> Summary:
    """`paired` adds the covariance of rows that predict each other. `remembered` says that the
    surrogate rests on earlier rows whose reward may have changed since. `also_seen` are the
    rewards of earlier rows that are certain."""
    sampled = draws.others * fit.held_out
    corrections = draws.own * fit.residuals + sampled
    risks = draws.risk * fit.held_out.square()
    expected = fit.expectation.value + corrections.sum(1)
    # A close fit proves nothing about outcomes that were never drawn. One of them may miss it by as
    # much as any reward strays from the mean.
    seen = rewards if also_seen is None else torch.cat([rewards, also_seen], 1)
    reach, stretch = reach_of(seen - expected[:, None])
    # No other row predicts anything about the categories of a lone variable, however likely.
    lone = fit.design.variables == 1
    one_draw = reach * (stretch * MOST_RARE_DRAWS if lone else 1) / draws.effort
    weights = torch.stack([corrections, risks, *([torch.ones_like(risks)] * remembered)], 1)

    gradient = fit.expectation.gradient
    variance, allowance = torch.empty_like(gradient), torch.empty_like(gradient)
    drawn = (draws.omitted > 0).sum(1).double() if independent else None
    total, total_risk = (per_entry(each, gradient) for each in weights.sum(2).unbind(1)[:2])
    for part, sign, chance, totals in fit.design.events(weights):
        correction = torch.addcmul(totals[:, 0], chance, total, value=-1).mul_(sign)
        spread = (1 - 2 * chance).mul_(totals[:, 1]).addcmul_(chance.square(), total_risk)
        variance[:, part] = _about_the_mean(spread, correction, drawn)
        gradient[:, part] += correction
        whole = (1 - chance).mul_(chance).mul_(per_entry(reach * stretch, chance))
        unseen = torch.minimum(whole, per_entry(one_draw, chance))
        if remembered:
            # No row of this request vouches for such an entry, so even its sign may be out of date.
            unseen = torch.maximum(unseen, gradient[:, part].abs() * (totals[:, 2] == 0))
        torch.square(unseen, out=allowance[:, part])
    if paired:
        rows_variance = variance.flatten(1).sum(1)
        # That sum is noisy and may be negative, so it is not trusted to take off more than half.
        growth = (_covariance_of_pairs(draws, fit) / rows_variance).nan_to_num_(0.0, 0.0, 0.0)
        variance *= per_entry(1 + growth.clamp_(min=-0.5), variance)
    return Summary(
        gradient,
        variance,
        min(rewards.shape[1] - 1, MOST_DEGREES),
        unseen_draws=draws.effort,
        allowance=allowance,
        expected_reward=expected,
        expected_reward_variance=_about_the_mean(risks.sum(1), sampled.sum(1), drawn),
        expected_reward_allowance=(reach * _largest_weight(draws)).square() * TAIL_DRAWS,
    )


def reach_of(deviations: Tensor) -> tuple[Tensor, Tensor]:
    """[B] each: the largest deviation, and how many times larger that of a rare category may be.
    Where the largest holds most of the variance, the next may well be larger still."""
    largest = deviations.abs().amax(1)
    dominance = 1 / (deviations / largest[:, None]).square_().sum(1)
    return largest, 1 + MOST_STRETCH * dominance.nan_to_num_(0.0)


def _about_the_mean(squares: Tensor, total: Tensor, count: Tensor | None) -> Tensor:
    """Independent terms, `count` [B] of them, vary about their mean. A race's vary about 0."""
    if count is not None:
        count = per_entry(count, squares)
        squares = torch.addcmul(squares * count, total, total, value=-1).div_(
            (count - 1).clamp_(min=1)
        )
    return squares.clamp_(min=0)


def _largest_weight(draws: Draws) -> Tensor:
    """[B]: the probability that one more draw might have stood for."""
    return torch.maximum(draws.risk.amax(1).sqrt(), 1 / draws.effort)


def _covariance_of_pairs(draws: Draws, fit: Fit) -> Tensor:
    """[B]: Σ_{i≠j} others_i others_j Δ_ij Δ_ji score_i · score_j, with Δ as in `Blend`.

    Two rows that alone show some effect predict each other, so both have no error, although the
    effect was nearly missed. Where the surrogate fits closely, that is half of the variance.
    """
    leverage = fit.blend.leverage()
    fitted = leverage.shape[1]
    others = draws.others[:, :fitted]
    # Rows i are a systematic sample, which favours those that can add the most.
    priority = (others * leverage).square_()
    ends = priority.cumsum(1)
    spacing = ends[:, -1:] / _PAIRED_ROWS
    marks = (torch.arange(_PAIRED_ROWS, device=ends.device) + 0.5) * spacing
    rows = torch.searchsorted(ends, marks).clamp_(max=fitted - 1)
    stands_for = spacing / priority.gather(1, rows) * others.gather(1, rows)
    scores = fit.design.take(rows).score_products(fit.design.take(slice(fitted)))
    terms = fit.blend.mutual_dependence(rows).mul_(scores).mul_(others[:, None]).sum(2)
    return (terms * stands_for).sum(1) * fit.scale[:, 0].square()


@dataclass(slots=True)
class Replicates:
    """The sums over a problem's replicates, each of which has a surrogate of its own."""

    total: Summary
    count: int = 1

    def merge(self, later: Self) -> Self:
        sums = {name: getattr(self.total, name) + getattr(later.total, name) for name in _POWERS}
        total = replace(self.total, exact=self.total.exact & later.total.exact, **sums)
        return type(self)(total, self.count + later.count)

    def summarise(self) -> Summary:
        figures = {name: getattr(self.total, name) / self.count**n for name, n in _POWERS.items()}
        return replace(self.total, **figures)


# The power of the count by which each sum is divided. An allowance is for one draw among them all.
_POWERS = {
    "gradient": 1,
    "variance": 2,
    "unseen_draws": 0,
    "allowance": 3,
    "expected_reward": 1,
    "expected_reward_variance": 2,
    "expected_reward_allowance": 3,
}
