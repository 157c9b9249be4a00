"""Independent draws from q ∝ p (c + |score|²), which is p itself at uniform logits.

At peaked logits most plain draws are the mode, whose score is nearly 0. |score|² is a sum over the
variables, so q is a mixture: draw from p, and sometimes move one variable off its mode.

The mode gets its share of the rows as a fixed number, not a random one, and the other rows are
drawn from the rest of q. The mode's probability is known, so none of it is left to chance, and
`weights` are about as good as those of plain draws.
"""

import torch
from torch import Tensor

from gradmill_engine.distributions import Bernoulli
from gradmill_engine.distributions.inverse_cdf import invert_cdf
from gradmill_engine.estimators.auto.draws import Choices, Draws
from gradmill_engine.randomness.noise import Noise

# The share of q that is p itself. No weight exceeds its inverse.
_PLAIN_SHARE = 0.2
_TINY = 1e-300


def tilted(policy: Choices, noise: Noise, rows: int, mode_rows: Tensor | None = None) -> Draws:
    tilt = Tilt(policy)
    samples = policy.sample(noise, rows)
    level, coin = noise.uniform(rows, 2)[:, 0].unbind(2)
    if mode_rows is None:
        mode_rows = (rows * tilt.mode_share).round()
    stratified = mode_rows > 0
    # Spread evenly, so that the first rows, which may be the only ones fitted, are like the rest.
    ends = (torch.arange(rows + 1, device=level.device) * mode_rows).div(
        rows, rounding_mode="floor"
    )
    at_mode = ends.diff() > 0
    rest = torch.where(stratified, tilt.rest_share, 1.0)
    plain_share = tilt.floor * torch.where(stratified, tilt.leaves_mode, 1.0) / rest
    moved = coin > plain_share
    entry = tilt.draw_move(level)
    if bool(stratified.any()):
        # A plain draw that is not the mode has a first variable that differs from it.
        leading = stratified & ~moved
        entry = torch.where(leading, tilt.draw_first_change(level), entry)
        kept_from = torch.where(at_mode, samples.shape[2], tilt.variable_of(entry) * leading)
        before = torch.arange(samples.shape[2], device=level.device) < kept_from[..., None]
        samples = torch.where(before, policy.mode[:, None].to(samples.dtype), samples)
        moved = (moved | leading) & ~at_mode
    variable = tilt.variable_of(entry)[..., None]
    value = tilt.value_of(entry).to(samples.dtype)[..., None]
    samples.scatter_(2, variable, torch.where(moved[..., None], value, samples.gather(2, variable)))
    return weigh_tilted(tilt, samples, at_mode)


def weigh_tilted(tilt: "Tilt", samples: Tensor, at_mode: Tensor) -> Draws:
    """`at_mode` [B, N] marks the rows that were set on the mode. Where a problem has any, its
    other rows are independent draws from the rest of q, and otherwise from all of q. So any union
    or subset of such rows can be weighed, if it keeps a row on the mode where there was one."""
    mode_rows = at_mode.sum(1, keepdim=True)
    drawn = samples.shape[1] - mode_rows
    density = drawn / torch.where(mode_rows > 0, tilt.rest_share, 1.0)
    own = at_mode * (tilt.mode_chance / mode_rows.clamp(min=1))
    others = ~at_mode / (density * tilt.ratio(samples))
    omitted = (~at_mode).double() / drawn
    effort = (density * tilt.rare_ratio)[:, 0]
    return Draws(samples, own, others, omitted, (own + others).square(), effort)


class Tilt:
    """q / p is `floor`, plus a term for each variable that is off its mode. Figures are [B, 1].

    An entry is a variable and one of its other categories, numbered as in a flat table.
    """

    def __init__(self, policy: Choices) -> None:
        self._policy = policy
        alternatives = self._alternatives()
        self._width, self._off_mode = alternatives.shape[2], alternatives.sum(2)
        self._at_mode = 1 - self._off_mode
        squares = alternatives.square_().sum(2)
        # |score|² at the mode, and its mean. Neither is a difference of numbers near 1.
        least = (self._off_mode.square() + squares).sum(1, keepdim=True)
        mean = (self._off_mode * (1 + self._at_mode) - squares).sum(1, keepdim=True)
        # Where a mask leaves one outcome, every score is 0 and there is nothing to tilt towards.
        moves = mean > _TINY
        self._slope = torch.where(moves, (1 - _PLAIN_SHARE) / mean, 0.0)
        self.floor = torch.where(moves, _PLAIN_SHARE + self._slope * least, 1.0)
        self.rare_ratio = 1 + self._slope
        """q / p for an outcome with one rare category, but otherwise typical."""
        self._log_at_mode = torch.log1p(-self._off_mode)
        log_mode = self._log_at_mode.sum(1, keepdim=True)
        self.mode_chance, self.leaves_mode = log_mode.exp(), -log_mode.expm1()
        self.mode_share = self.floor * self.mode_chance * moves
        self.rest_share = 1 - self.mode_share

    def ratio(self, samples: Tensor) -> Tensor:
        """[B, N]: q / p. A category adds 2 (p of the mode − its own p) to |score|²."""
        policy = self._policy
        if isinstance(policy, Bernoulli):
            lead = policy.complements - policy.probs
            gaps = (lead[:, None] @ samples.double().mT)[:, 0] - lead.clamp(max=0).sum(
                1, keepdim=True
            )
        else:
            gaps = (self._at_mode[..., None] - policy.probs.gather(2, samples.mT)).sum(1)
        return self.floor + 2 * self._slope * gaps.clamp_(min=0)

    def draw_move(self, levels: Tensor) -> Tensor:
        """Entries [B, N], in proportion to their probability times what they add to |score|²."""
        masses = self._alternatives()
        masses.mul_(masses.neg().add_(self._at_mode[..., None]).clamp_(min=0))
        return _draw_entries(masses, levels)

    def draw_first_change(self, levels: Tensor) -> Tensor:
        """Entries [B, N]: where a plain draw first differs from the mode, given that it does."""
        same_before = (self._log_at_mode.cumsum(1) - self._log_at_mode).exp_()
        return _draw_entries(self._alternatives().mul_(same_before[..., None]), levels)

    def variable_of(self, entries: Tensor) -> Tensor:
        return entries // self._width

    def value_of(self, entries: Tensor) -> Tensor:
        if isinstance(self._policy, Bernoulli):
            return 1 - self._policy.mode.gather(1, entries)
        return entries % self._width

    def _alternatives(self) -> Tensor:
        """A new table [B, D, categories or 1] of the probabilities, without the mode's."""
        policy = self._policy
        if isinstance(policy, Bernoulli):
            return torch.minimum(policy.probs, policy.complements)[..., None]
        return policy.probs.scatter(2, policy.mode[..., None], 0.0)


def _draw_entries(masses: Tensor, levels: Tensor) -> Tensor:
    """A problem with no mass gets some entry, which its rows never use."""
    masses = masses.flatten(1)[:, None]
    totals = masses.sum(2, keepdim=True)
    masses[..., :1] += totals == 0
    return invert_cdf(masses.div_(totals + (totals == 0)), levels[..., None])[..., 0]
