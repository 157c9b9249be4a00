"""Leaving out the rows whose reward is missing (NaN).

Independent replicates lose each replicate that has a missing row, and `auto` loses the row alone.
Where every row has its own part to play, as in an enumeration, a missing row earns the mean of the
others. That is a guess, so the result is `unresolved`. So it is when `auto` loses all the
rows that it set on a likely mode, since its other rows are never drawn there.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import selected
from gradmill_engine.distributions.base import per_entry
from gradmill_engine.estimation.contexts import Contexts
from gradmill_engine.estimation.pieces import Piece
from gradmill_engine.interface import Estimator, Feedback, Pooling, Rows
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.wire.tensors import Array


class Group(NamedTuple):
    """Problems that have as many rows left as one another, and so can be estimated together."""

    problems: Array
    pieces: list[Piece]
    """Empty when too little is left for an estimate."""
    doubtful: Array
    """Whether the problem lost a row that the others cannot stand in for."""

    def final_weights(self) -> tuple[Array, Array]:
        """[B, N] each: the rows' `sources`, and the weights with which they were used."""
        pieces, problems = self.pieces, len(self.problems)
        if not pieces:
            return np.empty((problems, 0), np.int64), np.empty((problems, 0))
        sources = torch.cat([piece.sources for piece in pieces], 1).numpy()
        weights = torch.cat([piece.weights for piece in pieces], 1).numpy()
        # A row that was given the mean passes its weight on to the rows behind that mean.
        covered = np.where(sources >= 0, weights, 0.0).sum(1, keepdims=True)
        return sources, weights * (weights.sum(1, keepdims=True) / covered)


def without_missing(
    contexts: Contexts, estimator: Estimator, pieces: list[Piece]
) -> Iterator[Group]:
    first = pieces[0].context
    missing = torch.cat([piece.feedback.rewards.isnan() for piece in pieces], 1)
    lost_any = missing.any(1)
    if not lost_any.any():
        yield Group(first.problems, pieces, first.problems < 0)
        return
    pooling = estimator.pooling
    by_replicate = first.plan.divisible and not (estimator.enumerates or pooling)
    independent = pooling.independent if pooling else by_replicate
    doubtful = _lost_a_merged_row(pieces) if independent else lost_any
    if pooling and pooling.anchors:
        for piece in pieces:
            anchors, answered = pooling.anchors(piece.rows), ~piece.feedback.rewards.isnan()
            doubtful = doubtful | (anchors.any(1) & ~(anchors & answered).any(1))
    if by_replicate:
        kept = _whole_replicates(pieces)
        spec = CATALOG[estimator.reported_as or contexts.estimate.estimator]
        enough = spec.cost(
            contexts.estimate_of(first.problems[:1]).policy, first.options
        ).least_replicates
    elif pooling:
        kept, enough = ~missing, pooling.least_rows
    else:
        weights = torch.cat([piece.weights for piece in pieces], 1)
        kept, enough = (weights * ~missing).sum(1, keepdim=True) > 0, 1
    counts = kept.sum(1)
    for count in counts.unique().tolist():
        members = np.flatnonzero(counts == count)
        left = selected(pieces, members) if count >= enough else []
        if by_replicate:
            left = _keep_replicates(left, kept[members])
        elif pooling:
            left = _keep_rows(left, pooling)
        else:
            left = list(map(_fill_with_the_mean, left))
        yield Group(first.problems[members], left, doubtful.numpy()[members])


def _lost_a_merged_row(pieces: list[Piece]) -> Tensor:
    """[B]. One evaluation of a deterministic reward may stand for many draws of a likely sample."""
    shared = pieces[0].context.plan.shared_rows
    lost = [torch.where(p.feedback.rewards.isnan(), p.sources, -1)[:, shared:] for p in pieces]
    ordered = torch.cat(lost, 1).sort(1).values
    return ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1)


