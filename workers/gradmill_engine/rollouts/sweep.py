"""The advantages and diagnostics of a request, found in spans of steps from the last to the first.

Spans stay in the cache, where whole [episodes, steps] temporaries would each take fresh pages.
"""

import math

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.devices import to_device, to_host
from gradmill_engine.rollouts.advantages import GroupBaseline, Groups, ToGo, critic_errors
from gradmill_protocol.work.rollouts import Rollouts


class Sweep:
    """Call `fill` with each of `spans` in turn. Then `advantages` is whole."""

    def __init__(
        self, rollouts: Rollouts, floats: torch.dtype, span_elements: int, device: torch.device
    ) -> None:
        episodes = len(rollouts.rewards)
        self._rewards = to_device(rollouts.rewards, device).reshape(episodes, -1)
        self._values = None if rollouts.values is None else to_device(rollouts.values, device)
        self._lengths = None
        if rollouts.lengths is not None and rollouts.rewards.ndim == 2:
            self._lengths = to_device(rollouts.lengths, device).double()[:, None]
        steps, width = self._rewards.shape[1], max(1, span_elements // episodes)
        self.spans = [slice(max(0, end - width), end) for end in range(steps, 0, -width)]
        self.advantages = torch.empty(self._rewards.shape, dtype=floats, device=device)
        epsilon, count = float(np.finfo(rollouts.rewards.dtype).eps), int(rollouts.groups.max()) + 1
        self._groups = Groups(to_device(rollouts.groups, device), count, epsilon)
        self._baseline = GroupBaseline(rollouts.baseline, self._groups, rollouts.gamma)
        self._gamma, self._gae = rollouts.gamma, ToGo(rollouts.gamma * rollouts.gae_lambda)
        self._returns = torch.zeros((episodes, 1), dtype=torch.float64, device=device)
        self._magnitudes = torch.zeros_like(self._returns)
        self._moments: list[Tensor] = []

    def fill(self, span: slice, log_ratios: Tensor | None) -> None:
        """`log_ratios` is shaped like the rewards."""
        rewards = self._rewards[:, span].to(torch.float64, copy=True).contiguous()
        self._returns += rewards.sum(1, keepdim=True)
        self._magnitudes += rewards.abs().sum(1, keepdim=True)
        ratios = None if log_ratios is None else log_ratios[:, span].exp()
        if self._lengths is None:
            live = torch.ones_like(rewards)
        else:
            steps = torch.arange(span.start, span.stop, dtype=torch.float64, device=rewards.device)
            live = (self._lengths - steps).clamp_(0, 1)
        if self._values is None:
            advantages = self._baseline.advantages(rewards, ratios)
        else:
            values = self._values[:, span.start : span.stop + 1].double()
            errors = critic_errors(rewards, values, self._gamma).mul_(live)
            advantages = self._gae(errors if ratios is None else errors.mul_(ratios))
        # Adding 0 turns the padding's -0 into 0.
        self.advantages[:, span] = advantages.mul_(live).add_(0.0)
        count = live.sum()
        mean = advantages.sum() / count.clamp(min=1)
        squares = advantages.sub_(mean).mul_(live).square_().sum()
        self._moments.append(torch.stack([count, mean, squares]))

    def diagnostics(self, log_ratios: Tensor | None) -> dict[str, float | None]:
        returns = self._returns
        groups = self._groups
        deviations = groups.deviation(groups.centre(returns), groups.sum(self._magnitudes))
        effective = float(len(returns))
        if log_ratios is not None:
            effective = 1 / float(log_ratios[:, -1].softmax(0).square().sum())
        counts, means, squares = to_host(torch.stack(self._moments)).T
        with np.errstate(all="ignore"):
            between = counts @ (means - counts @ means / counts.sum()) ** 2
        of_returns = float((returns - returns.mean()).square().sum())
        return {
            "return_variance": _variance(of_returns, len(returns)),
            "advantage_variance": _variance(float(squares.sum() + between), int(counts.sum())),
            "no_signal_share": float((deviations == 0).double().mean()),
            "effective_sample_size": effective,
        }


def _variance(squared_deviations: float, count: int) -> float | None:
    defined = count > 1 and math.isfinite(squared_deviations)
    return squared_deviations / (count - 1) if defined else None
