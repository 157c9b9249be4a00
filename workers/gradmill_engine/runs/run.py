"""A run: an open-ended source of draws, which turns their rewards into replies."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from gradmill_engine.backend.choice import backend_for
from gradmill_engine.diagnostics.observations import Observations
from gradmill_engine.diagnostics.replies import build_reply
from gradmill_engine.diagnostics.results import Results
from gradmill_engine.distributions import open_distribution
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.estimators.registry import choose_estimator
from gradmill_engine.interface import Answers, Context, Moments, Summary
from gradmill_engine.randomness.blocks import Chunk
from gradmill_engine.randomness.noise import Noise
from gradmill_engine.runs.fusing import fuse
from gradmill_engine.runs.learning import Learning
from gradmill_engine.runs.questions import Answer, Answered, Draw, Question, Solution, recall
from gradmill_engine.runs.schedule import FusedSchedule, Schedule, blocks_that_fit, choose_block
from gradmill_protocol.catalog.workload import answers_in_closed_form
from gradmill_protocol.work.estimates import Estimate, Tables
from gradmill_protocol.work.plans import RunPlan


class Run:
    """One estimate, or several with the same `fuse_key`.

    `ask` for draws and `tell` their rewards in the same order, until the run is `done`; then take
    its `replies`. Asks may run ahead of tells. A new run that is given an earlier one's `plan`
    makes the same draws, and can be told the earlier one's stored questions instead.
    `blocks_per_chunk` trades memory for speed and changes no draw.
    """

    def __init__(
        self,
        estimates: Sequence[Estimate],
        device: torch.device,
        blocks_per_chunk: int | None = None,
        plan: RunPlan | None = None,
    ) -> None:
        self._estimates, self._device = estimates, device
        self.estimate = estimate = estimates[0] if len(estimates) == 1 else fuse(estimates)
        self._estimator = choose_estimator(estimates[0], plan.recipe if plan else None)
        if plan is None:
            budget = self._estimator.plan(estimates[0])
            block = choose_block(budget, estimate.policy.layout.working_size)
            plan = RunPlan(self._estimator.recipe, budget, block)
        self.plan = plan
        ends = accumulate((each.policy.problems for each in estimates), initial=0)
        self._shares = [slice(start, stop) for start, stop in pairwise(ends)]
        self._schedule = self._make_schedule(blocks_per_chunk)
        self._asked = self._told = 0
        self._learning = Learning(self._estimator.learner, estimate, device)
        self._backend = backend_for(device)
        self._results = Results(estimate, self._backend)
        self._opened: tuple[slice, Distribution] | None = None
        self._moments: Moments | None = None
        self._observed: Observations | None = None
        self._first_answers: Answers | None = None

    @property
    def done(self) -> bool:
        return self._told == self._schedule.chunks

    @property
    def can_ask(self) -> bool:
        """Whether there is another draw, without more rewards being told first."""
        return self._asked < self._schedule.chunks

    def progress(self, begun: float = 0.0) -> float:
        """From 0 to 1. `begun` is the share of the next draw's rows that have their rewards."""
        return (self._told + begun) / self._schedule.chunks

    # Here and below: an overflow is caught in the finished figures, as it is on a GPU.
    @np.errstate(all="ignore")
    def ask(self) -> Draw | None:
        """The next draw, if `can_ask`."""
        if not self.can_ask:
            return None
        estimate, draw = self.estimate, self._blank_draw(self._asked)
        if not answers_in_closed_form(estimate.estimator, estimate.reward):
            noise = Noise(draw.chunk, estimate.state.step if estimate.state else 0, self._device)
            draw.rows = self._estimator.ask(draw.context, noise)
        self._asked += 1
        return draw

    def recall(self, question: Question, answer: Answer) -> Answered:
        """An outside reward's answer, in the form that `tell` takes."""
        draw = self._blank_draw(question.index)
        draw.rows, answers, spent = recall(question, answer, self.estimate.policy, self._device)
        if self.plan.budget.shared_rows:
            self._share_answers(answers, draw.rows_answered)
        return Answered(draw, answers, spent)

    @np.errstate(all="ignore")
    def tell(self, answered: Answered) -> None:
        draw, answers, evaluations = answered
        assert draw.index == self._told, "draws must be told in order"
        self._told += 1
        self._asked = max(self._asked, self._told)
        chunk, distribution = draw.chunk, draw.context.distribution
        if isinstance(answers, Solution):
            observed = Observations.without_rows(answers.expected_reward, self._backend)
            self._results.add(chunk.problems, answers.summary, observed, distribution, 1)
            return
        assert draw.rows is not None
        observed = Observations.of(draw.rows, answers.rewards, evaluations, draw.context)
        self._observed = observed = self._observed.merge(observed) if self._observed else observed
        findings = self._estimator.tell(draw.context, draw.rows, answers)
        self._learning.take(findings.lessons)
        summary, replicates = findings.moments, self.plan.budget.replicates
        if not isinstance(summary, Summary):
            self._moments = summary if self._moments is None else self._moments.merge(summary)
            if chunk.first_replicate + chunk.replicates < replicates:
                return
            summary = self._moments.summarise()
        self._results.add(chunk.problems, summary, observed, distribution, replicates)
        self._moments = self._observed = None

    def replies(self) -> list[dict[str, Any]]:
        assert self.done, "the run is not finished"
        columns, details = self._results.finish(), self._results.details()
        replies = [
            build_reply(estimate, self._estimator, share, columns, details)
            for estimate, share in zip(self._estimates, self._shares, strict=True)
        ]
        if self.estimate.state is not None:
            replies[0]["state"] = self._learning.next_state()
        return replies

    def _make_schedule(self, blocks_per_chunk: int | None) -> Schedule | FusedSchedule:
        estimate, policy = self.estimate, self.estimate.policy
        if len(self._estimates) > 1:
            seeds = [each.seed for each in self._estimates]
            return FusedSchedule(seeds, self._shares, self.plan.budget)
        if not isinstance(estimate.reward, Tables):
            # The rows that a caller sees must not depend on the device that chose them.
            blocks_per_chunk = 1
        span = blocks_per_chunk or blocks_that_fit(self._device)
        return Schedule(estimate.seed, policy.problems, policy.layout.working_size, self.plan, span)

    def _blank_draw(self, index: int) -> Draw:
        chunk = self._schedule.chunk(index)
        rows_answered = self.plan.budget.shared_rows if chunk.first_replicate else 0
        return Draw(index, chunk, self._context(chunk), None, rows_answered)

    def _context(self, chunk: Chunk) -> Context:
        estimate, problems = self.estimate, chunk.problems
        if self._opened is None or self._opened[0] != problems:
            self._opened = problems, open_distribution(estimate.policy, problems, self._device)
        ids = estimate.problem_ids if estimate.batched else [""]
        return Context(
            distribution=self._opened[1],
            options=estimate.options,
            plan=self.plan.budget,
            first_problem=problems.start,
            first_replicate=chunk.first_replicate,
            replicates=chunk.replicates,
            samples=estimate.samples,
            deterministic=estimate.reward.deterministic,
            learned=self._learning.learned,
            learning=estimate.state is not None,
            labels=None if ids is None else ids[problems],
        )

    def _share_answers(self, answers: Answers, shared: int) -> None:
        """Later chunks list the shared rows too, and take their rewards from the first."""
        first = self._first_answers
        if not shared or first is None:
            self._first_answers = answers
            return
        answers.rewards[:, :shared] = first.rewards[:, :shared]
        if answers.gradients is not None and first.gradients is not None:
            answers.gradients[:, :shared] = first.gradients[:, :shared]
