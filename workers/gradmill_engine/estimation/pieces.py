"""Answered rows that are kept on the host: until all are in, or to be computed with others."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import map_arrays
from gradmill_engine.estimation.questions import Draw
from gradmill_engine.estimation.schedule import choose_block
from gradmill_engine.interface import Context, Estimator, Feedback, Rows

T = TypeVar("T")


@dataclass(slots=True)
class Piece:
    """One chunk's rows and answers."""

    context: Context
    rows: Rows
    feedback: Feedback
    sources: Tensor
    """[B, N]: the place of each row's evaluation among all that were sent out, or -1."""

    @classmethod
    def of(cls, draw: Draw, feedback: Feedback, sources: Tensor | None) -> Self:
        rows, rewards = draw.rows, feedback.rewards
        assert rows is not None
        weights = torch.as_tensor(rows.weights, dtype=rewards.dtype)
        if sources is None:
            sources = torch.tensor(-1).expand_as(rewards)
        rows = replace(rows, weights=weights.expand_as(rewards))
        return cls(draw.context, rows, feedback, sources)

    @property
    def weights(self) -> Tensor:
        assert isinstance(self.rows.weights, Tensor)
        return self.rows.weights

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply a selection of rows to every tensor."""
        return type(self)(
            self.context, *map_arrays(change, (self.rows, self.feedback, self.sources))
        )


def kind_of(estimator: Estimator, context: Context, piece: Piece | None = None) -> Hashable:
    """Chunks of one kind can be asked, or given their `piece` told, as one."""
    rows, tensors = piece.rows if piece else None, list(context.remembered.values())
    if piece:
        answers = piece.feedback
        tensors += [t for t in (answers.rewards, answers.minibatch_shifts) if t is not None]
    return (
        (context.plan, context.first_replicate, context.replicates, context.samples),
        (estimator.variant(context, rows), *(tensor.shape[1:] for tensor in tensors)),
        # What is fitted to a reward's gradients may be shared by the problems of a chunk.
        context.problems[0] if rows and rows.points is not None else None,
    )


def batches(items: Iterable[tuple[Hashable, Context, T]], blocks: int) -> Iterator[list[T]]:
    """Items of one kind, whose contexts together fill no more than so many blocks."""
    open_batches: dict[Hashable, tuple[int, list[T]]] = {}
    for kind, context, item in items:
        room, batch = open_batches.get(kind, (0, []))
        if room < len(context.problems):
            if batch:
                yield batch
            room, batch = blocks * problems_in_a_block(context), []
        batch.append(item)
        open_batches[kind] = room - len(context.problems), batch
    yield from (batch for _, batch in open_batches.values())


def problems_in_a_block(context: Context) -> int:
    return choose_block(context.plan, context.distribution.layout.working_size).problems
