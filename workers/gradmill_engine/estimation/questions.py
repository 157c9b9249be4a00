"""Draws, the questions that they put to an outside reward, and what its answers earn them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from gradmill_engine.backend.arrays import CPU_BACKEND, as_numpy
from gradmill_engine.backend.devices import to_host
from gradmill_engine.backend.hashing import hash_rows
from gradmill_engine.distributions.bounded import as_values
from gradmill_engine.interface import Context, Estimator, Feedback, Rows
from gradmill_engine.randomness import Chunk
from gradmill_protocol.catalog.costs import MINIBATCH_GROUPS
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import AnyReward, Estimate, fill_of
from gradmill_protocol.work.plans import RoundChunk

_ROW_FIELDS = ("samples", "weights", "points", "live")
_MEMO_PREFIX = "memo."
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15


@dataclass(slots=True)
class Draw:
    """One chunk's rows. They are on a GPU only if tables answer them there."""

    index: int
    """Its place among the request's draws."""
    chunk: Chunk
    estimator: Estimator
    context: Context
    rows: Rows | None
    """None asks a table for its exact gradient, which takes no rows."""
    rows_answered: int
    """Leading rows of each problem that an earlier chunk has had evaluated."""
    round: RoundChunk | None = None

    @property
    def ends_round(self) -> bool:
        """Whether it is the last of its problems' draws, at least for now."""
        return self.chunk.first_replicate + self.chunk.replicates == self.context.plan.replicates


class Question(Struct):
    """One chunk's rows as a callback sees them, and in `memo` what is needed to use the answers.

    It holds only arrays, so it can be stored and told in another process.
    """

    index: int
    problems: np.ndarray
    samples: np.ndarray | None
    points: np.ndarray | None
    weights: np.ndarray
    memo: dict[str, np.ndarray]
    round: RoundChunk | None = None
    seeds: np.ndarray | None = None

    def for_storage(self) -> "Question":
        """A tell needs only the memo, which holds the rows in the engine's own form."""
        return replace(self, samples=None, points=None)


class Answer(NamedTuple):
    """What is known of a question's rows. It is stored with an ask's later rounds."""

    rewards: Array
    """[listed rows], or with columns [listed rows, columns]. NaN stands for null."""
    gradients: Array | None = None
    """[listed rows, *point_shape]."""
    listed: Array | None = None
    """The rows that the two above are for, unless that is all. The other rows are null."""
    fills: Array | None = None
    """[rows]: what a null earns, or NaN to drop its row. By default, `on_missing` says."""
    paid: Array | None = None
    """[rows]: whether the row was evaluated for this request. By default, all were."""


class Earnings(NamedTuple):
    """An answer with its nulls filled in. Each array has one entry for each row."""

    rewards: Array
    """NaN for a row that is dropped."""
    failed: Array
    gradients: Array | None
    columns: Array | None
    """The terms, with NaN for a row that failed. With `per_example`, the shifts of `shifts_of`."""


def merges_repeats(estimate: Estimate) -> bool:
    # Where the objective is over groups of rows, callers must see the groups whole.
    return estimate.reward.deterministic and not CATALOG[estimate.estimator].other_objective


