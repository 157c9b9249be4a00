"""Rows of bits. Every sum over rows or variables is a matrix product."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.distributions import Bernoulli
from gradmill_engine.distributions.base import Quantity
from gradmill_engine.surrogates.designs.base import Design, Events, take_rows
from gradmill_engine.surrogates.kernels import Distances, interaction_parts


class _Sides(NamedTuple):
    """[B, D] each."""

    sign: Tensor
    """1 where the likelier value is 1, and otherwise −1."""
    rare: Tensor
    """The chance of the other value."""


class BitDesign(Design):
    """A row is held as its flips: 1 where a bit has its rarer value. Its spins are 1 − 2 flips."""

    categories = 2

    def __init__(self, sides: _Sides, flips: Tensor) -> None:
        self._sides, self._flips, self.variables = sides, flips, flips.shape[2]

    @classmethod
    def of(cls, policy: Bernoulli, samples: Tensor) -> Self:
        sides = _Sides(2 * policy.mode - 1, torch.minimum(policy.probs, policy.complements))
        # Comparing into numbers is vectorised, and comparing into booleans is not.
        flips = torch.empty_like(samples, memory_format=torch.contiguous_format)
        torch.ne(samples, policy.mode[:, None].to(samples.dtype), out=flips)
        return cls(sides, flips.double())

    def take(self, rows: slice | Tensor) -> Self:
        return type(self)(self._sides, take_rows(self._flips, rows))

    def distances(self, others: Self, *, neighbours: bool) -> Distances:
        mine, theirs = self._spins, others._spins
        differing = torch.bmm(mine, theirs.mT).mul_(-0.5).add_(self.variables / 2)
        in_pairs = None
        if neighbours:
            # Two neighbours both agree by (1 + m)(1 + m') / 4. The two ends are in one pair each.
            crossed = torch.bmm(_pair_features(mine, 1), _pair_features(theirs, -1).mT)
            in_pairs = crossed.mul_(-0.25).add_(differing).add_((self.variables - 3) / 4)
        return Distances(differing, in_pairs, self._balance, others._balance, self.variables, 2)

    def expectation(self, duals: Tensor, *, neighbours: bool) -> Quantity:
        variables, (sign, rare) = self.variables, self._sides
        means = 1 - 2 * rare
        squares = means.square()
        one, three = self._spin_sums(torch.stack([means, means * squares], 1)).unbind(1)
        two = squares.sum(1, keepdim=True)
        parts = interaction_parts(one, two, three, variables)
        value = (parts * duals[:, :3].transpose(0, 1)).sum((0, 2))

        singles, pairs, triples = (
            duals[:, order] / max(math.comb(variables, order + 1), 1) for order in range(3)
        )
        leading = singles + pairs * one + triples * (one.square() - two) / 2
        totals = self._spin_totals(torch.stack([leading, triples, duals[:, 3]], 1))
        slopes = totals[:, 0] + squares * totals[:, 1]
        slopes -= means * (pairs + triples * one).sum(1, keepdim=True)
        if neighbours and variables > 1:
            spins = self._spins
            joint = (duals[:, 3:4] @ (spins[..., 1:] * spins[..., :-1]).double())[:, 0]
            share = 1 / (4 * (variables - 1))
            by_left = totals[:, 2, :-1] + joint * means[:, 1:]
            by_right = totals[:, 2, 1:] + joint * means[:, :-1]
            slopes += share * (pad(by_left, (0, 1)) + pad(by_right, (1, 0)))
            terms = by_left * means[:, :-1] + totals[:, 2, 1:] * means[:, 1:]
            value += share * terms.sum(1) + duals[:, 3].sum(1) / 4

        strength = (duals[:, 4] * self._balance).sum(1, keepdim=True) / self._balance_deviation
        net = (sign * means).sum(1, keepdim=True)
        value += (strength * (net.square() - two) / 2)[:, 0]
        slopes = sign * (slopes - strength * means) + strength * net
        return Quantity(value, slopes.mul_(2 * rare * (1 - rare)))

    def events(self, weights: Tensor) -> Iterator[Events]:
        sign, rare = self._sides
        yield Events(slice(None), -sign, rare, torch.bmm(weights, self._flips))

    def score_products(self, others: Self) -> Tensor:
        rare = self._sides.rare[:, None]
        centred = self._flips - rare
        return centred @ others._flips.mT - (centred * rare).sum(2, keepdim=True)

    def first_variable(self) -> Tensor:
        return self._flips[..., 0]

    def spread(self) -> Tensor:
        rare = self._sides.rare
        return (2 * (rare * (1 - rare)).sum(1) + 1) / self.variables

    @cached_property
    def _spins(self) -> Tensor:
        """In float32, which counts exactly up to 2^24."""
        return self._flips.float().mul_(-2).add_(1)

    @cached_property
    def _balance(self) -> Tensor:
        net = torch.bmm(self._sides.sign[:, None].float(), self._spins.mT)[:, 0].double()
        return (net.square() - self.variables) / (2 * self._balance_deviation)

    @property
    def _balance_deviation(self) -> float:
        return math.sqrt(max(math.comb(self.variables, 2), 1))

    def _spin_sums(self, tables: Tensor) -> Tensor:
        """[B, C, N]: Σ_d tables[c, d] spin[i, d]."""
        return torch.baddbmm(tables.sum(2, keepdim=True), tables, self._flips.mT, alpha=-2)

    def _spin_totals(self, weights: Tensor) -> Tensor:
        """[B, C, D]: Σ_i weights[c, i] spin[i, d]."""
        return torch.baddbmm(weights.sum(2, keepdim=True), weights, self._flips, alpha=-2)


def _pair_features(spins: Tensor, end_sign: int) -> Tensor:
    ends = end_sign * spins[..., :1], end_sign * spins[..., -1:]
    return torch.cat([spins[..., 1:] * spins[..., :-1], *ends], 2)
