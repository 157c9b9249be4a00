"""The k likeliest joint outcomes, and draws from all the others.

For independent variables a beam search is exact. With prefixes and categories both sorted, prefix
i can keep category j only if (i + 1)(j + 1) ≤ k, so a step looks at about k log k candidates.
What each prefix does not keep is a tail of the sorted categories, and those tails, over all steps,
divide up the outcomes that were left out.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions.categorical import Categorical
from gradmill_engine.distributions.inverse_cdf import invert_cdf
from gradmill_engine.randomness.noise import Noise


class Beam:
    """`log_probs` is [B, k], likeliest first, and -inf once the support has run out."""

    def __init__(self, categorical: Categorical, k: int) -> None:
        self._order = categorical.by_probability
        self._last_ranks = categorical.allowed.sum(2, keepdim=True) - 1
        ordered = categorical.log_probs.gather(2, self._order)
        # Entry j is the log-mass of the categories from rank j on.
        self._tails = pad(ordered.flip(2).logcumsumexp(2).flip(2), (0, 1), value=-torch.inf)
        parents, ranks = _candidates(k, min(k, ordered.shape[2]), ordered.device)
        prefixes = pad(ordered.new_zeros(len(ordered), 1), (0, k - 1), value=-torch.inf)
        steps = []
        for variable in ordered.unbind(1):
            # Stable, so that among equals a prefix keeps its earlier categories.
            values, picks = (prefixes[:, parents] + variable[:, ranks]).sort(
                dim=1, descending=True, stable=True
            )
            steps.append((prefixes, picks[:, :k].clone()))
            prefixes = values[:, :k].clone()
        self.log_probs = prefixes
        before, picks = (torch.stack(part, 1) for part in zip(*steps, strict=True))
        self._parents, self._ranks = parents[picks], ranks[picks]
        self._kept = torch.zeros_like(picks).scatter_add_(2, self._parents, torch.ones_like(picks))
        self._dropped = (before + self._tails.gather(2, self._kept)).flatten(1)

    @property
    def log_mass_outside(self) -> Tensor:
        """[B], summed from what was left out, so that it is right when it is tiny."""
        return self._dropped.logsumexp(1)

    def outcomes(self) -> Tensor:
        """[B, k, D]."""
        problems, variables, k = self._ranks.shape
        ends = torch.arange(k, device=self._ranks.device).expand(problems, k)
        return self._trace(ends, torch.full_like(ends, variables), torch.zeros_like(self._ranks))

    def draw_outside(self, noise: Noise) -> Tensor:
        """[B, R, D]: one draw for each replicate. It means nothing where nothing is outside."""
        _, variables, k = self._ranks.shape
        masses = self._dropped.softmax(1).nan_to_num_(1.0)
        branch = invert_cdf(masses[:, None], noise.uniform(1))[..., 0]
        depth, prefix = branch // k, branch % k
        here = torch.arange(variables, device=branch.device)[:, None] == depth[:, None]
        lowest_rank = here * self._kept.flatten(1).gather(1, branch)[:, None]
        levels = noise.exponential(variables).mT - self._tails.gather(2, lowest_rank)
        edges = -self._tails[..., 1:-1]
        return self._trace(
            prefix, depth, torch.searchsorted(edges, levels.contiguous(), right=True)
        )

    def _trace(self, prefix: Tensor, depth: Tensor, ranks: Tensor) -> Tensor:
        """Write prefixes of `depth` variables over ranks [B, D, N]; return categories [B, N, D]."""
        for variable in reversed(range(ranks.shape[1])):
            inside = variable < depth
            own = self._ranks[:, variable].gather(1, prefix)
            ranks[:, variable] = torch.where(inside, own, ranks[:, variable])
            prefix = torch.where(inside, self._parents[:, variable].gather(1, prefix), prefix)
        # Rows past the end of the support must still lie inside a table.
        return self._order.gather(2, ranks.minimum(self._last_ranks)).mT


@lru_cache(maxsize=8)
def _candidates(k: int, categories: int, device: torch.device) -> tuple[Tensor, Tensor]:
    counts = np.minimum(k // np.arange(1, k + 1), categories)
    parents = np.repeat(np.arange(k), counts)
    ranks = np.arange(len(parents)) - (counts.cumsum() - counts)[parents]
    return torch.tensor(parents, device=device), torch.tensor(ranks, device=device)
