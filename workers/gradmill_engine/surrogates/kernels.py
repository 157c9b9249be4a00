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

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import Backend, BackendArray, as_tensor, dot_rows

PARTS = ("singles", "pairs", "triples", "neighbours", "balance")


def interaction_parts(one: Tensor, two: Tensor, three: Tensor, variables: int) -> Tensor:
    """[3, ...]: singles, pairs and triples, from the sums of m_d, m_d² and m_d³."""
    products = (one, one.square() - two, one * (one.square() - 3 * two) + 2 * three)
    counts = (max(math.perm(variables, order), 1) for order in (1, 2, 3))
    return torch.stack([total / count for total, count in zip(products, counts, strict=True)])


def interactions(
    duals: BackendArray, one: BackendArray, two: BackendArray, three: BackendArray, variables: int
) -> tuple[BackendArray, BackendArray, BackendArray, BackendArray]:
    """The total [B] of the first three parts, from duals [B, parts, N] and each row's sums of m_d,
    m_d² and m_d³. Then its slope in a row's m_d, as coefficients [B, N] of 1, m_d and m_d²."""
    singles, pairs, triples = (
        duals[:, order] / max(math.comb(variables, order + 1), 1) for order in range(3)
    )
    of_pairs = (one * one - two) / 2
    of_triples = (one * (of_pairs - two) + three) / 3
    total = (singles * one + pairs * of_pairs + triples * of_triples).sum(1)
    return total, singles + pairs * one + triples * of_pairs, -(pairs + triples * one), triples


def balance_deviation(variables: int, categories: int) -> float:
    return math.sqrt(max(math.comb(variables, 2), 1) * (categories - 1)) / categories


@lru_cache(maxsize=32)
def _cubics(variables: int, categories: int, backend: Backend) -> BackendArray:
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
    return backend.from_host(np.array(products, float) * scales)


@dataclass(frozen=True, slots=True)
class Distances:
    """What the kernels need to know about N rows, each against M others."""

    backend: Backend
    differing: Tensor
    """[B, N, M] in float32: on how many variables the two rows differ."""
    differing_neighbours: Tensor | None
    """The same for pairs of neighbouring variables, where some fit needs it."""
    balance: BackendArray
    """[B, N]."""
    other_balance: BackendArray
    """[B, M]."""
    variables: int
    categories: int

    @property
    def cubics(self) -> BackendArray:
        return _cubics(self.variables, self.categories, self.backend)

    @property
    def links(self) -> int:
        """The pairs of neighbours."""
        return max(self.variables - 1, 1)

    def part(self, rows: slice, others: slice) -> Self:
        neighbours = self.differing_neighbours
        return type(self)(
            self.backend,
            self.differing[:, rows, others],
            None if neighbours is None else neighbours[:, rows, others],
            self.balance[:, rows],
            self.other_balance[:, others],
            self.variables,
            self.categories,
        )

    def values(self, duals: BackendArray) -> BackendArray:
        """[B, N]: Σ duals[c, j] part_c(row, other row j), for duals [B, parts, M]."""
        by_power, view = (self.cubics.mT @ duals[:, :3])[..., None], self.backend.view
        distance = view(self.differing.double())
        powers = distance * distance
        total = distance @ by_power[:, 1] + powers @ by_power[:, 2]
        powers *= distance
        total += powers @ by_power[:, 3] + by_power[:, :1].sum(2)
        if self.differing_neighbours is not None:
            lost = view(self.differing_neighbours.double()) @ duals[:, 3, :, None]
            total += duals[:, 3:4, None].sum(3) - lost / self.links
        return total[..., 0] + self.balance * dot_rows(duals[:, 4], self.other_balance)[:, None]


def centred_grams(
    panels: Sequence[Distances],
    variances: BackendArray,
    dtype: torch.dtype,
    used: Sequence[bool] = (True,) * len(PARTS),
) -> list[Tensor]:
    """[B, C, N, M] for each of the `panels` of rows against themselves, from the parts' variances
    [B, C, parts]. The whole matrix is one panel. A part that is not `used` must have no variance.

    Any term that depends on one row alone is absorbed by a fit's intercept. Taking those terms off
    keeps float32 precise at peaked logits, where all of the kernel is close to 1.
    """
    top, backend = panels[0], panels[0].backend
    factors = variances[..., :3] @ top.cubics
    # The constant is not needed, so the neighbours' factor takes its place.
    factors[..., 0] = variances[..., 3] / -top.links
    linked, first, second, third = as_tensor(factors[..., None, None]).to(dtype).unbind(2)
    grams = []
    for panel in panels:
        distance = panel.differing[:, None].to(dtype)
        if used[1] or used[2]:
            gram = (distance * third).add_(second)
            torch.addcmul(first, gram, distance, out=gram).mul_(distance)
        else:
            gram = first * distance
        if used[3] and panel.differing_neighbours is not None:
            gram.addcmul_(panel.differing_neighbours[:, None].to(dtype), linked)
        grams.append(gram.contiguous())

    # The centre is that of the first panel's rows. A tenth of their mean stays, or the direction
    # of the intercept would be all rounding.
    problems, count, rows, columns = grams[0].shape
    means = backend.view(grams[0].sum(2)) / rows
    offsets = means[..., :rows].sum(2)[..., None] * (0.45 / rows) - means
    balance = top.other_balance - top.balance.sum(1)[:, None] / rows
    balance = balance[:, None] * backend.xp.sqrt(variances[..., 4:])
    terms = backend.view(grams[0].new_ones(2, problems, count, 3, columns))
    terms[0, :, :, 0], terms[1, :, :, 1], terms[:, :, :, 2] = offsets, offsets, balance
    terms = terms.reshape(2, -1, 3, columns)
    for gram in grams:
        left, right = terms[..., -gram.shape[3] :]
        gram.flatten(0, 1).baddbmm_(as_tensor(left[..., : gram.shape[2]].mT), as_tensor(right))
    return grams


def quadratic_forms(panels: Sequence[Distances], vectors: BackendArray) -> BackendArray:
    """[B, V, parts]: vᵀ part v, for vectors [B, V, H] of sum 0 over the rows of the `panels`."""
    top, backend = panels[0], panels[0].backend
    (problems, count, size), start = vectors.shape, 0
    forms = backend.zeros((problems, count, len(PARTS)))
    for panel in panels:
        assert panel.differing_neighbours is not None
        rows, own = panel.differing.shape[1], as_tensor(vectors[..., start:])
        distance = panel.differing[..., : size - start].to(own.dtype)
        squares, left = distance.square(), own[..., :rows]
        in_pairs = panel.differing_neighbours[..., : size - start].to(own.dtype)
        # An entry beyond the panel's own rows stands for its mirror image too.
        right = 2 * vectors[..., start:, None]
        right[:, :, :rows] /= 2
        for place, matrix in enumerate((distance, squares, squares * distance, in_pairs)):
            forms[..., place] += (backend.view(left @ matrix)[:, :, None] @ right)[..., 0, 0]
        start += rows
    forms[..., :3] = forms[..., :3] @ top.cubics[:, 1:].mT
    forms[..., 3] /= -top.links
    balance = top.other_balance[:, :size, None]
    balance = balance - balance.sum(1)[:, None] / size
    forms[..., 4:] = (backend.astype(vectors, "float64") @ balance) ** 2
    return forms
