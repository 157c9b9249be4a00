"""Priors over rewards, as kernels between rows, with their expectations under the policy.

Each part has variance 1 at uniform logits. With m_d = 1 where two rows agree on variable d, and
−1 / (K − 1) where they differ, they are:

    singles, pairs, triples   the mean product of one, two or three different m_d
    neighbours                a random table for each variable and the next, as in a sequence
    balance                   one feature: how many pairs of variables take the same category,
                              as in a partition, a colouring or a limit on a count

None needs a one-hot encoding, so the cost does not grow with the number of categories.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions import Categorical

PARTS = ("singles", "pairs", "triples", "neighbours", "balance")


def kernel_parts(samples: Tensor, categories: int) -> Tensor:
    """[B, parts, N, N] for samples [B, N, D]."""
    problems, rows, variables = samples.shape
    largest = max(variables, categories)
    dtype = torch.uint8 if largest < 2**8 else torch.int16 if largest < 2**15 else torch.int32
    columns = samples.mT.to(dtype, memory_format=torch.contiguous_format)
    # Comparing into integers is vectorised, and ten times as fast as into booleans.
    same = columns.new_empty(problems, variables, rows, rows)
    torch.eq(columns[..., None], columns[:, :, None], out=same)
    matches = same.sum(1, dtype=dtype).flatten(1).long()
    by_order = _orders_by_matches(variables, categories, samples.device)
    parts = by_order.new_empty(problems, len(PARTS), rows, rows)
    by_order, matches = by_order.expand(problems, -1, -1), matches[:, None].expand(-1, 3, -1)
    parts[:, :3] = by_order.gather(2, matches).unflatten(2, (rows, rows))
    parts[:, 3] = (same[:, 1:] & same[:, :-1]).sum(1, dtype=dtype)
    parts[:, 3] /= max(variables - 1, 1)
    balance = _balance(samples, categories)
    parts[:, 4] = balance[..., None] * balance[:, None]
    return parts


def expected_slopes(policy: Categorical, samples: Tensor, duals: Tensor) -> Tensor:
    """[B, D, K]: the slopes in the probabilities of E[Σ duals[c, i] part_c(x, samples[i])]."""
    probs = policy.probs
    variables, categories = probs.shape[1:]
    singles, pairs, triples, neighbours, balance = duals[..., None].unbind(1)
    agree = policy.lookup(probs, samples)
    # Every part is linear in each variable, so its expectation is its value at the mean of m.
    m = (categories * agree - 1) / (categories - 1)
    one_other = m.sum(2, keepdim=True) - m
    two_others = (one_other.square() - m.square().sum(2, keepdim=True) + m.square()) / 2
    subsets = [max(math.comb(variables, order), 1) for order in (1, 2, 3)]
    by_row = singles / subsets[0] + pairs / subsets[1] * one_other
    by_row = (by_row + triples / subsets[2] * two_others) * (categories / (categories - 1))
    beside = pad(agree, (1, 1))
    by_row += neighbours / max(variables - 1, 1) * (beside[..., :-2] + beside[..., 2:])
    slopes = torch.zeros_like(probs).scatter_add_(2, samples.mT, by_row.mT)
    strength = (balance * _balance(samples, categories)[..., None]).sum(1, keepdim=True)
    strength = strength / _balance_deviation(variables, categories)
    return slopes.addcmul_(strength, probs.sum(1, keepdim=True) - probs)


def _orders_by_matches(variables: int, categories: int, device: torch.device) -> Tensor:
    """[3, D + 1]: the first three parts depend only on how many variables agree."""
    matches = torch.arange(variables + 1, dtype=torch.float64, device=device)
    one, two, three = (
        matches + (variables - matches) * (1 - categories) ** -power for power in (1, 2, 3)
    )
    sums = (one, (one**2 - two) / 2, (one**3 - 3 * one * two + 2 * three) / 6)
    subsets = (max(math.comb(variables, order), 1) for order in (1, 2, 3))
    return torch.stack([total / count for total, count in zip(sums, subsets, strict=True)])


def _balance(samples: Tensor, categories: int) -> Tensor:
    variables = samples.shape[2]
    ordered = samples.contiguous().sort(dim=2).values
    equal_pairs = math.comb(variables, 2) - torch.searchsorted(ordered, ordered).sum(2).double()
    usual = math.comb(variables, 2) / categories
    return (equal_pairs - usual) / _balance_deviation(variables, categories)


def _balance_deviation(variables: int, categories: int) -> float:
    return math.sqrt(max(math.comb(variables, 2), 1) * (categories - 1)) / categories
