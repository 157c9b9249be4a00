"""Which units are credited with which terms, and how much."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from torch import Tensor

from gradmill_engine.backend.devices import to_device
from gradmill_protocol.catalog.credit_costs import is_dense
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.layout import Layout
from gradmill_protocol.work.terms import Terms, units_of


class Scopes(NamedTuple):
    """Terms are added up into columns, and each column has a scope of units."""

    column_of_term: Array
    sizes: Array
    """[columns]."""
    members: Array
    """The scopes, end to end."""
    units: int
    weights: Tensor | None = None
    """[columns, units]. By default, 1 within a scope and 0 outside it."""
    pairs: tuple[Array, Array] | None = None
    """For declared scopes: the unit and the term of each pair that the caller listed."""

    @classmethod
    def declared(cls, terms: Terms, layout: Layout) -> Self:
        """Terms with the same scope share a column. An unknown scope is every unit."""
        unit_of_variable = units_of(layout)[0]
        units = int(unit_of_variable[-1]) + 1
        pairs = np.arange(terms.count).repeat(terms.sizes.clip(0)) * units
        # Scopes mostly come in order, and then this is many times quicker than `np.unique`.
        pairs = np.sort(pairs + unit_of_variable[terms.variables], kind="stable")
        term, unit = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], units)
        ends = (8 * np.bincount(term, minlength=terms.count).cumsum()).tolist()
        listed, everything, columns = unit.tobytes(), np.arange(units).tobytes(), dict[bytes, int]()
        keys = (
            listed[start:end] if size >= 0 else everything
            for start, end, size in zip([0, *ends], ends, terms.sizes.tolist(), strict=False)
        )
        column_of_term = np.array([columns.setdefault(key, len(columns)) for key in keys])
        sizes = np.array([len(key) // 8 for key in columns])
        members = np.frombuffer(bytearray().join(columns), np.int64)
        return cls(column_of_term, sizes, members, units, pairs=(unit, term))

    @classmethod
    def learned(cls, weights: Tensor, members: Array) -> Self:
        """`members` [terms, units] says which pairs a surrogate should model."""
        columns, units = members.shape
        return cls(np.arange(columns), members.sum(1), members.nonzero()[1], units, weights)

    @classmethod
    def of_the_sum(cls, units: int) -> Self:
        return cls(np.zeros(1, np.int64), np.array([units]), np.arange(units), units)

    @property
    def columns(self) -> Array:
        """The column of each of `members`."""
        return np.arange(len(self.sizes)).repeat(self.sizes)

    @property
    def listed(self) -> Array:
        """[units, terms]: whether each is one of `pairs`."""
        assert self.pairs is not None
        listed = np.zeros((self.units, len(self.column_of_term)), bool)
        listed[self.pairs] = True
        return listed

    def add_up(self, terms: Tensor) -> Tensor:
        """[B, N, columns], from [B, N, terms]."""
        if len(self.sizes) == terms.shape[2]:
            return terms
        totals = terms.new_zeros(*terms.shape[:2], len(self.sizes))
        return totals.index_add_(2, to_device(self.column_of_term, terms.device), terms)

    def credit(self, values: Tensor) -> Tensor:
        """[..., units]: each unit's share of values [..., columns]."""
        if self.weights is not None:
            return values @ self.weights
        return self._sum_over_pairs(values, self.columns, self.members, self.units)

    def sum_over_scopes(self, values: Tensor) -> Tensor:
        """[..., columns], from values [..., units]."""
        return self._sum_over_pairs(values, self.members, self.columns, len(self.sizes))

    def _sum_over_pairs(self, values: Tensor, sources: Array, targets: Array, count: int) -> Tensor:
        pairs = tuple(to_device(each, values.device) for each in (sources, targets))
        if is_dense(len(self.members), len(self.sizes), self.units):
            matrix = values.new_zeros(values.shape[-1], count)
            return values @ matrix.index_put_(pairs, values.new_ones(()))
        sums = values.new_zeros(*values.shape[:-1], count)
        return sums.index_add_(-1, pairs[1], values.index_select(-1, pairs[0]))


Declared: TypeAlias = Callable[[], Scopes]
"""A request's `Scopes.declared`, worked out when first needed."""
