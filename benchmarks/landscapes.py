"""Families of rewards whose expectation under independent variables has a closed form.

Each gives `reward(x)` for integer rows `[..., D]`, and `conditional(p)`: for probabilities
`[..., D, K]`, the expected reward given that variable d takes category k, in the same shape.
"""

from dataclasses import dataclass
from string import ascii_lowercase
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


class Landscape(Protocol):
    def reward(self, x: Integers) -> Floats: ...

    def conditional(self, p: Floats) -> Floats: ...


@dataclass(frozen=True)
class Tables:
    """A constant plus lookups: `tables[j]` has one axis for each variable in `scopes[j]`."""

    scopes: list[tuple[int, ...]]
    tables: list[Floats]
    constant: float = 0.0

    def reward(self, x: Integers) -> Floats:
        total = np.full(x.shape[:-1], self.constant)
        for scope, table in zip(self.scopes, self.tables, strict=True):
            total += table[tuple(x[..., variable] for variable in scope)]
        return total

    def conditional(self, p: Floats) -> Floats:
        lift = np.zeros_like(p)
        expected = np.full(p.shape[:-2], self.constant)
        for scope, table in zip(self.scopes, self.tables, strict=True):
            axes = ascii_lowercase[: len(scope)]
            for kept, variable in zip(axes, scope, strict=True):
                others = [(a, v) for a, v in zip(axes, scope, strict=True) if a != kept]
                formula = ",".join([axes, *(f"...{a}" for a, _ in others)]) + f"->...{kept}"
                given = np.einsum(formula, table, *(p[..., v, :] for _, v in others))
                mean = (given * p[..., variable, :]).sum(-1)
                lift[..., variable, :] += given - mean[..., None]
            expected += mean
        return lift + expected[..., None, None]


@dataclass(frozen=True)
class Quadratic:
    """`constant + linear · x + Σ_{i<j} coupling[i, j] x_i x_j` on bits; `coupling` is symmetric."""

    linear: Floats
    coupling: Floats
    constant: float = 0.0

    def _at(self, x: Floats) -> Floats:
        return np.asarray(self.constant + (x * (self.linear + x @ self.coupling / 2)).sum(-1))

    def reward(self, x: Integers) -> Floats:
        return self._at(x.astype(np.float64))

    def conditional(self, p: Floats) -> Floats:
        on = p[..., 1]
        slope = self.linear + on @ self.coupling
        return self._at(on)[..., None, None] + np.stack([-on * slope, p[..., 0] * slope], -1)


@dataclass(frozen=True)
class Waves:
    """`Σ_j Re(amplitudes[j] exp(i frequencies[j] · x))` on bits: interactions of every order."""

    frequencies: Floats
    amplitudes: NDArray[np.complex128]

    def reward(self, x: Integers) -> Floats:
        return np.cos(x @ self.frequencies.T + np.angle(self.amplitudes)) @ np.abs(self.amplitudes)

    def conditional(self, p: Floats) -> Floats:
        turn = np.exp(1j * self.frequencies)
        characteristic = p[..., None, :, 0] + p[..., None, :, 1] * turn
        whole = self.amplitudes * characteristic.prod(-1)
        without = whole[..., None] / characteristic
        return np.stack([without.sum(-2).real, (without * turn).sum(-2).real], -1)


@dataclass(frozen=True)
class Quorum:
    """1 when at least `needed` variables equal their entry of `target`, otherwise 0."""

    target: Integers
    needed: int

    def reward(self, x: Integers) -> Floats:
        return np.asarray((x == self.target).sum(-1) >= self.needed, dtype=np.float64)

    def conditional(self, p: Floats) -> Floats:
        count = len(self.target)
        is_target = np.arange(p.shape[-1]) == self.target[:, None]
        match = (p * is_target).sum(-1)
        # Row d holds the distribution of the number of matches among the variables other than d.
        matches = np.zeros((*match.shape, count + 1))
        matches[..., 0] = 1
        for variable in range(count):
            chance = (match[..., variable, None] * (np.arange(count) != variable))[..., None]
            matches = (1 - chance) * matches + chance * np.roll(matches, 1, -1)
        paid_anyway = matches[..., self.needed :].sum(-1, keepdims=True)
        return np.asarray(paid_anyway + is_target * matches[..., self.needed - 1, None])
