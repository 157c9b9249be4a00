"""Independent draws from q ∝ p (c + |score|²), which is p itself at uniform logits.

At peaked logits most plain draws are the mode, whose score is nearly 0. |score|² is a sum over the
variables, so q is a mixture: draw from p, and sometimes move one variable off its mode.

The mode gets its share of the rows as a fixed number, not a random one, and the other rows are
drawn from the rest of q. The mode's probability is known, so none of it is left to chance, and
`weights` are about as good as those of plain draws.
"""

from functools import cached_property

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import TINY, BackendArray, as_tensor, dot_rows
from gradmill_engine.distributions import Bernoulli, Choices
from gradmill_engine.distributions.inverse_cdf import invert_cdf
from gradmill_engine.estimators.auto.weighted_sample import WeightedSample
from gradmill_engine.randomness import Noise

# The share of q that is p itself. No weight exceeds its inverse.
_PLAIN_SHARE = 0.2


def tilted(
    policy: Choices, noise: Noise, rows: int, mode_rows: BackendArray | None = None
) -> WeightedSample:
    tilt, backend, xp = Tilt(policy), policy.backend, policy.backend.xp
    samples = policy.sample_compactly(noise, rows)
    uniforms = backend.view(noise.uniform(rows, 2))
    level, coin = uniforms[:, 0, :, 0], uniforms[:, 0, :, 1]
    if mode_rows is None:
        mode_rows = (rows * tilt.mode_share).round()
    stratified, at_mode = mode_rows > 0, backend.zeros(level.shape, "bool")
    moved, entry = coin > tilt.floor, tilt.draw_move(level)
    if stratified.any():
        # Spread evenly, so that the first rows, which may be the only ones fitted, are typical.
        ends = backend.arange(rows + 1) * backend.astype(mode_rows, "int64") // rows
        at_mode = ends[:, 1:] > ends[:, :-1]
        moved = xp.where(stratified, coin > tilt.floor * tilt.leaves_mode / tilt.rest_share, moved)
        # A plain draw that is not the mode has a first variable that differs from it.
        leading = stratified & ~moved
        entry = xp.where(leading, tilt.draw_first_change(level), entry)
        kept_from = xp.where(at_mode, samples.shape[2], tilt.variable_of(entry) * leading)
        before = backend.arange(samples.shape[2]) < kept_from[..., None]
        samples = torch.where(as_tensor(before), tilt.mode[:, None], samples)
        moved = (moved | leading) & ~at_mode
    values = backend.view(samples)
    places = backend.places(entry)[0], backend.arange(rows), tilt.variable_of(entry)
    values[places] = xp.where(moved, tilt.value_of(entry), values[places])
    return _weigh(tilt, samples, at_mode)


def continue_tilted(
    policy: Choices, noise: Noise, earlier: WeightedSample, total: int
) -> WeightedSample:
    """The new rows come from the same stratum: all outcomes, or all but the mode."""
    tilt, backend = Tilt(policy), policy.backend
    at_mode = backend.view(earlier.exact_mass) > 0
    before = at_mode.sum(1)[:, None]
    mode_rows = ((total * tilt.mode_share).round() - before).clip(1, None) * (before > 0)
    later = tilted(policy, noise, total - at_mode.shape[1], mode_rows)
    samples = torch.cat([earlier.samples.to(later.samples.dtype), later.samples], 1)
    at_mode = backend.xp.concatenate([at_mode, backend.view(later.exact_mass) > 0], 1)
    return _weigh(tilt, samples, at_mode)


def _weigh(tilt: "Tilt", samples: Tensor, at_mode: BackendArray) -> WeightedSample:
    """`at_mode` [B, N] marks the rows that were set on the mode. Where a problem has any, its
    other rows are independent draws from the rest of q, and otherwise from all of q. So any union
    or subset of such rows can be weighed, if it keeps a row on the mode where there was one."""
    backend = tilt.backend
    is_set = backend.astype(at_mode, "float64")
    is_drawn, mode_rows = 1 - is_set, is_set.sum(1)[:, None]
    drawn = samples.shape[1] - mode_rows
    density = drawn / backend.xp.where(mode_rows > 0, tilt.rest_share, 1.0)
    exact = is_set * (tilt.mode_chance / mode_rows.clip(1, None))
    sampled = is_drawn / (density * tilt.ratio(samples))
    effective_draws = (density * tilt.rare_ratio)[:, 0]
    figures = exact, sampled, is_drawn / drawn, (exact + sampled) ** 2, effective_draws
    return WeightedSample(samples, *map(as_tensor, figures))


