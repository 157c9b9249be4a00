"""Subsets of exactly k items, with probability in proportion to exp(the sum of their logits).

This is the conditional Bernoulli distribution (Chen and Liu 1997). Its normaliser is an elementary
symmetric polynomial, and everything here is read from two tables of them: for each position in the
list of items and each j, the log of the total mass of all ways to pick j items before that
position, and from that position on. Each row of a table is one cumulative sum of positive terms,
so nothing cancels, and tiny probabilities keep their digits.

The items are sorted, likeliest pick first. When k is over half of them, the picks are the items
that are left out, so the tables have min(k, K - k) rows or so.
"""

from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions.base import Outcomes, Quantity, per_row
from gradmill_engine.distributions.bernoulli import Bits
from gradmill_engine.randomness import Noise
from gradmill_protocol.work.layout import NEGLIGIBLE_GAP

# No item further than this from the boundary changes a float64 probability.
_FARTHEST = 800.0


class Subset(Bits):
    @cached_property
    def logits(self) -> Tensor:
        """[B, K], shifted so that the likeliest subset is the items above 0, and always finite."""
        return self._by_item(self._sign * self._pick_logits)

    @cached_property
    def mode(self) -> Tensor:
        first = torch.arange(self._picks, device=self.device)
        return self._as_samples(first.expand(self.problems, 1, -1))[:, 0]

    @cached_property
    def probs(self) -> Tensor:
        """Each item's chance of being in the subset."""
        return self._by_item(self._chances[self._sign < 0])

    @cached_property
    def complements(self) -> Tensor:
        return self._by_item(self._chances[self._sign > 0])

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        """With j picks to make from position i on, the next lies at t or later with a chance of
        after[j, t] / after[j, i]. So each pick inverts a CDF."""
        waits = noise.exponential(rows, self._picks).flatten(1, 2)
        start, positions = torch.zeros_like(waits[..., 0], dtype=torch.int64), []
        for done in range(self._picks):
            falling = -self._after[:, self._picks - done]
            level = falling.gather(1, start) + waits[..., done]
            start = torch.searchsorted(falling, level, right=True).maximum(start + 1)
            positions.append(start - 1)
        return self._as_samples(torch.stack(positions, -1))

    def branches(self, position: int, picked: Tensor) -> Tensor:
        """[B, N, 2]: the log chances of passing over and of picking the item at `position` of the
        K + 1 in sorted order, after `picked` [B, N] of those before it."""
        left = (self._picks - picked).clamp_(min=0)
        here, beyond = self._after[:, :, position], self._after[:, :, position + 1]
        margin, logit = self._margins[:, position, None], self._pick_logits[:, position, None]
        passing = beyond.masked_fill(margin >= NEGLIGIBLE_GAP, -torch.inf)
        picking = pad(beyond[:, :-1] + logit, (1, 0), value=-torch.inf)
        picking.masked_fill_(margin <= -NEGLIGIBLE_GAP, -torch.inf)
        chances = torch.stack([(each - here).gather(1, left) for each in (passing, picking)], 2)
        # Where too few items are left, both are 0 / 0.
        return chances.masked_fill_(chances.isnan(), -torch.inf)

    def from_branches(self, taken: Tensor) -> Tensor:
        """From the `branches` taken [B, N, K + 1], to samples."""
        chosen = (taken if self._sign > 0 else 1 - taken).double()
        order = self._sorted.indices[:, None].expand_as(taken)
        return torch.empty_like(chosen).scatter_(2, order, chosen)[..., :-1].contiguous()

    def log_prob(self, samples: Tensor) -> Tensor:
        axes = samples.ndim - 2
        changes = (samples - per_row(self.mode, axes)) * per_row(self.logits, axes)
        return changes.sum(-1) + per_row(self._log_prob_of_mode, axes)

    def entropy(self) -> Quantity:
        return Quantity(-self._mean_log_prob(self), -self.covariance_with(self.logits))

    def kl(self, reference: Self) -> Quantity:
        value = self._mean_log_prob(self) - self._mean_log_prob(reference)
        return Quantity(value, self.covariance_with(self.logits - reference.logits))

    def covariance_with(self, values: Tensor) -> Tensor:
        """[B, K]: the gradient of the expected sum of `values` [B, K] over the subset's items."""
        picked, passed = self._chances
        uncertain = picked * passed
        values = self._sign * pad(values, (0, 1)).gather(1, self._sorted.indices)
        # Every subset has as many items, so a shift changes nothing; it lets logarithms be taken.
        values = values.masked_fill(uncertain == 0, 0.0)
        values = values - values.amin(1, keepdim=True)
        after = _mean_sums(self._pick_logits, values, self._after)
        flipped = (each.flip(-1) for each in (self._pick_logits, values, self._before))
        before = _mean_sums(*flipped).flip(-1)

        def mean_of_others(count: int) -> Tensor:
            shares = _around(self._before, self._after, count).softmax(1)
            return shares.mul_(_around(before, after, count)).sum(1)

        gain = values + mean_of_others(self._picks - 1) - mean_of_others(self._picks)
        return self._by_item(self._sign * uncertain * gain)

    @cached_property
    def count(self) -> Tensor:
        """[B]: how many subsets there are, as a float, which does not wrap around."""
        forced, free = self._forced_and_free
        return self._binomials[self._picks - forced[:, 0], free[:, 0]]

    @cached_property
    def support(self) -> Tensor:
        return self.count.long()

    def outcomes(self, numbers: Tensor) -> Outcomes:
        """By the combinatorial number system: a number is Σ_j C(c_j, j), with c_j the j-th pick."""
        forced, _ = self._forced_and_free
        left, positions = numbers.double(), []
        for pick in range(self._picks, 0, -1):
            ways = self._binomials[(pick - forced[:, 0]).clamp_(min=0)]
            free_pick = (torch.searchsorted(ways, left, right=True) - 1).clamp_(min=0)
            left = left - ways.gather(1, free_pick)
            positions.append(torch.where(pick > forced, forced + free_pick, pick - 1))
        samples = self._as_samples(torch.stack(positions, -1))
        return Outcomes(samples, self.log_prob(samples).exp_())

    @cached_property
    def _picks(self) -> int:
        return self.layout.subset_picks

    @cached_property
    def _sign(self) -> int:
        """-1 when the picks are the items that are left out."""
        return 1 if self._picks == self.layout.k else -1

    @cached_property
    def _sorted(self) -> torch.return_types.sort:
        # One more item, which is forbidden, leaves something out even when k is all of them.
        padded = pad(self._given.double(), (0, 1), value=-torch.inf)
        return (self._sign * padded).sort(dim=1, descending=True, stable=True)

    @cached_property
    def _margins(self) -> Tensor:
        """[B, K + 1]: how far each item is ahead of, or behind, the nearest on the other side of
        the likeliest subset's boundary."""
        ordered, picks = self._sorted.values, self._picks
        ahead = ordered[:, :picks] - ordered[:, picks, None]
        behind = ordered[:, picks:] - ordered[:, picks - 1, None]
        return torch.cat([ahead, behind], 1) / self._temperature

    @cached_property
    def _pick_logits(self) -> Tensor:
        """[B, K + 1], sorted, with the boundary at 0."""
        margins = self._margins.clamp(-2 * _FARTHEST, 2 * _FARTHEST)
        half_gap = margins[:, self._picks - 1, None] / 2
        margins[:, : self._picks] -= half_gap
        margins[:, self._picks :] += half_gap
        return margins.clamp_(-_FARTHEST, _FARTHEST)

    @cached_property
    def _forced_and_free(self) -> tuple[Tensor, Tensor]:
        """[B, 1] each: how many items are always picked, and how many after them may be."""
        forced = (self._margins >= NEGLIGIBLE_GAP).sum(1, keepdim=True)
        return forced, (self._margins > -NEGLIGIBLE_GAP).sum(1, keepdim=True) - forced

    @cached_property
    def _binomials(self) -> Tensor:
        """C(n, j) at [j, n]. Those that an enumeration reads are small, and so exact."""
        rows = [self._pick_logits.new_ones(self._pick_logits.shape[1] + 1)]
        for _ in range(self._picks):
            rows.append(pad(rows[-1][:-1].cumsum(0), (1, 0)))
        return torch.stack(rows)

    @cached_property
    def _after(self) -> Tensor:
        return _log_masses(self._pick_logits, self._picks)

    @cached_property
    def _before(self) -> Tensor:
        return _log_masses(self._pick_logits.flip(1), self._picks).flip(2)

    @cached_property
    def _log_prob_of_mode(self) -> Tensor:
        return (self._pick_logits[:, : self._picks].sum(1) - self._after[:, -1, 0]).clamp_(max=0)

    @cached_property
    def _chances(self) -> tuple[Tensor, Tensor]:
        """[B, K + 1] each, in sorted order: of being picked, and of being passed over."""
        picked = _around(self._before, self._after, self._picks - 1).logsumexp(1)
        passed = _around(self._before, self._after, self._picks).logsumexp(1)
        odds = self._pick_logits + picked - passed
        odds = torch.where(self._margins.abs() < NEGLIGIBLE_GAP, odds, self._margins * torch.inf)
        return odds.sigmoid(), (-odds).sigmoid()

    def _mean_log_prob(self, other: Self) -> Tensor:
        """[B]: the mean log-probability that `other` gives to samples of this distribution."""
        changes = torch.where(other.mode > 0, -self.complements, self.probs)
        return other._log_prob_of_mode + (other.logits * changes).sum(1)

    def _by_item(self, ordered: Tensor) -> Tensor:
        return torch.empty_like(ordered).scatter_(1, self._sorted.indices, ordered)[:, :-1]

    def _as_samples(self, positions: Tensor) -> Tensor:
        """From picks [B, N, picks] in sorted order, to [B, N, K] of 0 and 1."""
        items = self._sorted.indices.gather(1, positions.flatten(1)).view(positions.shape)
        shape, picked = (*positions.shape[:2], self._sorted.indices.shape[1]), float(self._sign > 0)
        samples = self._pick_logits.new_full(shape, 1 - picked).scatter_(2, items, picked)
        return samples[..., :-1].contiguous()


