"""Turning answered chunks into finished estimates, as they come or from kept pieces.

With `precision` or dropped rows, the problems of a batch end up with different numbers of rows. So
they are estimated in groups.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from gradmill_engine.backend.arrays import as_tensor, joined, selected
from gradmill_engine.diagnostics.observations import Observations
from gradmill_engine.diagnostics.results import Finished
from gradmill_engine.distributions import open_distribution
from gradmill_engine.estimation.contexts import Contexts, add_lessons
from gradmill_engine.estimation.dropping import Group, without_missing
from gradmill_engine.estimation.pieces import Offload, Piece, problems_in_a_block, tell_on
from gradmill_engine.interface import Context, Estimator, Feedback, Moments, Rows, Summary, Tensors


class Accumulator:
    """For the chunks of some problems. They are merged as they come, so none has to be kept."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._observed: Observations | None = None
        # The estimate itself, then the same for the perturbations of the minibatch.
        self._moments: list[Moments | Summary] = []
        self._reward_shifts: Tensor | float = 0.0

    def add(
        self, context: Context, rows: Rows, feedback: Feedback, gpu: torch.device | None
    ) -> Tensors:
        """Returns the chunk's lessons for the learner. If the `gpu` fails, nothing has changed."""
        findings = tell_on(gpu, self._estimator, context, rows, feedback)
        found = [findings.moments]
        if (shifts := feedback.minibatch_shifts) is not None and shifts.shape[2]:
            shifts = shifts.movedim(2, 0)
            # A few problems are told all their perturbations at once, as further problems.
            room = problems_in_a_block(context) // len(context.problems) * context.whole
            for some in shifts.split(max(1, room)):
                shifted = Feedback((feedback.rewards + some).flatten(0, 1))
                copies = joined([(context, rows)] * len(some))
                found.append(tell_on(gpu, self._estimator, *copies, shifted).moments)
            self._reward_shifts = self._reward_shifts + (shifts * rows.weights).sum(2)
        observed = Observations.of(rows, feedback, context)
        self._observed = self._observed.merge(observed) if self._observed else observed
        if self._moments:
            count = max(len(self._moments), len(found))
            found = list(map(_merge, _padded(self._moments, count), _padded(found, count)))
        self._moments = found
        return findings.lessons

    def finish(self, context: Context) -> Finished:
        """Given the context of any chunk."""
        assert self._observed is not None
        summary, *perturbed = (moments.summarise() for moments in self._moments)
        if perturbed and summary.variance is not None:
            summary = self._with_minibatch_error(summary, perturbed, self._observed)
        if self._observed.terms is not None:
            # The expected reward is then made as its terms are, so that they add up to it.
            summary.expected_reward = None
            summary.expected_reward_variance = summary.expected_reward_allowance = None
        if summary.unseen_draws is None:
            summary.unseen_draws = context.plan.replicates
        return Finished(summary, self._observed, context.distribution)

    def _with_minibatch_error(
        self, summary: Summary, perturbed: list[Summary], observed: Observations
    ) -> Summary:
        """Add the variance between minibatches, which no number of rows reduces."""
        assert summary.variance is not None and isinstance(self._reward_shifts, Tensor)
        moves = torch.cat([each.gradient for each in perturbed]).view(-1, *summary.gradient.shape)
        moves -= summary.gradient
        between = moves.square_().sum(0)
        of_reward = summary.expected_reward_variance
        if of_reward is None:
            of_reward = as_tensor(observed.mean.variance())
        return replace(
            summary,
            variance=summary.variance + between,
            minibatch_variance=between.flatten(1).sum(1),
            degrees=min(summary.degrees, len(moves) - 1),
            expected_reward_variance=of_reward + self._reward_shifts.square().sum(0),
        )


def _padded(moments: list[Moments | Summary], count: int) -> list[Moments | Summary]:
    """A chunk in which every row failed has no examples, so no minibatch would change it."""
    return moments + [deepcopy(moments[0]) for _ in range(count - len(moments))]


