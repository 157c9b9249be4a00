"""Baselines over rewards [N, T], in which padding is 0.

For logged actions, `ratios[n, t]` is the product of the probability ratios up to step t. It
weighs that step's reward, and its baseline too: only then does the baseline's term have mean 0.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Discounted sums are taken by a matrix product over runs of this many steps.
_RUN = 32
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
        """Each group's sample standard deviation; 0 where it is rounding of those magnitudes."""
        deviation = self.sum(centred.square()).div_((self.sizes - 1).clamp(min=1)).sqrt_()
        rounding = self.sum(magnitudes).mul_(self._rounding / self.sizes)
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


def group_advantages(
    baseline: str, rewards: Tensor, ratios: Tensor | None, groups: Groups, gamma: float
) -> Tensor:
    """For the `none`, `rloo` and `grpo` baselines."""
    if baseline == "none":
        return discounted_sums(rewards if ratios is None else rewards * ratios, gamma)
    returns = discounted_sums(rewards, gamma)
    advantages = groups.centre(returns)
    scale = None
    if baseline == "rloo":
        advantages.mul_(groups.of_episodes(groups.sizes / (groups.sizes - 1)))
    else:
        deviation = groups.deviation(advantages, discounted_sums(rewards.abs(), gamma))
        scale = groups.of_episodes(torch.where(deviation > 0, deviation.reciprocal(), 0.0))
    if ratios is not None:
        # The weighted return, less the ratio times the baseline, which is returns - advantages.
        reweighted = discounted_sums(rewards * ratios, gamma).sub_(ratios * returns)
        advantages = reweighted.addcmul_(ratios, advantages)
    return advantages if scale is None else advantages.mul_(scale)


def gae_advantages(
    rewards: Tensor,
    values: Tensor,
    ratios: Tensor | None,
    padding: Tensor | None,
    gamma: float,
    decay: float,
) -> Tensor:
    """Generalized advantage estimation (Schulman et al. 2015), with `values` [N, T + 1]."""
    errors = torch.add(rewards, values[:, 1:], alpha=gamma).sub_(values[:, :-1])
    if padding is not None:
        errors.masked_fill_(padding, 0.0)
    return discounted_sums(errors if ratios is None else errors.mul_(ratios), gamma * decay)
