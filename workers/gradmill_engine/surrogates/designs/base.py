"""What a surrogate and its error bars need from N rows of each of B problems."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

from torch import Tensor

from gradmill_engine.backend.arrays import Backend, BackendArray
from gradmill_engine.surrogates.kernels import Distances


class Events(NamedTuple):
    """For some variables' logits, each one's score written as sign x (event − chance).

    The event is that the logit's category is drawn or, for a variable's likeliest category, that it
    is not. Sums over such events keep their digits however peaked the logits are.
    """

    variables: slice
    sign: BackendArray
    chance: BackendArray
    totals: BackendArray
    """[B, C, ...]: each kind of weight, summed over the rows in which the event happened."""


class Design(ABC):
    backend: Backend
    variables: int
    categories: int

    @abstractmethod
    def take(self, rows: slice) -> Self:
        """The same rows of every problem. Nothing is copied."""

    def in_float64(self) -> Self:
        """The same design in float64, for a fit so close that float32 would add to its error."""
        return self

    @abstractmethod
    def distances(self, others: Self) -> Distances: ...

    @abstractmethod
    def expectation(self, duals: BackendArray) -> tuple[BackendArray, BackendArray]:
        """The mean of Σ duals[c, i] part_c(x, row i) and its gradient, for duals [B, parts, N].

        Every part is linear in each variable, so its mean is its value at the mean of each m_d.
        """

    @abstractmethod
    def events(self, weights: BackendArray) -> Iterator[Events]:
        """Sum weights [B, C, N] by event, for a bounded number of logits at a time."""

    @abstractmethod
    def score_products(self, rows: BackendArray) -> BackendArray:
        """[B, V, N]: the inner products of the scores of `rows` [B, V] with those of all."""

    @abstractmethod
    def first_variable(self) -> Tensor:
        """[B, N]: equal where the rows agree on it."""

    @abstractmethod
    def spread(self) -> BackendArray:
        """[B]: the chance that two draws differ on a variable, plus that of one forced change.
        Peaked logits show less of a reward's variation, so penalties are in this unit."""
