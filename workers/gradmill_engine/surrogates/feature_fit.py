"""The feature surrogate, for budgets too large for a kernel: its cost is linear in the rows.

A feature is a category's indicator less its probability, or the product of two of them on
different variables. Products have mean 0 and no slope at the policy, so they only soak up noise.
Where there are too many, the logits decide: the likeliest first, and neighbours before others.
"""

import torch
from torch import Tensor

from gradmill_engine.distributions import Categorical
from gradmill_engine.estimators.auto.draws import Draws
from gradmill_engine.surrogates.kernel_fit import scaled_penalties
from gradmill_engine.surrogates.ridge import Family, Fit, blend

_NEIGHBOUR_PREFERENCE = 100.0


def fit_features(
    policy: Categorical, draws: Draws, rewards: Tensor, singles: int, pairs: int
) -> Fit:
    variables, categories = policy.probs.shape[1:]
    rows = rewards.shape[1]
    # The mode needs no feature of its own: a variable's indicators sum to 1.
    chances, entries = (
        policy.probs.scatter(2, policy.mode[..., None], -1.0).flatten(1).topk(singles)
    )
    owners = entries // categories
    taken = _columns(draws.samples, owners) == (entries % categories)[:, None]
    features = taken.double() - chances[:, None]
    scale = variables**-0.5
    designs = [features * scale]
    if pairs:
        first, second, real = _likeliest_pairs(chances, owners, pairs)
        products = _columns(features, first).mul_(_columns(features, second))
        # The prior gives the products about as much variance in all as the singles.
        weight = real * (max(singles / pairs * categories, 1 / variables) ** 0.5 * scale)
        designs.append(torch.cat([designs[0], products.mul_(weight[:, None])], 2))
    penalties = scaled_penalties(policy)
    result = blend([Family.of_features(d, rewards, penalties) for d in designs], draws.omitted)
    duals = torch.stack(result.duals).sum(0).view(-1, 1, rows)
    slopes = torch.zeros_like(policy.probs)
    slopes.flatten(1).scatter_(1, entries, (duals @ designs[0])[:, 0] * scale)
    return result.fit(slopes)


def _columns(table: Tensor, columns: Tensor) -> Tensor:
    return table.gather(2, columns[:, None].expand(-1, table.shape[1], -1))


def _likeliest_pairs(chances: Tensor, owners: Tensor, pairs: int) -> tuple[Tensor, Tensor, Tensor]:
    """Two features for each product, and whether it is one: there may be fewer than `pairs`."""
    singles = chances.shape[1]
    apart = owners[:, None] - owners[..., None]
    priority = chances[:, None] * chances[..., None] * (apart > 0)
    priority[apart == 1] *= _NEIGHBOUR_PREFERENCE
    priority, chosen = priority.flatten(1).topk(pairs)
    return chosen // singles, chosen % singles, (priority > 0).double()
