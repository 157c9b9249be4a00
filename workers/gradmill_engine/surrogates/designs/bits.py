"""Rows of bits. Every sum over rows or variables is a matrix product."""

from collections.abc import Iterator
from copy import copy
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradmill_engine.backend.arrays import TINY, BackendArray, as_tensor, dot_rows
from gradmill_engine.distributions import Bernoulli
from gradmill_engine.surrogates.designs.base import Design, Events
from gradmill_engine.surrogates.kernels import Distances, balance_deviation, interactions


class BitDesign(Design):
    """A row is held as its flips: 1 where a bit has its rarer value. Its spins are 1 − 2 flips.

    They are in float32, which counts exactly up to 2^24.
    """

    categories = 2

    def __init__(self, policy: Bernoulli, samples: Tensor, neighbours: bool) -> None:
        self.backend, self.variables = policy.backend, samples.shape[2]
        # [B, D] each: 1 where the likelier value is 1, and otherwise −1; the chance of the other
        # value; the mean of each spin; and its square.
        self._sign = 2 * self.backend.astype(self.backend.view(policy.mode_byte), "float64") - 1
        self._rare = self.backend.view(policy.rare)
        self._means = 1 - 2 * self._rare
        self._squares = self._means * self._means
        flips, steps = samples.byte() ^ policy.mode_byte[:, None], None
        if neighbours:
            padded = pad(flips, (1, 1))
            steps = (padded[..., 1:] ^ padded[..., :-1]).float()
        flips = flips.to(torch.float32, memory_format=torch.contiguous_format)
        self._hold(flips, steps, self._sum_over_flips(flips))

    def _hold(self, flips: Tensor, steps: Tensor | None, sums: BackendArray) -> Self:
        """`steps` [B, N, D + 1] are 1 where the flips change, with a 0 before and after them."""
        self._flips, self._steps, self._sums = flips, steps, sums
        self._counts, self._rare_flipped, self._cubes_lost, self._balance = sums
        return self

    def take(self, rows: slice) -> Self:
        steps = None if self._steps is None else self._steps[:, rows]
        return copy(self)._hold(self._flips[:, rows], steps, self._sums[..., rows])

    def in_float64(self) -> Self:
        flips, steps = self._flips.double(), None if self._steps is None else self._steps.double()
        return copy(self)._hold(flips, steps, self._sum_over_flips(flips))

    def distances(self, others: Self) -> Distances:
        mine, theirs = (self.backend.astype(each._counts, "float32") for each in (self, others))
        differing = as_tensor(mine[..., None] + theirs[:, None])
        differing.baddbmm_(self._flips.float(), others._flips.float().mT, alpha=-2)
        in_pairs = None
        if self._steps is not None and others._steps is not None:
            # Where two neighbours differ, so do two of these: the first, the second, and the step
            # between them. The bits at the ends are in one pair each, and the others in two.
            halves = self._steps.new_full((self.variables + 1,), 0.5, dtype=torch.float32)
            halves[:: self.variables] = -0.5
            my_steps, their_steps = self._steps.float() * halves, others._steps.float()
            in_pairs = differing + my_steps.sum(2, keepdim=True)
            in_pairs += (their_steps @ halves)[:, None]
            in_pairs.baddbmm_(my_steps, their_steps.mT, alpha=-2)
        sizes = self.variables, self.categories
        return Distances(self.backend, differing, in_pairs, self._balance, others._balance, *sizes)

    def expectation(self, duals: BackendArray) -> tuple[BackendArray, BackendArray]:
        variables, sign, means, squares = self.variables, self._sign, self._means, self._squares
        one = means.sum(1)[:, None] - 2 * self._counts + 4 * self._rare_flipped
        two = squares.sum(1)[:, None]
        three = dot_rows(means, squares)[:, None] - 2 * (self._counts - self._cubes_lost)
        value, constant, linear, quadratic = interactions(duals, one, two, three, variables)
        linked = self._steps is not None and variables > 1
        weights = [constant[:, None], quadratic[:, None], *[duals[:, 3:4]] * linked]
        totals = self._spin_totals(self.backend.xp.concatenate(weights, 1), self._flips)
        slopes = totals[:, 0] + squares * totals[:, 1]
        if self._steps is not None and linked:
            joint = self._spin_totals(duals[:, 3:4], self._steps)[:, 0, 1:-1]
            share, alone = 1 / (4 * (variables - 1)), totals[:, 2]
            by_left = alone[:, :-1] + joint * means[:, 1:]
            slopes[:, :-1] += share * by_left
            slopes[:, 1:] += share * (alone[:, 1:] + joint * means[:, :-1])
            terms = by_left * means[:, :-1] + alone[:, 1:] * means[:, 1:]
            value += share * terms.sum(1) + duals[:, 3].sum(1) / 4

        strength = dot_rows(duals[:, 4], self._balance) / (2 * balance_deviation(variables, 2))
        net = dot_rows(sign, means)
        value += strength * (net * net - two[:, 0]) / 2
        slopes += means * (linear.sum(1) - strength)[:, None]
        slopes *= sign
        slopes += (strength * net)[:, None]
        slopes *= self._rare * (1 + means)
        return value, slopes

    def events(self, weights: BackendArray) -> Iterator[Events]:
        # A row at the mode adds nothing, but may weigh so much that the others would underflow.
        totals = self._totals(weights * (self._counts > 0)[:, None], self._flips)
        yield Events(slice(None), -self._sign, self._rare, totals)

    def score_products(self, rows: BackendArray) -> BackendArray:
        backend, rare = self.backend, self._rare
        shared = as_tensor(backend.pick(backend.view(self._flips), rows)) @ self._flips.mT
        mine = dot_rows(rare, rare)[:, None] - backend.pick(self._rare_flipped, rows)
        return backend.view(shared) + (mine[..., None] - self._rare_flipped[:, None])

    def first_variable(self) -> Tensor:
        return self._flips[..., 0]

    def spread(self) -> BackendArray:
        rare = self._rare
        return (2 * (rare.sum(1) - dot_rows(rare, rare)) + 1) / self.variables

    def _totals(self, weights: BackendArray, table: Tensor) -> BackendArray:
        """[B, C, D]: Σ_i weights[c, i] table[i, d]. They are scaled into the range of float32."""
        scale = self.backend.xp.amax(abs(weights), 2)[..., None] + TINY
        return self.backend.view(as_tensor(weights / scale).to(table.dtype) @ table) * scale

    def _spin_totals(self, weights: BackendArray, flips: Tensor) -> BackendArray:
        totals = self._totals(-2 * weights, flips)
        totals += weights.sum(2)[..., None]
        return totals

    def _sum_over_flips(self, flips: Tensor) -> BackendArray:
        """[4, B, N]: each row's number of flips, their sums of `rare` and of 1 − mean³, and the
        row's balance. The two sums are small at peaked logits, so they keep their digits."""
        backend, sign, variables = self.backend, self._sign, self.variables
        tables = backend.view(flips.new_ones(len(flips), 4, variables))
        tables[:, 1], tables[:, 2], tables[:, 3] = self._rare, 1 - self._means * self._squares, sign
        sums = backend.astype(backend.view(as_tensor(tables) @ flips.mT), "float64").swapaxes(0, 1)
        net = sign.sum(1)[:, None] - 2 * sums[3]
        sums[3] = (net * net - variables) / (4 * balance_deviation(variables, 2))
        return sums
