"""Importance weights for an unordered set S that was drawn without replacement.

With m the mass outside S, the time t of the race's next arrival has, given S, the density
W(t) ∝ exp(-m t) Π (1 - exp(-p t)). At that time outcome x has the weight a = p / (1 - exp(-p t)).
Means over W are integrated over log(m t), where the integrands are smooth and have one peak.
Inclusion-exclusion gives them in closed form, but cancels to nothing from about 8 outcomes.
"""

import math

import torch
from torch import Tensor

from gradmill_protocol.catalog.costs import SET_NODES

# The integrand is followed until it has fallen by e^-32.
_DEPTH = 32.0
_SEARCH_NODES = 33
_SEARCHES = 2
# At every node, an outcome this far below m has a = 1 / t to the last bit. Raising it to this
# level keeps p t from underflowing.
_LEAST_LOG_RATIO = -60.0


class SetIntegral:
    """For `log_probs` [..., k] and `log_outside` [...]. A window is [..., 2]."""

    def __init__(self, log_probs: Tensor, log_outside: Tensor) -> None:
        floor = log_outside[..., None] + _LEAST_LOG_RATIO
        self._log_probs = torch.maximum(log_probs, floor)[..., None, :]
        self._ratios = (self._log_probs - log_outside[..., None, None]).exp()

    def find_window(self) -> Tensor:
        """The peak has m t between 1 and k + 1. Close in on it from a range that holds it."""
        ends = self._ratios.new_full((*self._ratios.shape[:-2], 2), -_DEPTH)
        ends[..., 1] = math.log(self._ratios.shape[-1] + 2 * _DEPTH) + 1
        for _ in range(_SEARCHES):
            nodes, log_density, arrived = self._lay(ends, _SEARCH_NODES)
            # A product of two weights, which grow as t falls, reaches farthest.
            total = (self._log_probs.softmax(-1) / arrived).sum(-1)
            heights = log_density + 2 * total.log()
            low = heights < heights.amax(-1, keepdim=True) - _DEPTH
            first = nodes.masked_fill(low, torch.inf).amin(-1)
            last = nodes.masked_fill(low, -torch.inf).amax(-1)
            spacing = nodes[..., 1] - nodes[..., 0]
            ends = torch.stack([first - spacing, last + spacing], -1)
        return ends

    def rule(self, window: Tensor) -> tuple[Tensor, Tensor]:
        """The probability of each node under W, [..., G], and the weights a there, [..., G, k]."""
        _, log_density, arrived = self._lay(window, SET_NODES)
        return log_density.softmax(-1), arrived.reciprocal_().mul_(self._log_probs.exp())

    def _lay(self, window: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        steps = torch.linspace(0, 1, count, dtype=torch.float64, device=window.device)
        nodes = torch.lerp(window[..., :1], window[..., 1:], steps)
        times = nodes.exp()
        arrived = (self._ratios * -times[..., None]).expm1_().neg_()
        return nodes, nodes - times + arrived.log().sum(-1), arrived