def pose(draw: Draw, estimate: Estimate) -> Question:
    """List the rows that need a reward: the live ones, and of a deterministic reward each once."""
    rows, policy = draw.rows, estimate.policy
    assert rows is not None
    layout, floats = policy.layout, policy.logits.dtype
    asked = rows.samples if rows.points is None else rows.points
    assert asked is not None
    grid = asked.shape[:2]
    tensors = {"samples": rows.samples, "points": rows.points, "live": rows.live}
    tensors |= {_MEMO_PREFIX + name: tensor for name, tensor in rows.memo.items()}
    memo = {name: to_host(tensor) for name, tensor in tensors.items() if tensor is not None}
    weights = to_host(rows.weights) if isinstance(rows.weights, Tensor) else rows.weights
    memo["weights"] = np.full(grid, weights, np.float64)
    if rows.points is None and layout.family.is_choice and layout.categories <= 256:
        memo["samples"] = np.ascontiguousarray(memo["samples"], np.uint8)
    wanted = memo["live"].copy() if "live" in memo else np.ones(grid, bool)
    wanted[:, : draw.rows_answered] = False
    places = np.flatnonzero(wanted)
    problems = places // grid[1]
    discrete = rows.points is None and layout.family.sent_as_integers
    values = memo["samples" if rows.points is None else "points"]
    values = values.reshape(-1, *values.shape[2:]).take(places, 0)
    if not layout.discrete:
        values = as_values(values, layout, floats)
    elif values.dtype != np.uint8:
        values = values.astype(np.int32 if discrete else floats, copy=False)
    answer_of, row_weights = np.arange(len(values)), memo["weights"][wanted]
    may_repeat = len(values) > 1 and not rows.distinct
    if merges_repeats(estimate) and may_repeat and (repeats := _find_repeats(problems, values)):
        firsts, answer_of = repeats
        problems, values = problems[firsts], values.take(firsts, 0)
        row_weights = np.bincount(answer_of, row_weights)
    # Which answer each row gets; -1 for none.
    memo["answer_of"] = np.full(grid, -1)
    memo["answer_of"][wanted] = answer_of
    samples = points = None
    if rows.points is None:
        if values.dtype == np.uint8 and not estimate.compact_samples:
            values = values.astype(np.int32)
        samples = values.reshape(len(values), *layout.sample_shape)
    else:
        points = layout.from_engine(values) if layout.sizes else values
        points = points.reshape(len(values), *layout.point_shape)
    problems = (problems + draw.chunk.problems.start).astype(np.int32)
    row_weights = row_weights.astype(floats)
    return Question(draw.index, problems, samples, points, row_weights, memo, draw.round)


def recall(question: Question, earnings: Earnings, draw: Draw) -> tuple[Rows, Feedback]:
    """The rows that the question was posed for, and what they earned."""
    layout = draw.context.distribution.layout
    kept = {name: torch.from_numpy(array) for name, array in question.memo.items()}
    samples, weights, points, live = map(kept.get, _ROW_FIELDS)
    assert weights is not None
    memo = {n.removeprefix(_MEMO_PREFIX): t for n, t in kept.items() if n.startswith(_MEMO_PREFIX)}
    # A later round may have another estimator, which gets this one's rows.
    takes_bytes = draw.estimator.takes_bytes and draw.round is None
    if samples is not None and samples.dtype == torch.uint8 and not takes_bytes:
        samples = samples.long() if layout.family.is_index else samples.double()

    def spread(answers: Array) -> Tensor:
        padded = np.concatenate([answers, np.zeros((1, *answers.shape[1:]))])
        return torch.from_numpy(padded[question.memo["answer_of"]])

    feedback = Feedback(spread(earnings.rewards))
    if "known_rewards" in kept:
        feedback.rewards += kept["known_rewards"]
    if earnings.columns is not None and draw.context.terms:
        feedback.terms = spread(earnings.columns)
    elif earnings.columns is not None:
        feedback.minibatch_shifts = spread(earnings.columns)
    if points is not None:
        # Rows that all failed come without gradients.
        shape = (len(earnings.rewards), *layout.point_shape)
        gradients = np.zeros(shape) if earnings.gradients is None else earnings.gradients
        gradients = layout.to_engine(gradients, 0.0) if layout.sizes else gradients
        feedback.gradients = spread(gradients.reshape(len(gradients), *points.shape[2:]))
    return Rows(samples, weights, points, live, memo), feedback


