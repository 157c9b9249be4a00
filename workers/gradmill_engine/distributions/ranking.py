"""Plackett-Luce rankings: each of k places goes to a remaining item, by a softmax over those."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions.base import TAIL_DRAWS, Distribution, Outcomes, per_row
from gradmill_engine.randomness import Noise
from gradmill_protocol.work.layout import NEGLIGIBLE_GAP

# No gap wider than this changes a float64 probability.
_WIDEST_GAP = 800.0


class Ranking(Distribution):
    @cached_property
    def logits(self) -> Tensor:
        """[B, K], with the largest at 0 and wide gaps narrowed. Items far behind the best still
        compete for later places, and beside a logit of -1e30 their noise would round away."""
        ordered, order = self._sorted
        gaps = (ordered.diff(dim=1) / self._temperature).clamp_(min=-_WIDEST_GAP)
        narrowed = pad(gaps.cumsum(1), (1, 0)).masked_fill_(ordered == -torch.inf, -torch.inf)
        return torch.empty_like(narrowed).scatter_(1, order, narrowed)

    @property
    def unseen_mass(self) -> Tensor:
        """An item's chances at all places if the favourites take them in turn, which is about its
        chance of being ranked at all."""
        ordered = self.logits.gather(1, self._sorted[1])
        remaining = ordered.flip(1).logcumsumexp(1).flip(1)[:, : self.layout.variables]
        return (self.logits + (-remaining).logsumexp(1, keepdim=True)).exp_().clamp_(max=0.25)

    def unseen_score(self, share: Tensor) -> Tensor:
        """An item is a different outcome in each place, so a few of those may have been missed."""
        return super().unseen_score(share * min(self.layout.variables, TAIL_DRAWS) ** 0.5)

    def sample(self, noise: Noise, rows: int = 1) -> Tensor:
        keys = noise.gumbel(rows, self.logits.shape[1]).flatten(1, 2).add_(self.logits[:, None])
        return keys.topk(self.layout.variables).indices

    def log_prob(self, samples: Tensor) -> Tensor:
        chosen, remaining = self._contests(samples)
        return (chosen - remaining).sum(-1)

    def score(self, samples: Tensor) -> Tensor:
        """1 if the item was ranked, less its probability in each contest that it was in."""
        chosen, remaining = self._contests(samples)
        exposure = (-remaining).logcumsumexp(-1)
        unranked = (per_row(self.logits, samples.ndim - 2) + exposure[..., -1:]).exp_().neg_()
        return unranked.scatter_(-1, samples, -torch.expm1(chosen + exposure))

    @property
    def support(self) -> Tensor:
        return self._choices.prod(1)

    def outcomes(self, numbers: Tensor) -> Outcomes:
        """A number's digits give each place's rank among the items left for it (a Lehmer code)."""
        choices = self._choices[:, None]
        ranks = numbers[..., None] // (choices.cumprod(2) // choices) % choices
        for place in range(self.layout.variables - 2, -1, -1):
            later = ranks[..., place + 1 :]
            later += later >= ranks[..., place, None]
        samples = self._sorted[1].gather(1, ranks.flatten(1)).view(ranks.shape)
        return Outcomes(samples, self.log_prob(samples).exp_())

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self._given.double().sort(dim=1, descending=True)

    @cached_property
    def _choices(self) -> Tensor:
        """[B, k]: how many items can take each place, as `Policy.allowed_counts` has it."""
        ordered, places = self._sorted[0], self.layout.variables
        behind = (ordered - ordered[:, places - 1, None]) / self._temperature
        items = (behind > -NEGLIGIBLE_GAP).sum(1, keepdim=True)
        return items - torch.arange(places, device=self.device)

    def _contests(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """For each place, the logit of its item and the logsumexp of all that were left for it."""
        logits = per_row(self.logits, samples.ndim - 2).expand(*samples.shape[:-1], -1)
        chosen = logits.gather(-1, samples)
        unranked = logits.scatter(-1, samples, -torch.inf).logsumexp(-1, keepdim=True)
        return chosen, torch.logaddexp(chosen.flip(-1).logcumsumexp(-1).flip(-1), unranked)
