"""Table rewards: their values, their multilinear extension, and their exact gradient."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import as_numpy, as_tensor, map_arrays
from gradmill_engine.backend.devices import to_device
from gradmill_engine.diagnostics.observations import Observations
from gradmill_engine.diagnostics.results import Finished
from gradmill_engine.distributions import Bernoulli, Categorical, Choices
from gradmill_engine.estimation.questions import Draw, pose
from gradmill_engine.interface import Feedback, Summary
from gradmill_protocol.catalog.workload import row_cost
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate, Tables
from gradmill_protocol.work.plans import BLOCK_ELEMENTS


@dataclass(slots=True)
class _Group:
    sizes: tuple[int, ...]
    variables: Tensor
    tables: Tensor

    def entries(self, samples: Tensor) -> Tensor:
        """Each factor's entry at int64 samples [B, D, N]: [B, F, N]."""
        index = samples[:, self.variables[:, 0]]
        for axis, size in enumerate(self.sizes[1:], 1):
            index = index.mul_(size).add_(samples[:, self.variables[:, axis]])
        return self.tables.gather(2, index).double()

    def centred_on(self, mode: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of the tables less their entries at the mode [B, D], and the sum of those. A
        table with a large offset then keeps its digits."""
        at_mode = self.entries(mode[..., None])
        return self.tables.to(torch.float64, copy=True).sub_(at_mode), at_mode.sum((1, 2))

    def contract(self, tables: Tensor, points: Tensor, slopes: Tensor) -> Tensor:
        """Return the extension's value at points [B, N, D, K], and add its gradient to `slopes`."""
        vectors = [points[:, :, self.variables[:, a], :k] for a, k in enumerate(self.sizes)]
        # Contract the last axis again and again, then walk back out for each axis's gradient.
        remaining, stages = tables[:, None], []
        for vector in reversed(vectors):
            stages.append(remaining.unflatten(-1, (-1, vector.shape[-1])))
            remaining = (stages[-1] @ vector[..., None])[..., 0]
        leading = torch.ones_like(remaining)
        for axis, (vector, stage) in enumerate(zip(vectors, reversed(stages), strict=True)):
            slope = (leading[..., None, :] @ stage)[..., 0, :]
            slopes[..., : vector.shape[-1]].index_add_(2, self.variables[:, axis], slope)
            if axis + 1 < len(vectors):
                leading = (leading[..., None] * vector[..., None, :]).flatten(-2)
        return remaining.sum((2, 3))


class TableReward:
    """The tables of one chunk's problems."""

    def __init__(self, reward: Tables, problems: slice, distribution: Choices) -> None:
        device = distribution.device
        self._distribution, self._separable = distribution, reward.separable
        self._groups = [
            _Group(g.sizes, to_device(g.variables, device), to_device(g.tables[problems], device))
            for g in reward.groups
        ]

    def answer(self, asked: Tensor, are_points: bool) -> Feedback:
        return self._at_points(asked) if are_points else Feedback(self._at_samples(asked))

    def solve(self) -> Finished:
        """The exact gradient is J(p) times the expected reward given each variable's value."""
        categorical = self._distribution.categorical
        solve = self._solve_separable if self._separable else self._solve_factors
        gradient, expected = solve(categorical)
        summary = Summary(self._distribution.from_categorical(gradient), None, exact=True)
        observed = Observations.without_rows(expected, categorical.backend)
        return Finished(summary, observed, self._distribution)

    def _solve_separable(self, categorical: Categorical) -> tuple[Tensor, Tensor]:
        """In place, on one copy of the table: at 150,000 categories the passes are the cost."""
        centred, at_mode = self._groups[0].centred_on(categorical.mode)
        terms = centred.mul_(categorical.probs)
        means = terms.sum(2, keepdim=True)
        return terms.addcmul_(categorical.probs, means, value=-1), at_mode + means.sum((1, 2))

    def _solve_factors(self, categorical: Categorical) -> tuple[Tensor, Tensor]:
        slopes = torch.zeros_like(categorical.probs)[:, None]
        expected = slopes.new_zeros(len(slopes))
        for group in self._groups:
            centred, at_mode = group.centred_on(categorical.mode)
            expected += at_mode + group.contract(centred, categorical.probs[:, None], slopes)[:, 0]
        return categorical.through_mean(slopes[:, 0]), expected

    def _at_samples(self, samples: Tensor) -> Tensor:
        if not self._separable:
            by_variable = samples.long().mT
            return torch.stack([g.entries(by_variable).sum(1) for g in self._groups]).sum(0)
        tables, backend = self._groups[0].tables, self._distribution.backend
        view = backend.view
        if isinstance(self._distribution, Categorical):
            indices = backend.flat_indices(view(samples).swapaxes(1, 2), tables.shape[-1])
            entries = backend.astype(view(tables).take(indices), "float64")
            return as_tensor(entries.sum(1) if entries.shape[1] > 1 else entries[:, 0])
        entries, samples = view(tables.double()), samples.double()
        off, on = entries[..., 0], entries[..., 1]
        start = off
        # A huge entry that is never drawn must cost no digits, so such a table is counted from
        # the mode. A GPU always does that, since it would have to wait for the check.
        if not backend.on_host or _has_dominant_entries(as_numpy(off), as_numpy(on)):
            mode = self._distribution.mode
            start = backend.xp.where(view(mode) > 0, on, off)
            samples = samples - mode[:, None]
        gains = torch.bmm(as_tensor((on - off)[:, None]), samples.mT)
        return as_tensor(view(gains)[:, 0] + start.sum(1)[:, None])

    def _at_points(self, points: Tensor) -> Feedback:
        binary = isinstance(self._distribution, Bernoulli)
        if binary:
            points = torch.stack([1 - points, points], -1)
        if self._separable:
            slopes = self._groups[0].tables.double()[:, None].expand_as(points)
            rewards = (slopes * points).sum((2, 3))
        else:
            slopes = torch.zeros_like(points)
            values = [g.contract(g.tables.double(), points, slopes) for g in self._groups]
            rewards = torch.stack(values).sum(0)
        return Feedback(rewards, slopes[..., 1] - slopes[..., 0] if binary else slopes)


def _has_dominant_entries(off: Array, on: Array) -> bool:
    """Whether adding the rewards of 0, to take them off again, could lose over three digits."""
    added = np.abs(off)
    return bool((added.sum(1) > 1e3 * np.minimum(added, np.abs(on)).sum(1)).any())


class TableAnswerer:
    """Answers draws from the request's own tables, without leaving the device."""

    def __init__(self, estimate: Estimate) -> None:
        assert estimate.reward.tables is not None
        self._estimate, self._reward = estimate, estimate.reward.tables
        self._parts: list[Feedback] = []
        self._opened: tuple[slice, TableReward] | None = None

    def read_part(self, draw: Draw) -> Feedback | None:
        """None until it has been called for the last part of the draw's rows."""
        assert draw.rows is not None
        rows, are_points = draw.rows, draw.rows.points is not None
        asked = rows.points if are_points else rows.samples
        assert asked is not None
        # Reading one part takes about as long as drawing the chunk did.
        cost = max(row_cost(self._reward, are_points), self._estimate.policy.layout.variables)
        own = draw.chunk.replicates * draw.context.plan.rows
        count = min(len(asked) * own * cost // (2 * BLOCK_ELEMENTS * len(draw.chunk.blocks)), own)
        if count > 1:
            part, listed = len(self._parts), asked.shape[1]
            asked = asked[:, listed * part // count : listed * (part + 1) // count]
        self._parts.append(feedback := self.open(draw).answer(asked, are_points))
        if len(self._parts) < count:
            return None
        if count > 1:
            feedback = map_arrays(lambda *parts: torch.cat(parts, 1), *self._parts)
        self._parts = []
        if rows.live is not None:
            feedback.rewards = feedback.rewards.masked_fill(~rows.live, 0.0)
        return feedback

    def evaluations(self, draw: Draw, rows: int) -> Tensor | int:
        """[B], or one for all, for a draw that lists this many rows of each problem."""
        assert draw.rows is not None
        if not self._estimate.reward.is_table:
            # A table that stands in for a callback counts what one would be asked for.
            owners = pose(draw, self._estimate).problems - draw.chunk.problems.start
            return torch.from_numpy(np.bincount(owners, minlength=len(draw.context.problems)))
        live, first = draw.rows.live, draw.rows_answered
        return rows - first if live is None else live[:, first:].sum(1)

    def open(self, draw: Draw) -> TableReward:
        problems, distribution = draw.chunk.problems, draw.context.choices
        if self._opened is None or self._opened[0] != problems:
            self._opened = problems, TableReward(self._reward, problems, distribution)
        return self._opened[1]
