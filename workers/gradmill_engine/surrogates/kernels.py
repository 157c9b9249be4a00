"""Priors over rewards, as kernels between rows.

Each part has variance 1 at uniform logits. With m_d = 1 where two rows agree on variable d, and
−1 / (K − 1) where they differ, they are:

    singles, pairs, triples   the mean product of one, two or three different m_d
    neighbours                a random table for each variable and the next, as in a sequence
    balance                   one feature: how many pairs of variables take the same category,
                              as in a partition, a colouring or a limit on a count

The first three are a cubic in the number of variables that differ, so none needs a one-hot
encoding, and the cost does not grow with the number of categories.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

PARTS = ("singles", "pairs", "triples", "neighbours", "balance")


def interaction_parts(one: Tensor, two: Tensor, three: Tensor, variables: int) -> Tensor:
    """[3, ...]: singles, pairs and triples, from the sums of m_d, m_d² and m_d³."""
    products = (one, one.square() - two, one * (one.square() - 3 * two) + 2 * three)
    counts = (max(math.perm(variables, order), 1) for order in (1, 2, 3))
    return torch.stack([total / count for total, count in zip(products, counts, strict=True)])


@lru_cache(maxsize=32)
def _cubics(variables: int, categories: int, device: torch.device) -> Tensor:
    """[3, 4]: each of the first three parts, as coefficients of the distance's powers 0 to 3."""
    # The sum of m_d^j is D − fall_j x distance.
    one, two, three = (1 - (1 - categories) ** -power for power in (1, 2, 3))
    d = variables
    products = (
        (d, -one, 0, 0),
        (math.perm(d, 2), two - 2 * d * one, one**2, 0),
        (
            math.perm(d, 3),
            3 * d * (one + two - d * one) - 2 * three,
            3 * one * (d * one - two),
            -(one**3),
        ),
    )
    scales = [[1 / math.perm(d, order) if order <= d else 0] for order in (1, 2, 3)]
    table = torch.tensor(products, dtype=torch.float64) * torch.tensor(scales, dtype=torch.float64)
    return table.to(device)


@dataclass(frozen=True, slots=True)
class Distances:
    """What the kernels need to know about N rows, each against M others."""

    differing: Tensor
    """[B, N, M] in float32: on how many variables the two rows differ."""
    differing_neighbours: Tensor | None
    """The same for pairs of neighbouring variables, where some fit needs it."""
    balance: Tensor
    """[B, N]."""
    other_balance: Tensor
    """[B, M]."""
    variables: int
    categories: int

    def part(self, rows: slice, others: slice) -> Self:
        neighbours = self.differing_neighbours
        return type(self)(
            self.differing[:, rows, others],
            None if neighbours is None else neighbours[:, rows, others],
            self.balance[:, rows],
            self.other_balance[:, others],
            self.variables,
            self.categories,
        )

    def centred_gram(
        self, variances: Tensor, dtype: torch.dtype, used: Sequence[bool] = (True,) * 5
    ) -> Tensor:
        """[B, C, N, N] for rows against themselves, from the parts' variances [B, C, parts].
        A part that is not `used` must have no variance.

        Any term that depends on one row alone is absorbed by a fit's intercept. Taking those terms
        off keeps float32 precise at peaked logits, where all of the kernel is close to 1.
        """
        cubics = _cubics(self.variables, self.categories, variances.device)
        _, first, second, third = (variances[..., :3] @ cubics).to(dtype)[..., None, None].unbind(2)
        distance = self.differing[:, None].to(dtype)
        if used[1] or used[2]:
            gram = (distance * third).add_(second)
            torch.addcmul(first, gram, distance, out=gram).mul_(distance)
        else:
            gram = first * distance
        if used[3] and self.differing_neighbours is not None:
            weight = variances[..., 3, None, None] / -max(self.variables - 1, 1)
            gram.addcmul_(self.differing_neighbours[:, None].to(dtype), weight.to(dtype))
        # A tenth of the mean stays, or the direction of the intercept would be all rounding.
        means = gram.mean(3)
        offsets = 0.45 * means.mean(2, keepdim=True) - means
        balance = (self.balance - self.balance.mean(1, keepdim=True))[:, None]
        balance = (balance * variances[..., 4:].sqrt()).to(dtype)
        ones = torch.ones_like(offsets)
        left = torch.stack([offsets, ones, balance], 3).flatten(0, 1)
        right = torch.stack([ones, offsets, balance], 2).flatten(0, 1)
        gram = gram.contiguous()
        gram.flatten(0, 1).baddbmm_(left, right)
        return gram

    def values(self, duals: Tensor) -> Tensor:
        """[B, N]: Σ duals[c, j] part_c(row, other row j), for duals [B, parts, M]."""
        cubics = _cubics(self.variables, self.categories, duals.device)
        constant, first, second, third = (cubics.T @ duals[:, :3])[..., None].unbind(1)
        distance = self.differing.double()
        powers = distance.square()
        total = distance @ first + powers @ second + powers.mul_(distance) @ third
        total = total[..., 0] + constant.sum(1)
        if self.differing_neighbours is not None:
            lost = (self.differing_neighbours.double() @ duals[:, 3, :, None])[..., 0]
            total += duals[:, 3].sum(1, keepdim=True) - lost / max(self.variables - 1, 1)
        return total + self.balance * (duals[:, 4] * self.other_balance).sum(1, keepdim=True)

    def quadratic_forms(self, vectors: Tensor) -> Tensor:
        """[B, V, parts]: vᵀ part v, for rows against themselves and vectors [B, V, N] of sum 0."""
        assert self.differing_neighbours is not None
        distance = self.differing.to(vectors.dtype)
        squares = distance.square()
        matrices = (distance, squares, squares * distance, self.differing_neighbours.to(distance))
        forms = torch.stack([(vectors @ each * vectors).sum(2) for each in matrices], 2).double()
        cubics = _cubics(self.variables, self.categories, vectors.device)
        balance = self.balance - self.balance.mean(1, keepdim=True)
        parts = (
            forms[..., :3] @ cubics[:, 1:].T,
            forms[..., 3:] / -max(self.variables - 1, 1),
            (vectors.double() @ balance[..., None]).square(),
        )
        return torch.cat(parts, 2)
