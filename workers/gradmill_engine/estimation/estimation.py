"""The course of a request: draws go out, and their rewards become replies."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import joined, map_arrays, selected
from gradmill_engine.backend.devices import CPU
from gradmill_engine.diagnostics.results import Finished
from gradmill_engine.estimation.analysis import Accumulator, GroupEstimate, analyse
from gradmill_engine.estimation.contexts import Contexts
from gradmill_engine.estimation.dropping import Group
from gradmill_engine.estimation.pieces import Offload, Piece, batches, kind_of
from gradmill_engine.estimation.questions import Answer, Draw, Question, earnings_of, pose, recall
from gradmill_engine.estimation.report import Report
from gradmill_engine.estimation.schedule import Schedule, blocks_that_fit, fused_chunks
from gradmill_engine.estimation.tables import TableAnswerer
from gradmill_engine.interface import Estimator, Feedback, Rows
from gradmill_protocol.catalog.memory import BYTES_PER_BLOCK_ELEMENT
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.catalog.workload import answers_in_closed_form
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import EstimationPlan, RoundChunk


@dataclass(eq=False)
class Estimation:
    """One estimate, or several with the same `fuse_key`, in one round. `Rounds` adds further ones.

    `start_estimation` makes one. `advance` it until it is `done`, and then take its `replies`.
    It reads a table itself. For any other reward, its owner takes questions from `asked`, and
    appends them to `answered` in the same order. Those may also be questions that were stored by
    an earlier estimation with the same plan.

    Fused asks get one question each, which is the one that each would get alone. So any of those
    with the same key can be told together later, in the order of their estimates.
    """

    estimates: Sequence[Estimate]
    estimator: Estimator
    plan: EstimationPlan
    device: torch.device
    blocks_per_chunk: int | None

    def __post_init__(self) -> None:
        self.asked: deque[Question] = deque()
        self.answered: deque[tuple[Question, Answer]] = deque()
        self.full = False
        """Set it to stop the estimation from asking further ahead."""
        self.last_round = False
        """Set it to get the reply from the rows in hand, whatever their `precision`."""
        plan, device, reward = self.plan, self.device, self.estimates[0].reward
        # Only tables answer on a GPU. Other rows must not depend on the device that chose them.
        resident = reward.is_table and not plan.first_round
        self._contexts = Contexts(self.estimates, self.estimator, device if resident else CPU)
        self._offload = Offload(CPU, None) if resident else Offload(device, self.blocks_per_chunk)
        span = (self.blocks_per_chunk or blocks_that_fit(device)) if resident else 1
        self.estimate, self._shares = self._contexts.estimate, self._contexts.shares
        self._tables = None if reward.tables is None else TableAnswerer(self.estimate)
        self._fused, self._drops = len(self.estimates) > 1, reward.on_missing == "drop"
        self._chunks = (
            fused_chunks(self._shares, plan) if self._fused else Schedule(self.estimate, plan, span)
        )
        # Only a fit has enough arithmetic for each byte to be worth joining for a GPU.
        for_gpu = self._offload.blocks > 1 and self.estimator.pooling is not None
        whole = plan.budget.replicates <= plan.block.replicates
        self._joins = (self._fused or (for_gpu and whole)) and len(self._chunks) > 1
        self._asked = self._told = self._rows_answered = 0
        self._accumulator = Accumulator(self.estimator)
        self._drawn: deque[Draw] = deque()
        self._being_read: Draw | None = None
        self._pieces: list[Piece] = []
        self._leading: dict[int, tuple[Feedback, Tensor]] = {}

    @cached_property
    def _report(self) -> Report:
        return Report(self.estimate, self._contexts.backend)

    @property
    def done(self) -> bool:
        return self._told == len(self._chunks)

    @property
    def can_ask(self) -> bool:
        """Whether `ask` has anything to do before more rewards are told."""
        return self._asked < len(self._chunks)

    def progress(self, begun: float = 0.0) -> float:
        """From 0 to 1. `begun` is the share of the next draw's rows that have their rewards."""
        return (self._told + begun) / len(self._chunks)

    # An overflow is caught in the finished figures, as it is on a GPU.
    @np.errstate(all="ignore")
    def advance(self) -> bool:
        """Do a bounded piece of work, with no I/O. False if there is none without more answers."""
        if self.answered:
            self._recall(*self.answered.popleft())
        elif self.full or not (self._being_read or self.can_ask):
            return False
        elif draw := self._being_read or self.ask():
            if self._tables:
                self._read(self._tables, draw)
            else:
                self.asked.append(self._pose(draw))
        return True

    def ask(self) -> Draw | None:
        """The next draw. None if there is none, or if a problem was found to need no more."""
        draw = self._draw() if self.can_ask else None
        self._asked += draw is not None
        return draw

    def replies(self) -> list[dict[str, Any]]:
        assert self.done, "the estimation is not finished"
        replies = self._report.replies(self.estimator, self._shares)
        if self.estimate.state is not None:
            for reply, learning in zip(replies, self._contexts.learnings, strict=True):
                reply["state"] = learning.next_state()
        return replies

    def _read(self, tables: TableAnswerer, draw: Draw) -> None:
        self._being_read = None
        if draw.rows is None:
            self._told += 1
            self._add(draw.chunk.problems, tables.open(draw).solve())
        elif feedback := tables.read_part(draw):
            evaluations = tables.evaluations(draw, feedback.rewards.shape[1])
            self._report.results.count(draw.chunk.problems, evaluations)
            self._told += 1
            self._tell(draw, feedback, None)
        else:
            self._being_read = draw

    def _pose(self, draw: Draw) -> Question:
        if not self._fused:
            return pose(draw, self.estimate)
        estimate, share = self._shares[draw.index]
        question = pose(draw, estimate)
        question.index, question.problems = 0, question.problems - share.start
        return question

    def _recall(self, question: Question, answer: Answer) -> None:
        index, problems, memo = self._told, question.problems, question.memo
        assert self._fused or question.index == index, "questions must be answered in order"
        if self._fused:
            problems = problems + self._shares[index][1].start
        self._told, self._asked = index + 1, max(self._asked, index + 1)
        draw, sources = self._blank_draw(index, question.round), None
        earnings = earnings_of(answer, len(problems), self.estimate.reward)
        self._report.count(problems, earnings, answer.paid)
        draw.rows, feedback = recall(question, earnings, draw)
        if draw.round or self._drops or self.plan.budget.shared_rows:
            own = memo["answer_of"]
            places = np.where(own >= 0, own + self._rows_answered, memo.get("earlier_sources", -1))
            self._rows_answered += len(problems)
            self._repeat_leading_rows(draw, feedback, sources := torch.from_numpy(places))
        self._tell(draw, feedback, sources)

    def _draw(self) -> Draw | None:
        if self._fused and self._joins:
            if not self._drawn:
                self._drawn += (self._blank_draw(n, None) for n in range(len(self._chunks)))
                self._choose_rows()
            return self._drawn.popleft()
        draw = self._blank_draw(self._asked, None)
        if not answers_in_closed_form(self.estimate.estimator, self.estimate.reward):
            draw.rows = draw.estimator.ask(draw.context, self._contexts.noise(draw.chunk))
        return draw

    def _choose_rows(self) -> None:
        """For the draws in hand. Those of one kind are made together, and each gets the rows that
        it would get alone."""
        kinds = ((kind_of(d.estimator, d.context), d.rows_answered, d) for d in self._drawn)
        for batch in batches((((kind, n), draw.context, draw) for kind, n, draw in kinds), 1):
            estimator, noise = batch[0].estimator, self._contexts.noise(*(d.chunk for d in batch))
            context = joined([draw.context for draw in batch])
            earlier = [rows for draw in batch if (rows := self._rows_to_extend(draw))]
            if earlier and estimator.pooling:
                rows = estimator.pooling.extend(context, noise, joined(earlier))
            else:
                rows = estimator.ask(context, noise)
            stop = 0
            for draw in batch:
                draw.rows = selected(rows, slice(stop, stop := stop + len(draw.context.problems)))

    def _rows_to_extend(self, draw: Draw) -> Rows | None:
        return None

    def _blank_draw(self, index: int, part: RoundChunk | None) -> Draw:
        chunk, budget = self._chunks[index], self.plan.budget
        context = self._contexts.of_chunk(chunk, self.estimator, budget, self.estimate.samples)
        answered = budget.shared_rows if chunk.first_replicate else 0
        return Draw(index, chunk, self.estimator, context, None, answered)

    def _tell(self, draw: Draw, feedback: Feedback, sources: Tensor | None) -> None:
        assert draw.rows is not None
        if self._drops or self._joins:
            # A row's weight depends on how many are dropped, so a problem's chunks are kept.
            self._pieces.append(Piece.of(draw, feedback, sources))
            if draw.ends_round and (self.done or not self._waits_for_more()):
                self._analyse_pieces()
            return
        add = partial(self._accumulator.add, draw.context, draw.rows, feedback)
        self._contexts.take_lessons(draw.context.problems, self._offload.run(draw.context, add))
        if draw.ends_round:
            finished = self._accumulator.finish(draw.context)
            self._accumulator = Accumulator(self.estimator)
            self._add(draw.chunk.problems, finished)

    def _waits_for_more(self) -> bool:
        if self._fused or not self._joins:
            return self._fused
        return len(self._pieces) < min(self._offload.blocks, self._pieces_that_fit)

    @cached_property
    def _pieces_that_fit(self) -> int:
        """They wait in the memory that the price gives to the fits, which run elsewhere. So does
        their joined copy, and then their results."""
        piece, size = self._pieces[0], 0

        def count(array: Tensor) -> Tensor:
            nonlocal size
            size += array.nbytes
            return array

        map_arrays(count, piece)
        results = BYTES_PER_BLOCK_ELEMENT * piece.context.distribution.logits.numel()
        return price_of(self._shares[0][0]).working_bytes // (size + max(size, results))

    def _analyse_pieces(self) -> None:
        """They are whole problems that are to be joined, or else the chunks of one."""
        groups, self._pieces = [self._pieces], []
        if self._joins:
            kinds = ((kind_of(self.estimator, p.context, p), p.context, p) for p in groups.pop())
            groups = [[joined(batch)] for batch in batches(kinds, self._offload.blocks)]
        for pieces in groups:
            for found in analyse(self._contexts, self._offload, self.estimator, pieces):
                self._finish(found)

    def _finish(self, found: GroupEstimate) -> None:
        self._contexts.take_lessons(found.group.problems, found.lessons)
        self._add(found.group.problems, found.finished)
        if self._drops or self.plan.first_round:
            self._note_rows_used(found.group)

    def _note_rows_used(self, group: Group) -> None:
        self._report.doubtful[group.problems] = group.doubtful
        self._report.blank[group.problems] = not group.pieces
        self._report.correct_weights(*group.final_weights())

    def _add(self, problems: slice | Array, finished: Finished) -> None:
        self._report.results.add(problems, finished)

    def _repeat_leading_rows(self, draw: Draw, feedback: Feedback, sources: Tensor) -> None:
        """A draw may begin with rows that an earlier one had evaluated: shared rows, or all those
        of the rounds before."""
        problem = draw.chunk.problems.start
        if count := draw.rows_answered:
            earlier, earlier_sources = self._leading[problem]
            feedback.rewards[:, :count] = earlier.rewards[:, :count]
            sources[:, :count] = earlier_sources[:, :count]
            if feedback.gradients is not None and earlier.gradients is not None:
                feedback.gradients[:, :count] = earlier.gradients[:, :count]
        if draw.round is None:
            self._leading.clear()
        if draw.round is not None or self.plan.budget.shared_rows:
            self._leading[problem] = feedback, sources