def _whole_replicates(pieces: list[Piece]) -> Tensor:
    """[B, R]: which replicates to keep.

    A replicate with fewer live rows would survive more often, and that depends on its sample. So
    each is judged by as many evaluations as the largest has: its own, then those that follow it.
    """
    plan = pieces[0].context.plan
    missing = torch.cat([p.feedback.rewards.isnan()[:, plan.shared_rows :] for p in pieces], 1)
    if pieces[0].rows.live is None:
        kept = ~missing.view(len(missing), -1, plan.rows).any(2)
    else:
        live = torch.cat([p.rows.live for p in pieces if p.rows.live is not None], 1)
        sizes = live.view(len(live), -1, plan.rows).sum(2)
        evaluated = sizes.sum(1, keepdim=True)
        in_order = missing.gather(1, (~live).byte().argsort(dim=1, stable=True))
        wrapped = in_order.gather(1, torch.arange(2 * live.shape[1]) % evaluated)
        before = torch.nn.functional.pad(wrapped.cumsum(1), (1, 0))
        starts = sizes.cumsum(1) - sizes
        kept = before.gather(1, starts + sizes.amax(1, keepdim=True)) == before.gather(1, starts)
    if plan.shared_rows:
        kept = _replace_shared_rows(pieces, kept)
    return kept


def _replace_shared_rows(pieces: list[Piece], kept: Tensor) -> Tensor:
    """A shared row is only a control variate, so any answer will do for it that is independent of
    the replicates in use. A missing one takes that of the first whole replicate, which retires."""
    plan, donors = pieces[0].context.plan, kept.byte().argmax(1)
    shared, problems = plan.shared_rows, torch.arange(len(kept))
    lost = pieces[0].feedback.rewards[:, :shared].isnan()
    for tensors in zip(*((p.feedback.rewards, p.feedback.gradients) for p in pieces), strict=True):
        present = [tensor for tensor in tensors if tensor is not None]
        for tensor in present:
            given = torch.cat([each[:, shared:] for each in present], 1)
            stand_in = given[problems, donors * plan.rows][:, None]
            tensor[:, :shared] = torch.where(per_entry(lost, tensor), stand_in, tensor[:, :shared])
    kept[problems, donors] &= ~lost.any(1)
    return kept


def _keep_replicates(pieces: list[Piece], kept: Tensor) -> list[Piece]:
    left = []
    for piece in pieces:
        count = piece.context.replicates
        mine, kept = kept[:, :count], kept[:, count:]
        if mine.any():
            left.append(_keep_replicates_of(piece, _places(mine)))
    return left


def _keep_replicates_of(piece: Piece, places: Tensor) -> Piece:
    plan, count = piece.context.plan, piece.context.replicates

    def select(tensor: Tensor) -> Tensor:
        if tensor.ndim == 1:
            return tensor
        shared = plan.shared_rows * (tensor.shape[1] == plan.shared_rows + count * plan.rows)
        grouped = tensor[:, shared:].unflatten(1, (count, -1))
        return torch.cat([tensor[:, :shared], _take(grouped, places).flatten(1, 2)], 1)

    piece = piece.map(select)
    piece.context = replace(piece.context, replicates=places.shape[1])
    return piece


def _keep_rows(pieces: list[Piece], pooling: Pooling) -> list[Piece]:
    left = []
    for piece in pieces:
        kept = ~piece.feedback.rewards.isnan()
        if kept.all():
            left.append(piece)
        elif (places := _places(kept)).shape[1] >= pooling.least_rows:
            rows = pooling.subset(piece.context, piece.rows, places)
            bare = replace(piece, rows=Rows(None, piece.weights))
            left.append(replace(bare.map(partial(_take, places=places)), rows=rows))
    return left


def _fill_with_the_mean(piece: Piece) -> Piece:
    rewards = piece.feedback.rewards
    missing, weights = rewards.isnan(), piece.weights * ~rewards.isnan()
    mean = (weights * rewards.nan_to_num()).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    feedback = Feedback(
        torch.where(missing, mean.nan_to_num(), rewards), terms=piece.feedback.terms
    )
    return replace(piece, feedback=feedback, sources=piece.sources.masked_fill(missing, -1))


def _places(kept: Tensor) -> Tensor:
    """[B, n], from a mask in which every problem has n entries set."""
    return kept.nonzero()[:, 1].view(len(kept), int(kept[0].sum()))


def _take(tensor: Tensor, places: Tensor) -> Tensor:
    return tensor.take_along_dim(per_entry(places, tensor), 1)