class Tilt:
    """q / p is `floor`, plus a term for each variable that is off its mode. Figures are [B, 1].

    An entry is a variable and one of its other categories, numbered as in a flat table.
    """

    def __init__(self, policy: Choices) -> None:
        self._policy, self.backend, xp = policy, policy.backend, policy.backend.xp
        self.mode = policy.mode_byte if isinstance(policy, Bernoulli) else policy.mode
        """[B, D], in the dtype of the draws."""
        alternatives = self._alternatives
        self._width = alternatives.shape[2]
        self._off_mode = alternatives.sum(2) if self._width > 1 else alternatives[..., 0]
        self._at_mode = 1 - self._off_mode
        squares = dot_rows(alternatives, alternatives)
        off_squares = dot_rows(self._off_mode, self._off_mode)
        # |score|² at the mode, and its mean. Neither is a difference of numbers near 1.
        least = (off_squares + squares)[:, None]
        mean = 2 * self._off_mode.sum(1)[:, None] - least
        # Where a mask leaves one outcome, every score is 0 and there is nothing to tilt towards.
        moves = mean > TINY
        self._slope = xp.where(moves, (1 - _PLAIN_SHARE) / mean, 0.0)
        self.floor = xp.where(moves, _PLAIN_SHARE + self._slope * least, 1.0)
        self.rare_ratio = 1 + self._slope
        """q / p for an outcome with one rare category, but otherwise typical."""
        self._at_mode_so_far = self._at_mode.cumprod(1)
        self.mode_chance = self._at_mode_so_far[:, -1:]
        self.mode_share = self.floor * self.mode_chance * moves
        self.rest_share = 1 - self.mode_share

    @property
    def leaves_mode(self) -> BackendArray:
        """1 − `mode_chance`, as a sum that keeps its digits."""
        return dot_rows(self._at_mode_before, self._off_mode)[:, None]

    def ratio(self, samples: Tensor) -> BackendArray:
        """[B, N]: q / p. A category adds 2 (p of the mode − its own p) to |score|²."""
        policy, backend = self._policy, self.backend
        if isinstance(policy, Bernoulli):
            # No term is negative, so float32 is good to its last digits.
            flips = backend.view((samples ^ self.mode[:, None]).float())
            leads = backend.astype(self._at_mode - self._off_mode, "float32")
            gaps = (flips @ leads[..., None])[..., 0]
        else:
            drawn = backend.view(policy.probs.gather(2, samples.mT))
            gaps = (self._at_mode.sum(1)[:, None] - drawn.sum(1)).clip(0, None)
        return self.floor + 2 * self._slope * gaps

    def draw_move(self, levels: BackendArray) -> BackendArray:
        """Entries [B, N], in proportion to their probability times what they add to |score|²."""
        masses = as_tensor(self._at_mode[..., None] - self._alternatives).clamp_(min=0)
        return self._draw_entries(self.backend.view(masses), levels)

    def draw_first_change(self, levels: BackendArray) -> BackendArray:
        """Entries [B, N]: where a plain draw first differs from the mode, given that it does."""
        factors = self.backend.empty(self._alternatives.shape)
        factors[...] = self._at_mode_before[..., None]
        return self._draw_entries(factors, levels)

    def variable_of(self, entries: BackendArray) -> BackendArray:
        return entries // self._width

    def value_of(self, entries: BackendArray) -> BackendArray:
        if isinstance(self._policy, Bernoulli):
            return 1 - self.backend.pick(self.backend.view(self.mode), entries)
        return entries % self._width

    @cached_property
    def _alternatives(self) -> BackendArray:
        """[B, D, categories or 1]: the probabilities, without the mode's."""
        policy = self._policy
        if isinstance(policy, Bernoulli):
            return self.backend.view(policy.rare)[..., None]
        return self.backend.view(policy.probs.scatter(2, policy.mode[..., None], 0.0))

    @cached_property
    def _at_mode_before(self) -> BackendArray:
        """[B, D]: the chance that all earlier variables are at their modes."""
        first = self.backend.full((len(self._at_mode), 1), 1.0)
        return self.backend.xp.concatenate([first, self._at_mode_so_far[:, :-1]], 1)

    def _draw_entries(self, factors: BackendArray, levels: BackendArray) -> BackendArray:
        """In proportion to their probabilities times `factors`, which is overwritten. A problem
        with no mass gets some entry, which its rows never use."""
        factors *= self._alternatives
        masses = factors.reshape(len(factors), 1, -1)
        totals = masses.sum(2)[..., None]
        masses[..., :1] += totals == 0
        masses /= totals + (totals == 0)
        entries = invert_cdf(as_tensor(masses), as_tensor(levels[..., None]))
        return self.backend.view(entries)[..., 0]
