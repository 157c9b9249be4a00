"""Chosen rows, described by the same few weights however they were chosen, and their estimate."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import Backend, BackendArray, as_tensor, backend_for, dot_rows
from gradmill_engine.diagnostics.intervals import MOST_STRETCH
from gradmill_engine.distributions.base import MOST_RARE_DRAWS, TAIL_DRAWS, per_entry
from gradmill_engine.interface import Rows, Summary
from gradmill_engine.surrogates.fit import Fit

# The names under which an ask stores the fields after `samples`.
_MEMO_KEYS = ("own", "others", "omitted", "risk", "effort")
# A few large errors make up most of an entry's variance, so it is known far less well than the
# number of rows suggests. Student's t gets at most this many degrees of freedom.
MOST_DEGREES = 12
# The covariance between rows is estimated from the pairs that this many of them are in.
_PAIRED_ROWS = 16


class WeightedSample(NamedTuple):
    """With h the surrogate and e_i the error at row i of the surrogate fitted without that row,

        gradient = ∇E[h] + Σ_i (exact_mass_i (f_i − h(x_i)) + sampled_weight_i e_i) score(x_i).

    All but `samples` and `effective_draws` are [B, N].
    """

    samples: Tensor
    """[B, N, D]: as the distribution has them, or in uint8."""
    exact_mass: Tensor
    """The probability that a row accounts for exactly."""
    sampled_weight: Tensor
    """The probability of undrawn outcomes that a row stands in for."""
    omitted: Tensor
    """h is the average, with these weights, of the fits that each leave out one row."""
    variance_weight: Tensor
    """The variance that a row adds for each unit of (e score)²."""
    effective_draws: Tensor
    """[B]: a rare outcome of probability p appears `effective_draws` x p times, on average."""

    @classmethod
    def of(cls, rows: Rows) -> "WeightedSample":
        samples = rows.samples
        assert samples is not None
        if rows.memo:
            return cls(samples, *(rows.memo[key] for key in _MEMO_KEYS))
        # Plain draws weigh the same, so they need no memo.
        share = samples.new_full(samples.shape[:2], 1 / samples.shape[1], dtype=torch.float64)
        return cls(samples, 0 * share, share, share, share.square(), 1 / share[:, 0])

    def omitted_among(self, fitted: int) -> Tensor:
        """[B, fitted]: `omitted`, for a surrogate that is fitted to the first rows only.

        Independent rows keep their proportions, and a race leaves out the last that is fitted.
        """
        if fitted >= self.omitted.shape[1]:
            return self.omitted
        omitted = self.omitted[:, :fitted].clone()
        omitted[:, -1] += omitted.sum(1) == 0
        return omitted / omitted.sum(1, keepdim=True)


def as_rows(draws: WeightedSample, *, distinct: bool, replicates: int = 1) -> Rows:
    """`distinct` is for a race, whose spare rows go unevaluated once it runs out of outcomes.

    The rows' weights sum to 1 and give E[f] without bias, for any f. They are the gradient's
    formula with 1 for the score and the other rows' mean for h. Plain importance weights do not
    sum to 1, so a reward's offset would become noise.
    """
    backend = backend_for(draws.samples.device)
    exact, sampled, omitted = map(backend.view, draws[1:4])
    unaccounted, of_others = 1 - exact.sum(1)[:, None], sampled.sum(1)[:, None] - sampled
    weights = exact + sampled + (unaccounted * (1 - omitted) - of_others) / (exact.shape[1] - 1)
    live, memo = None, dict(zip(_MEMO_KEYS, draws[1:], strict=True))
    if distinct:
        complete = (sampled == 0).all(1)[:, None]
        weights = backend.xp.where(complete, exact, weights)
        live = as_tensor(~complete | (exact > 0))
    weights /= replicates
    return Rows(draws.samples, as_tensor(weights), live=live, memo=memo, distinct=distinct)


def summarise(
    draws: WeightedSample,
    rewards: Tensor,
    fit: Fit,
    *,
    independent: bool,
    paired: bool,
    remembered: bool,
    also_seen: Tensor | None = None,
) -> Summary:
    """The estimate and its error bars.

    `paired` adds the covariance of rows that predict each other. `remembered` says that the
    surrogate rests on earlier rows whose reward may have changed since. `also_seen` are the
    rewards of earlier rows that are certain.
    """
    backend = fit.design.backend
    xp, view = backend.xp, backend.view
    exact_mass, sampled_weight, omitted, variance_weight, effective_draws = map(view, draws[1:])
    held_out = view(fit.held_out)
    sampled = sampled_weight * held_out
    kinds = [exact_mass * view(fit.residuals) + sampled, variance_weight * held_out * held_out]
    weights = xp.stack([*kinds, backend.full(exact_mass.shape, 1.0)] if remembered else kinds, 1)
    sums = weights.sum(2)
    expected = view(fit.expectation.value) + sums[:, 0]
    # A close fit proves nothing about outcomes that were never drawn. One of them may miss it by as
    # much as any reward strays from the mean.
    seen = rewards if also_seen is None else torch.cat([rewards, also_seen], 1)
    largest, stretch = _largest(view(seen) - expected[:, None], backend)
    # No other row predicts anything about the categories of a lone variable, however likely.
    lone = fit.design.variables == 1
    one_draw = largest * (stretch * MOST_RARE_DRAWS if lone else 1) / effective_draws

    gradient = view(fit.expectation.gradient)
    variance, allowance = backend.empty(gradient.shape), backend.empty(gradient.shape)
    drawn = backend.astype((omitted > 0).sum(1), "float64") if independent else None
    total, total_risk = per_entry(sums[:, 0], gradient), per_entry(sums[:, 1], gradient)
    for part, sign, chance, totals in fit.design.events(weights):
        correction, otherwise = totals[:, 0] - chance * total, 1 - chance
        spread = (otherwise - chance) * totals[:, 1] + chance * chance * total_risk
        variance[:, part] = _about_the_mean(spread, correction, drawn)
        gradient[:, part] += correction * sign
        whole = otherwise * chance * per_entry(largest * stretch, chance)
        unseen = xp.minimum(whole, per_entry(one_draw, chance))
        if remembered:
            # No new row shows this entry, so even its sign may be out of date.
            unseen = xp.maximum(unseen, abs(gradient[:, part]) * (totals[:, 2] == 0))
        allowance[:, part] = unseen * unseen
    if paired:
        rows_variance = variance.reshape(len(variance), -1).sum(1)
        # That sum is noisy and may be negative, so it is not trusted to take off more than half.
        growth = backend.finite_or(covariance_of_pairs(sampled_weight, fit) / rows_variance, 0.0)
        variance *= per_entry(1 + growth.clip(-0.5, None), variance)
    # The probability that one more draw might have stood for.
    largest_weight = xp.maximum(xp.sqrt(xp.amax(variance_weight, 1)), 1 / effective_draws)
    return Summary(
        as_tensor(gradient),
        as_tensor(variance),
        min(rewards.shape[1] - 1, MOST_DEGREES),
        unseen_draws=draws.effective_draws,
        allowance=as_tensor(allowance),
        expected_reward=as_tensor(expected),
        expected_reward_variance=as_tensor(_about_the_mean(sums[:, 1], sampled.sum(1), drawn)),
        expected_reward_allowance=as_tensor((largest * largest_weight) ** 2 * TAIL_DRAWS),
    )


def _largest(deviations: BackendArray, backend: Backend) -> tuple[BackendArray, BackendArray]:
    """[B] each: the largest deviation, and how many times larger that of a rare category may be.
    Where the largest holds most of the variance, the next may well be larger still."""
    largest = backend.xp.amax(abs(deviations), 1)
    shares = deviations / largest[:, None]
    return largest, 1 + backend.finite_or(MOST_STRETCH / dot_rows(shares, shares), 0.0)


def _about_the_mean(
    squares: BackendArray, total: BackendArray, count: BackendArray | None
) -> BackendArray:
    """Independent terms, `count` [B] of them, vary about their mean. A race's vary about 0."""
    if count is not None:
        count = per_entry(count, squares)
        squares = (squares * count - total * total) * (1 / (count - 1).clip(1, None))
    return squares.clip(0, None)


