"""What a surrogate and its error bars need from N rows of each of B problems."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gradmill_engine.distributions.base import Quantity
from gradmill_engine.surrogates.kernels import Distances


class Events(NamedTuple):
    """For some variables' logits, each one's score written as sign x (event − chance).

    The event is that the logit's category is drawn or, for a variable's likeliest category, that it
    is not. Sums over such events keep their digits however peaked the logits are.
    """

    variables: slice
    sign: Tensor
    chance: Tensor
    totals: Tensor
    """[B, C, ...]: each kind of weight, summed over the rows in which the event happened."""


class Design(ABC):
    variables: int
    categories: int

    @abstractmethod
    def take(self, rows: slice | Tensor) -> Self:
        """The same rows of every problem, or indices [B, n]."""

    @abstractmethod
    def distances(self, others: Self, *, neighbours: bool) -> Distances: ...

    @abstractmethod
    def expectation(self, duals: Tensor, *, neighbours: bool) -> Quantity:
        """Of Σ duals[c, i] part_c(x, row i), for duals [B, parts, N].

        Every part is linear in each variable, so its mean is its value at the mean of each m_d.
        """

    @abstractmethod
    def events(self, weights: Tensor) -> Iterator[Events]:
        """For weights [B, C, N], a bounded number of logits at a time."""

    @abstractmethod
    def score_products(self, others: Self) -> Tensor:
        """[B, N, M]: the inner products of these rows' scores with the other rows'."""

    @abstractmethod
    def first_variable(self) -> Tensor:
        """[B, N]: equal where the rows agree on it."""

    @abstractmethod
    def spread(self) -> Tensor:
        """[B]: the chance that two draws differ on a variable, plus that of one forced change.
        Peaked logits show less of a reward's variation, so penalties are in this unit."""


def take_rows(table: Tensor, rows: slice | Tensor) -> Tensor:
    """Of a table [B, N, D]."""
    if isinstance(rows, slice):
        return table[:, rows]
    # Whole rows are copied several times as fast as `gather` picks their entries.
    starts = torch.arange(len(table), device=table.device)[:, None] * table.shape[1]
    taken = table.flatten(0, 1).index_select(0, (starts + rows).flatten())
    return taken.view(*rows.shape, table.shape[2])
