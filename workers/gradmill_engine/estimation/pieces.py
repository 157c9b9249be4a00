"""Answered rows that are kept on the host: until all are in, or to be told with others.

A chunk's rows never depend on the device, so several may be joined and sent to a GPU for the tell.
Nothing stays there afterwards, so if it turns out to be full, the CPU takes over at no loss.
"""

import logging
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import map_arrays
from gradmill_engine.backend.devices import CPU, is_out_of_memory
from gradmill_engine.estimation.questions import Draw
from gradmill_engine.estimation.schedule import blocks_that_fit, choose_block
from gradmill_engine.interface import Context, Estimator, Feedback, Findings, Rows
from gradmill_protocol.work.plans import BLOCK_ELEMENTS

T = TypeVar("T")

# A fit is several hundred launches, which take as long as a CPU does for up to a block.
LEAST_ELEMENTS = BLOCK_ELEMENTS

_log = logging.getLogger(__name__)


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


class Offload:
    """Sends tells to a GPU, for an estimation whose rows and results are on the host."""

    def __init__(self, device: torch.device, blocks_per_chunk: int | None) -> None:
        """With `blocks_per_chunk`, every tell goes to `device`, in chunks of that size."""
        self.gpu = None if device == CPU else device
        self._forced = blocks_per_chunk
        self.blocks = blocks_per_chunk or blocks_that_fit(device, most=sys.maxsize)
        """The most that one tell may hold."""

    def run(self, context: Context, compute: Callable[[torch.device | None], T]) -> T:
        """`compute` is given the GPU if this context's work repays its launches, and else None."""
        if self.gpu and (self._forced or _elements_of(context) > LEAST_ELEMENTS):
            try:
                return compute(self.gpu)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                _log.warning("The GPU is full, so the CPU finishes this request.")
                self.gpu, self.blocks = None, 1
        return compute(None)


def tell_on(
    gpu: torch.device | None, estimator: Estimator, context: Context, rows: Rows, feedback: Feedback
) -> Findings:
    # Of the moments that are still to be merged, only those of a fit are worth the trip.
    if gpu is None or not (context.whole or estimator.pooling):
        return estimator.tell(context, rows, feedback)

    def send(array: Any) -> Any:
        return array.to(gpu, non_blocking=True) if isinstance(array, Tensor) else array

    context, rows, feedback = map_arrays(send, (context, rows, feedback))
    context.learned = map_arrays(send, context.learned)
    findings = estimator.tell(context, rows, feedback)
    if context.whole:
        findings.moments = findings.moments.summarise()
    return map_arrays(Tensor.cpu, findings)


def _elements_of(context: Context) -> int:
    each = context.replicates * context.plan.elements + context.distribution.layout.parameters
    return len(context.problems) * each
