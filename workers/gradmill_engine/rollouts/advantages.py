"""Baselines over rewards [N, T], in which padding is 0.

For logged actions, `ratios[n, t]` is the product of the probability ratios up to step t. It
weighs that step's reward, and its baseline too: only then does the baseline's term have mean 0.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Discounted sums are taken by a matrix product over runs of this many steps.
_RUN = 16
# A spread this small beside the rewards is rounding, which grpo would blow up to ±1.
_ROUNDING = 1e-12


class Groups:
    def __init__(self, numbers: Tensor, count: int, epsilon: float) -> None:
        """`epsilon` is that of the floats in which the rewards were sent."""
        self._numbers, self._rounding = numbers, max(_ROUNDING, epsilon)
        episodes = torch.arange(len(numbers), device=numbers.device)
        firsts = episodes.new_empty(count)
        self._firsts = firsts.scatter_reduce_(0, numbers, episodes, "amin", include_self=False)
        ones = torch.ones(len(numbers), 1, dtype=torch.float64, device=numbers.device)
        self.sizes = self.sum(ones)

    def sum(self, values: Tensor) -> Tensor:
        """[N, T] to [groups, T]."""
        totals = values.new_zeros(len(self._firsts), values.shape[1])
        return totals.index_add_(0, self._numbers, values)

    def of_episodes(self, values: Tensor) -> Tensor:
        """[groups, T] to what broadcasts as [N, T]."""
        return values if len(values) == 1 else values.index_select(0, self._numbers)

    def centre(self, values: Tensor) -> Tensor:
        """Take off each group's mean, so that equal values give exactly 0."""
        offsets = values - self.of_episodes(values.index_select(0, self._firsts))
        return offsets.sub_(self.of_episodes(self.sum(offsets).div_(self.sizes)))

    def deviation(self, centred: Tensor, magnitudes: Tensor) -> Tensor:
        """Each group's sample standard deviation; 0 where it is rounding of its total magnitude."""
        deviation = self.sum(centred.square()).div_((self.sizes - 1).clamp(min=1)).sqrt_()
        rounding = magnitudes * (self._rounding / self.sizes)
        return deviation.masked_fill_(deviation <= rounding, 0.0)


def discounted_sums(values: Tensor, discount: float) -> Tensor:
    """Σ_{u ≥ t} discount^(u - t) values[n, u], with no loop over steps and no division."""
    steps = values.shape[1]
    lags = torch.arange(min(steps, _RUN), dtype=torch.float64, device=values.device)
    within = torch.pow(discount, (lags[:, None] - lags).clamp(min=0)).tril()
    if steps <= _RUN:
        return values @ within
    padded = pad(values, (0, -steps % _RUN)) if steps % _RUN else values
    sums: Tensor = padded.unflatten(1, (-1, _RUN)) @ within
    later = discounted_sums(sums[:, 1:, 0], discount**_RUN)
    sums[:, :-1].addcmul_(later[..., None], discount ** (_RUN - lags))
    return sums.flatten(1)[:, :steps]


class ToGo:
    """`discounted_sums` over spans of steps that come last span first. It writes to its input."""

    def __init__(self, discount: float) -> None:
        self._discount = discount
        self._later: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        if self._later is not None:
            values[:, -1].add_(self._later, alpha=self._discount)
        sums = discounted_sums(values, self._discount)
        self._later = sums[:, 0].clone()
        return sums


class GroupBaseline:
    """The `none`, `rloo` and `grpo` advantages, a span at a time from the end."""

    def __init__(self, name: str, groups: Groups, gamma: float) -> None:
        self._name, self._groups = name, groups
        self._returns, self._weighted, self._magnitudes = ToGo(gamma), ToGo(gamma), ToGo(gamma)

    def advantages(self, rewards: Tensor, ratios: Tensor | None) -> Tensor:
        groups = self._groups
        weighted = None if ratios is None else self._weighted(rewards * ratios)
        if self._name == "none":
            return self._returns(rewards) if weighted is None else weighted
        magnitudes = self._magnitudes(groups.sum(rewards.abs())) if self._name == "grpo" else None
        returns = self._returns(rewards)
        advantages, scale = groups.centre(returns), None
        if magnitudes is None:
            advantages.mul_(groups.of_episodes(groups.sizes / (groups.sizes - 1)))
        else:
            deviation = groups.deviation(advantages, magnitudes)
            scale = groups.of_episodes(torch.where(deviation > 0, deviation.reciprocal(), 0.0))
        if weighted is not None and ratios is not None:
            # The weighted return, less the ratio times the baseline: returns - advantages.
            advantages = weighted.sub_(ratios * returns).addcmul_(ratios, advantages)
        return advantages if scale is None else advantages.mul_(scale)


def critic_errors(rewards: Tensor, values: Tensor, gamma: float) -> Tensor:
    """With one more value than steps. Their discounted sums are the `gae` advantages."""
    return torch.add(rewards, values[:, 1:], alpha=gamma).sub_(values[:, :-1])