def _find_repeats(problems: Array, values: Array) -> tuple[Array, Array] | None:
    """The first of each set of equal rows, in their order, and for each row the set it is in.
    None if no row repeats."""
    rows = values.reshape(len(values), -1).view(np.uint8)
    hashes = as_numpy(hash_rows(torch.from_numpy(rows[None]), CPU_BACKEND))[0].view(np.uint64)
    hashes = (hashes * _ODD_MULTIPLIER + problems.view(np.uint64)) * _ODD_MULTIPLIER
    # Hashes are sorted far more quickly than rows. The rows' numbers take their lowest bits.
    bits = len(rows).bit_length()
    keys = np.sort(hashes >> bits << bits | np.arange(len(rows), dtype=np.uint64))
    is_first = np.ones(len(rows), bool)
    is_first[1:] = keys[1:] >> bits != keys[:-1] >> bits
    if is_first.all():
        return None
    order, first_of = (keys & (2**bits - 1)).view(np.int64), np.empty(len(rows), np.int64)
    first_of[order] = order[is_first][is_first.cumsum() - 1]
    if not ((rows == rows.take(first_of, 0)).all() and (problems == problems[first_of]).all()):
        # Two different rows share a hash.
        labelled = np.concatenate([problems[:, None].view(np.uint8), rows], 1)
        whole_rows = labelled.view(f"V{labelled.shape[1]}")[:, 0]
        _, firsts, sets = np.unique(whole_rows, return_index=True, return_inverse=True)
        first_of = firsts[sets]
    is_first = first_of == np.arange(len(rows))
    return np.flatnonzero(is_first), (is_first.cumsum() - 1)[first_of]


def earnings_of(answer: Answer, rows: int, reward: AnyReward) -> Earnings:
    values, listed, null = answer.rewards, answer.listed, np.isnan(answer.rewards)
    fills = np.full(rows, fill_of(reward.on_missing)) if answer.fills is None else answer.fills
    own, columns = fills if listed is None else fills[listed], None
    if reward.terms:
        # A null among a row's terms makes the whole row null.
        null = np.asarray(null.any(tuple(range(1, null.ndim))))
        columns = np.full((len(values), reward.terms.count), np.nan)
        if not null.all():
            columns[~null] = values[~null]
        values = np.where(null, own, columns.sum(1))
    elif null.any():
        values = np.where(null, own if values.ndim == 1 else own[:, None], values)
    if values.ndim == 2:
        values, null, columns = values.mean(1), np.asarray(null.any(1)), shifts_of(values)
    if listed is None:
        return Earnings(values, null, answer.gradients, columns)

    def among(others: Array | float, part: Array) -> Array:
        whole = np.full((rows, *part.shape[1:]), others, part.dtype)
        whole[listed] = part
        return whole

    gradients = None if answer.gradients is None else among(0.0, answer.gradients)
    columns = None if columns is None else among(np.nan if reward.terms else 0.0, columns)
    return Earnings(among(fills, values), among(True, null), gradients, columns)


def shifts_of(rewards: Array) -> Array:
    """[rows, groups], from rewards [rows, examples], for a delete-a-group jackknife.

    The examples are dealt into groups. For each group, the rewards are shifted as if it counted
    for less, and the estimate is made again from the same rows. The shifts are scaled so that the
    squares of the estimate's moves sum to its variance between minibatches.
    """
    examples = rewards.shape[1]
    if examples == 1:
        # Every row failed, so the examples are unknown.
        return rewards[:, :0]
    groups = min(examples, MINIBATCH_GROUPS)
    # Neighbours stay together, so that examples which come in related runs count as one.
    starts = np.arange(groups) * examples // groups
    sizes = np.diff(starts, append=examples)
    centred = rewards - rewards.mean(1, keepdims=True)
    # A group's mean strays from the whole's with variance σ² (1 / size - 1 / examples).
    scales = np.sqrt(sizes / (groups * (examples - sizes)))
    shifts: Array = np.add.reduceat(centred, starts, axis=1) * (-scales / sizes)
    return shifts
