"""The one loop behind every route: ask, get rewards, tell, a chunk at a time."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.choice import backend_for
from gradmill_engine.diagnostics.observations import Observations
from gradmill_engine.diagnostics.replies import build_reply
from gradmill_engine.diagnostics.results import Results
from gradmill_engine.distributions import open_distribution
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.estimators.registry import choose_estimator
from gradmill_engine.interface import Answers, Context, Moments, Rows, Summary
from gradmill_engine.randomness.blocks import Chunk
from gradmill_engine.randomness.noise import Noise
from gradmill_engine.runs.fusing import fuse
from gradmill_engine.runs.learning import Learning
from gradmill_engine.runs.questions import Question, pose, recall
from gradmill_engine.runs.schedule import BLOCK_ELEMENTS, FusedSchedule, Schedule, blocks_that_fit
from gradmill_engine.runs.tables import TableReward, join_answers
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.validation.budget import answers_in_closed_form, row_cost
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate, Tables


class Run:
    """One estimate, or several with the same `fuse_key`.

    For a table, call `advance` `steps` times. For any other reward, `ask` each step and `tell`
    its answers in order; asks may run ahead, and a new run can be told a stored question.
    Then take the `replies`. `blocks_per_chunk` trades memory for speed and changes no draw.
    """

    def __init__(
        self,
        estimates: Sequence[Estimate],
        device: torch.device,
        blocks_per_chunk: int | None = None,
    ) -> None:
        self._estimates, self._device = estimates, device
        self._backend = backend_for(device)
        self._estimate = estimate = estimates[0] if len(estimates) == 1 else fuse(estimates)
        self._estimator = choose_estimator(estimates[0])
        self._plan = self._estimator.plan(estimates[0])
        ends = accumulate((each.policy.problems for each in estimates), initial=0)
        self._shares = [slice(start, stop) for start, stop in pairwise(ends)]
        self._schedule = self._make_schedule(blocks_per_chunk)
        self._parts = self._parts_of_a_chunk()
        self.steps = self._schedule.steps * self._parts
        self._evaluating: tuple[Rows, list[Answers]] | None = None
        self._told = 0
        self._learning = Learning(self._estimator.learner, estimate, device)
        self._results = Results(estimate.policy, estimate.full_diagnostics, self._backend)
        self._opened: tuple[slice, Distribution, TableReward | None] | None = None
        self._moments: Moments | None = None
        self._observed: Observations | None = None
        self._first_answers: Answers | None = None

    # Here and below: an overflow is caught in the finished figures, as it is on a GPU.
    @np.errstate(all="ignore")
    def advance(self) -> None:
        """Take the next step with a table reward."""
        chunk = self._schedule.chunk(self._told)
        context, tables = self._open(chunk)
        assert tables is not None
        if answers_in_closed_form(self._estimate.estimator, self._estimate.reward):
            summary, value = tables.solve()
            observed = Observations.without_rows(value, self._backend)
            self._results.add(chunk.problems, summary, observed, context.distribution, 1)
            self._told += 1
            return
        rows, parts = self._evaluating or (self._ask(chunk, context), [])
        parts.append(tables.answer(rows, len(parts), self._parts))
        self._evaluating = (rows, parts) if len(parts) < self._parts else None
        if self._evaluating:
            return
        answers, evaluations = join_answers(parts, rows.live), None
        if skipped := self._rows_already_answered(chunk):
            live = torch.ones_like(answers.rewards) if rows.live is None else rows.live
            evaluations = live[:, skipped:].sum(1)
        self._tell(chunk, context, rows, answers, evaluations)

    def ask(self, step: int) -> Question:
        estimate, chunk = self._estimate, self._schedule.chunk(step)
        rows = self._ask(chunk, self._open(chunk)[0])
        # Where the objective is over groups of rows, callers must see the groups whole.
        merge = estimate.reward.deterministic and not CATALOG[estimate.estimator].other_objective
        skipped = self._rows_already_answered(chunk)
        return pose(step, rows, estimate.policy, chunk.problems.start, skipped, merge)

    @np.errstate(all="ignore")
    def tell(self, question: Question, rewards: Array, gradients: Array | None = None) -> None:
        assert question.step == self._told, "questions must be told in order"
        chunk, policy = self._schedule.chunk(question.step), self._estimate.policy
        rows, answers, evaluations = recall(question, rewards, gradients, policy, self._device)
        if self._plan.shared_rows:
            self._share_answers(answers, self._rows_already_answered(chunk))
        self._tell(chunk, self._open(chunk)[0], rows, answers, evaluations)

    def replies(self) -> list[dict[str, Any]]:
        assert self._told == self._schedule.steps, "the run is not finished"
        columns, details = self._results.finish(), self._results.details()
        replies = [
            build_reply(estimate, self._estimator, share, columns, details)
            for estimate, share in zip(self._estimates, self._shares, strict=True)
        ]
        if self._estimate.state is not None:
            replies[0]["state"] = self._learning.next_state()
        return replies

    def _make_schedule(self, blocks_per_chunk: int | None) -> Schedule | FusedSchedule:
        estimate, policy = self._estimate, self._estimate.policy
        if len(self._estimates) > 1:
            return FusedSchedule([each.seed for each in self._estimates], self._shares, self._plan)
        if not isinstance(estimate.reward, Tables):
            # The rows that a caller sees must not depend on the device that chose them.
            blocks_per_chunk = 1
        span = blocks_per_chunk or blocks_that_fit(self._device)
        return Schedule(estimate.seed, policy.problems, policy.layout.parameters, self._plan, span)

    def _parts_of_a_chunk(self) -> int:
        """Tables that cost far more than drawing the rows are read over several steps."""
        estimate, plan = self._estimate, self._plan
        needs_gradients = CATALOG[estimate.estimator].needs_gradients
        cost = row_cost(estimate.reward, estimate.policy.layout.distribution in needs_gradients)
        if not cost:
            return 1
        chunk = self._schedule.chunk(0)
        rows = chunk.replicates * plan.rows
        parts = chunk.problems.stop * rows * cost // (2 * BLOCK_ELEMENTS * len(chunk.blocks))
        return max(1, min(parts, rows))

    def _open(self, chunk: Chunk) -> tuple[Context, TableReward | None]:
        estimate, problems = self._estimate, chunk.problems
        if self._opened is None or self._opened[0] != problems:
            distribution: Any = open_distribution(estimate.policy, problems, self._device)
            tables = None
            if isinstance(estimate.reward, Tables):
                tables = TableReward(estimate.reward, problems, distribution)
            self._opened = problems, distribution, tables
        ids = estimate.problem_ids if estimate.batched else [""]
        context = Context(
            distribution=self._opened[1],
            options=estimate.options,
            plan=self._plan,
            first_problem=problems.start,
            first_replicate=chunk.first_replicate,
            replicates=chunk.replicates,
            samples=estimate.samples,
            deterministic=estimate.reward.deterministic,
            learned=self._learning.learned,
            learning=estimate.state is not None,
            labels=None if ids is None else ids[problems],
        )
        return context, self._opened[2]

    def _ask(self, chunk: Chunk, context: Context) -> Rows:
        state = self._estimate.state
        return self._estimator.ask(context, Noise(chunk, state.step if state else 0, self._device))

    def _tell(
        self,
        chunk: Chunk,
        context: Context,
        rows: Rows,
        answers: Answers,
        evaluations: Tensor | None,
    ) -> None:
        observed = Observations.of(rows, answers.rewards, evaluations, context.distribution)
        self._observed = observed = self._observed.merge(observed) if self._observed else observed
        findings = self._estimator.tell(context, rows, answers)
        self._learning.take(findings.lessons)
        self._told += 1
        summary = findings.moments
        if not isinstance(summary, Summary):
            self._moments = summary if self._moments is None else self._moments.merge(summary)
            if chunk.first_replicate + chunk.replicates < self._plan.replicates:
                return
            summary = self._moments.summarise()
        replicates = self._plan.replicates
        self._results.add(chunk.problems, summary, observed, context.distribution, replicates)
        self._moments = self._observed = None

    def _rows_already_answered(self, chunk: Chunk) -> int:
        return self._plan.shared_rows if chunk.first_replicate else 0

    def _share_answers(self, answers: Answers, skipped: int) -> None:
        first = self._first_answers
        if not skipped or first is None:
            self._first_answers = answers
            return
        answers.rewards[:, :skipped] = first.rewards[:, :skipped]
        if answers.gradients is not None and first.gradients is not None:
            answers.gradients[:, :skipped] = first.gradients[:, :skipped]


def estimate_from_tables(
    estimates: Sequence[Estimate], device: torch.device, blocks_per_chunk: int | None = None
) -> list[dict[str, Any]]:
    """A whole run at once, for callers with nothing to do between its chunks."""
    run = Run(estimates, device, blocks_per_chunk)
    for _ in range(run.steps):
        run.advance()
    return run.replies()
