"""Rows on their way to a reward, and rewards on their way back, cut to any length."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmill_engine import Question
from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.wire.tensors import Array


@dataclass(frozen=True, slots=True)
class RowBatch:
    problems: Array
    values: Array
    """The samples, or the points when `with_gradients`."""
    weights: Array | None
    with_gradients: bool
    minibatch_seeds: Array | None = None
    """With `per_example`: one for each problem of the request, whichever rows these are."""

    def __len__(self) -> int:
        return len(self.problems)

    @property
    def expected(self) -> Expected:
        point_shape = self.values.shape[1:] if self.with_gradients else None
        return Expected(len(self), point_shape, per_example=self.minibatch_seeds is not None)

    def document(self, call_id: str, context: Any) -> dict[str, Any]:
        seeds = self.minibatch_seeds
        return {
            "id": call_id,
            "context": context,
            "problems": self.problems,
            "points" if self.with_gradients else "samples": self.values,
            "weights": self.weights,
        } | ({} if seeds is None else {"minibatch_seeds": seeds})


def rows_of(questions: Sequence[Question], minibatch_seeds: Array | None = None) -> RowBatch:
    with_gradients = questions[0].points is not None
    pieces = [(q.problems, q.points if with_gradients else q.samples, q.weights) for q in questions]
    problems, values, weights = _join(pieces)
    return RowBatch(problems, values, weights, with_gradients, minibatch_seeds)


def _join(pieces: Sequence[tuple[Any, ...]]) -> tuple[Array, ...]:
    return pieces[0] if len(pieces) == 1 else tuple(map(np.concatenate, zip(*pieces, strict=True)))


def digest_of(*arrays: Array | None) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Spool:
    """Parallel arrays, first in, first out: added in pieces of one length, taken in another."""

    def __init__(self) -> None:
        self._pieces: deque[tuple[Array, ...]] = deque()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, *columns: Array) -> None:
        if count := len(columns[0]):
            self._pieces.append(columns)
            self._length += count

    def take(self, count: int) -> tuple[Array, ...]:
        """The oldest `count` rows, of which there must be at least one."""
        self._length -= count
        taken = []
        while count:
            piece = self._pieces.popleft()
            if len(piece[0]) > count:
                self._pieces.appendleft(tuple(column[count:] for column in piece))
                piece = tuple(column[:count] for column in piece)
            taken.append(piece)
            count -= len(piece[0])
        return _join(taken)
