"""Sampling joint outcomes without replacement: Gumbel-top-k, run as a race.

Outcome x arrives at time E_x / p(x), with E exponential, and the first k arrivals are the sample
(Kool, van Hoof and Welling 2019, arXiv:1903.06059). A beam over the variables finds them in
O(D k K), without listing the outcomes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradmill_engine.distributions import Subset
from gradmill_engine.randomness import Noise
from gradmill_protocol.catalog.costs import SET_NODES

# `SetIntegral` follows its integrand until it has fallen by e^-32.
_DEPTH = 32.0
_SEARCH_NODES = 33
_SEARCHES = 2
# At every node, an outcome this far below m has a = 1 / t to the last bit. Raising it to this
# level keeps p t from underflowing.
_LEAST_LOG_RATIO = -60.0


@dataclass(frozen=True, slots=True)
class Race:
    """The first k arrivals of each replicate, in order. Once the support runs out, the rest have
    log-probability -inf, and their samples mean nothing."""

    samples: Tensor
    """[B, R, k, D]."""
    log_probs: Tensor
    """[B, R, k]."""
    log_times: Tensor
    """[B, R, k]: the logs of their times of arrival."""
    log_cutoff: Tensor
    """[B, R]: the log of the time of arrival k + 1, or inf when there is none."""
    log_mass_outside: Tensor
    """[B, R], summed from the outcomes left out, so that it is right when it is tiny."""


def run_race(log_probs: Tensor, noise: Noise, k: int) -> Race:
    """Race the outcomes of variables with `log_probs` [B, D, K]."""
    categories = log_probs.shape[-1]
    times = noise.exponential(1).log_()
    prefixes = torch.zeros_like(times)
    outside = torch.full_like(times[..., 0], -torch.inf)
    picks = []
    for variable in log_probs.unbind(1):
        children = prefixes[..., None] + variable[:, None, None]
        waits = noise.exponential(prefixes.shape[-1], categories).log_().sub_(children)
        kept = min(k + 1, prefixes.shape[-1] * categories)
        if prefixes.shape[-1] == 1:
            # One prefix's children arrive in the order of their waits, so few need a time.
            waits, pick = waits[:, :, 0].topk(kept, largest=False)
            times = _arrivals(times, waits[:, :, None])
        else:
            times, pick = _arrivals(times, waits).topk(kept, largest=False)
        children = children.flatten(2)
        prefixes = children.gather(2, pick)
        outside = torch.logaddexp(outside, children.scatter(2, pick, -torch.inf).logsumexp(2))
        picks.append(pick)
    samples = trace_back(picks, categories)
    if (missing := k + 1 - times.shape[-1]) > 0:
        times = torch.nn.functional.pad(times, (0, missing), value=torch.inf)
        prefixes = torch.nn.functional.pad(prefixes, (0, missing), value=-torch.inf)
        samples = torch.nn.functional.pad(samples, (0, 0, 0, missing))
    outside = torch.logaddexp(outside, prefixes[..., k])
    return Race(samples[:, :, :k], prefixes[..., :k], times[..., :k], times[..., k], outside)


def race_subsets(subset: Subset, noise: Noise, k: int) -> tuple[Tensor, Tensor]:
    """The first k subsets [B, k, K] of one replicate, and the logs of their times, which are inf
    once the subsets run out. Here a variable's chances depend on the picks before it."""
    times = noise.exponential(1)[:, 0].log_()
    prefixes, picked = torch.zeros_like(times), torch.zeros_like(times, dtype=torch.int64)
    picks = []
    for position in range(subset.layout.variables + 1):
        children = prefixes[..., None] + subset.branches(position, picked)
        waits = noise.exponential(*children.shape[1:])[:, 0].log_().sub_(children)
        arrivals = _arrivals(times[:, None], waits[:, None])[:, 0]
        times, pick = arrivals.topk(min(k, arrivals.shape[1]), largest=False)
        prefixes = children.flatten(1).gather(1, pick)
        picked = picked.gather(1, pick // 2) + pick % 2
        picks.append(pick)
    return subset.from_branches(trace_back(picks, 2)), times


def _arrivals(times: Tensor, waits: Tensor) -> Tensor:
    """Exponential waits have no memory: after the first child, which arrives when its prefix does,
    each other child waits for as much longer as it had drawn. All are logarithms."""
    delays = waits + torch.log(-torch.expm1(waits.amin(-1, keepdim=True) - waits))
    delays = torch.where(waits < torch.inf, delays, torch.inf)
    return torch.logaddexp(times[..., None], delays).flatten(2)


def trace_back(picks: list[Tensor], categories: int) -> Tensor:
    """Rebuild a beam's outcomes [..., D] from each step's picks among prefixes x categories."""
    columns, parents = [], None
    for pick in reversed(picks):
        pick = pick if parents is None else pick.gather(-1, parents)
        columns.append(pick % categories)
        parents = pick // categories
    return torch.stack(columns[::-1], -1)


class SetIntegral:
    """Importance weights for an unordered set S that was drawn without replacement.

    With m the mass outside S, the time t of the race's next arrival has, given S, the density W(t)
    ∝ exp(-m t) Π (1 - exp(-p t)). At that time outcome x has the weight a = p / (1 - exp(-p t)).
    Means over W are integrated over log(m t), where the integrands are smooth and have one peak.
    Inclusion-exclusion gives them in closed form, but cancels to nothing from about 8 outcomes.

    `log_probs` is [..., k], `log_outside` is [...], and a window is [..., 2].
    """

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