def _merge(earlier: Moments | Summary, later: Moments | Summary) -> Moments:
    assert not isinstance(earlier, Summary) and not isinstance(later, Summary)
    return earlier.merge(later)


class GroupEstimate(NamedTuple):
    group: Group
    finished: Finished
    lessons: Tensors


def analyse(
    contexts: Contexts, offload: Offload, estimator: Estimator, pieces: list[Piece]
) -> Iterator[GroupEstimate]:
    """From all the pieces of some problems."""

    def estimates(group: Group, gpu: torch.device | None) -> list[GroupEstimate]:
        count, size = len(group.problems), problems_in_a_block(group.pieces[-1].context)
        if gpu or count <= size:
            return [_estimate(estimator, group, gpu)]
        # It was joined for a GPU, and is too large for the host's memory.
        parts = (selected(group, slice(at, at + size)) for at in range(0, count, size))
        return [_estimate(estimator, part, None) for part in parts]

    for group in without_missing(contexts, estimator, pieces):
        if group.pieces:
            yield from offload.run(group.pieces[-1].context, partial(estimates, group))
        else:
            yield GroupEstimate(group, _blank(contexts, group), {})


def _estimate(estimator: Estimator, group: Group, gpu: torch.device | None) -> GroupEstimate:
    pieces, lessons = group.pieces, dict[str, torch.Tensor]()

    def accumulate(pieces: list[Piece]) -> Finished:
        accumulator = Accumulator(estimator)
        for piece in pieces:
            add_lessons(lessons, accumulator.add(piece.context, piece.rows, piece.feedback, gpu))
        return accumulator.finish(pieces[0].context)

    if pieces[0].context.plan.divisible:
        pieces = pieces if estimator.enumerates else _as_one_estimate(pieces)
        return GroupEstimate(group._replace(pieces=pieces), accumulate(pieces), lessons)
    rounds = [accumulate([piece]) for piece in pieces]
    finished = rounds[-1]._replace(summary=_blend([each.summary for each in rounds], pieces))
    return GroupEstimate(group._replace(pieces=pieces[-1:]), finished, lessons)


def _as_one_estimate(pieces: list[Piece]) -> list[Piece]:
    """Pieces of independent replicates, weighted and numbered as if no others had been drawn."""
    total, first, renumbered = sum(piece.context.replicates for piece in pieces), 0, []
    for piece in pieces:
        context = piece.context
        plan = structs.replace(context.plan, replicates=total)
        rows = replace(piece.rows, weights=piece.weights * (context.plan.replicates / total))
        context = replace(context, plan=plan, first_replicate=first)
        renumbered.append(replace(piece, context=context, rows=rows))
        first += context.replicates
    return renumbered


def _blend(summaries: list[Summary], pieces: list[Piece]) -> Summary:
    """Rounds that each made an estimate of their own. Without replacement, the variance falls
    faster than the rows grow, so a round counts by the square of its size."""
    last = summaries[-1]
    if len(summaries) == 1 or last.variance is None or bool(torch.as_tensor(last.exact).all()):
        return last
    shares = np.square([piece.context.samples for piece in pieces], dtype=float)
    gradient, variance = torch.zeros_like(last.gradient), torch.zeros_like(last.variance)
    for share, summary in zip((shares / shares.sum()).tolist(), summaries, strict=True):
        assert summary.variance is not None
        gradient += share * summary.gradient
        variance += share**2 * summary.variance
    return replace(last, gradient=gradient, variance=variance)


def _blank(contexts: Contexts, group: Group) -> Finished:
    policy = contexts.estimate_of(group.problems).policy
    distribution = open_distribution(policy, slice(None), contexts.device)
    nothing = torch.zeros_like(distribution.logits)
    observed = Observations.without_rows(nothing.new_zeros(len(nothing)), contexts.backend)
    return Finished(Summary(nothing, None), observed, distribution)