def _log_masses(logits: Tensor, picks: int) -> Tensor:
    """[B, picks + 1, K + 1]: at [j, t], the log mass of all ways to pick j items from t on."""
    rows = [logits.new_zeros(len(logits), logits.shape[1] + 1)]
    for _ in range(picks):
        rows.append(_log_sums_from(logits + rows[-1][:, 1:]))
    return torch.stack(rows, 1)


def _mean_sums(logits: Tensor, values: Tensor, log_masses: Tensor) -> Tensor:
    """Beside `log_masses`: the mean sum of `values`, none negative, over those picks."""
    means = [torch.zeros_like(log_masses[:, 0])]
    for count in range(1, log_masses.shape[1]):
        first_pick = logits + log_masses[:, count - 1, 1:] + (values + means[-1][:, 1:]).log()
        # Where too few items are left, this is 0 / 0, and nothing reads it.
        means.append((_log_sums_from(first_pick) - log_masses[:, count]).exp_().nan_to_num_(0.0))
    return torch.stack(means, 1)


def _log_sums_from(terms: Tensor) -> Tensor:
    return pad(terms.flip(1).logcumsumexp(1).flip(1), (0, 1), value=-torch.inf)


def _around(before: Tensor, after: Tensor, count: int) -> Tensor:
    """[B, count + 1, K]: for each item, every split of `count` picks between its two sides."""
    return before[:, : count + 1, :-1] + after[:, : count + 1, 1:].flip(1)