def covariance_of_pairs(sampled_weight: BackendArray, fit: Fit) -> BackendArray:
    """[B]: Σ_{i≠j} w_i w_j Δ_ij Δ_ji score_i · score_j, for sampled weights w and `Blend`'s Δ.

    Two rows that alone show some effect predict each other, so both have no error, although the
    effect was nearly missed. Where the surrogate fits closely, that is half of the variance.
    """
    backend, leverage = fit.design.backend, fit.blend.leverage()
    fitted = leverage.shape[1]
    sampled_weight = sampled_weight[:, :fitted]
    # Rows i are a systematic sample, which favours those that can add the most.
    priority = (sampled_weight * leverage) ** 2
    ends = priority.cumsum(1)
    spacing = ends[:, -1:] / _PAIRED_ROWS
    marks = (backend.arange(_PAIRED_ROWS, dtype="float64") + 0.5) * spacing
    rows = (ends[:, None, :-1] < marks[..., None]).sum(2)
    stands_for = spacing * backend.pick(sampled_weight / priority, rows)
    scores = fit.design.take(slice(fitted)).score_products(rows)
    terms = (fit.blend.mutual_dependence(rows) * scores) @ sampled_weight[..., None]
    return dot_rows(terms, stands_for) * fit.scale[:, 0] ** 2
