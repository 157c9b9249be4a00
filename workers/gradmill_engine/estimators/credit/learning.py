"""Learning, from the steps of a training run, which units move which terms.

Two kinds of evidence add to a pair's log odds. *Signed*: the term moves with the unit's score.
*Unsigned*: the term strays when the unit strays. The second survives a change of sign, so it works
when a network computes other logits for each problem. A guard mixes the plain sum back in while
what the weights leave out shows a gradient, or terms cancel.

All problems of a batch share what is learned. Memories are counted in rows, less one for each
baseline. They were tuned on the benchmark's simulators, apart from the two that it keeps out.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import TINY
from gradmill_engine.backend.devices import to_device, to_host
from gradmill_engine.distributions import Distribution, Mixed, Reals
from gradmill_engine.distributions.mixed import join
from gradmill_engine.estimators.auto.weighted_sample import WeightedSample
from gradmill_engine.estimators.credit.scopes import Declared, Scopes
from gradmill_engine.interface import Context, Learner, Tensors
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.layout import Layout
from gradmill_protocol.work.state import damaged_state
from gradmill_protocol.work.terms import ODDS, UNIT_OF_VARIABLE, units_of

_SCALE_MEMORY, _GUARD_MEMORY, _SIGNED_MEMORY, _UNSIGNED_MEMORY = 24, 64, 128, 256
# Evidence rises at once, and falls by 1 in this many rows: a unit that has settled shows none.
_FADING = 64
# A term whose scope is unknown is expected to have this many units.
_USUAL_SCOPE = 3
# A unit that moves a term is expected to explain this share of its variance.
_USUAL_EFFECT = 0.3
# Each kind of evidence is trusted only this far, since rewards are not normal.
_SIGNED_RANGE, _UNSIGNED_RANGE = (-4, 12), (-1, 12)
# Against adding anything at all to scopes that are true.
_ODDS_AGAINST_A_FALSE_SCOPE = 20
# The guard acts past this many standard deviations: sooner for a guess than for the caller's word.
_GUARD_THRESHOLD = {"learned": 1, "declared": 8}
# Over the root of the number of terms: the sum's least share beside weights that are learned.
_LEAST_SHARE = 0.2
# Terms cancel where their sum has less than this share of their total variance.
_CANCELLING = 1 / 3


class Memory(NamedTuple):
    """Sums over earlier rows, which fade. Scores and terms are centred within a problem."""

    odds: Array
    """[units, terms]: the log odds that the unit moves the term."""
    signed: Array
    """[logits, terms]: score x term, with each term on its own scale."""
    unsigned: Array
    """[units, terms]: how far the score strayed x how far the term did."""
    strays: Array
    """[units]: the square of how far the score strayed."""
    score_squares: Array
    """[logits]: score², for the variance of `signed`."""
    left_out: Array
    left_out_squares: Array
    """[logits] each: the gradient that the weights left out, and its variance."""
    sizes: Array
    squares: Array
    """[terms] each: |term| and term²."""
    rows: float
    freedom: float
    total_squares: float
    evidence_rows: float
    share_of_the_sum: float

    @classmethod
    def empty(cls, units: int, logits: int, terms: int) -> Self:
        shapes = (units, terms), (logits, terms), (units, terms)
        pairs = [np.zeros(shape, np.float32) for shape in shapes]
        vectors = [np.zeros(size) for size in (units, *[logits] * 3, terms, terms)]
        return cls._make([*pairs, *vectors, *[0.0] * 5])

    @classmethod
    def of(cls, learned: Tensors, layout: Layout, listed: Array) -> Self:
        empty = cls.empty(len(listed), layout.parameters, listed.shape[1])
        if not learned[ODDS].numel():
            return empty
        arrays = [to_host(learned[f"credit.{name}"]) for name in _ARRAYS]
        if [each.shape for each in arrays] != [getattr(empty, name).shape for name in _ARRAYS]:
            raise damaged_state()
        return cls._make([*arrays, *learned[_TOTALS].tolist()])

    def as_tensors(self) -> Tensors:
        arrays = {f"credit.{name}": torch.from_numpy(getattr(self, name)) for name in _ARRAYS}
        return arrays | {_TOTALS: torch.tensor(self[len(_ARRAYS) :], dtype=torch.float64)}


_ARRAYS, _TOTALS = Memory._fields[: Memory._fields.index("rows")], "credit.totals"


def learner(declared: Declared) -> Learner:
    return Learner(_initial, partial(_learn, declared), _is_sound)


def _initial(estimate: Estimate) -> Tensors:
    units = torch.from_numpy(units_of(estimate.policy.layout)[0])
    return Memory.empty(0, 0, 0).as_tensors() | {UNIT_OF_VARIABLE: units}


def _is_sound(learned: Mapping[str, Array]) -> bool:
    return bool((learned[_TOTALS] >= 0).all() and learned[_TOTALS][-1] <= 1)


@np.errstate(all="ignore")
def _learn(declared: Declared, learned: Tensors, lessons: Tensors, estimate: Estimate) -> Tensors:
    terms, layout = estimate.reward.terms, estimate.policy.layout
    assert terms is not None
    new = {name: to_host(lesson) for name, lesson in lessons.items()}
    rows, freedom, total_squares = new["totals"].tolist()
    if not freedom:
        return learned
    listed, unknown = declared().listed, terms.sizes < 0
    old = Memory.of(learned, layout, listed)
    # However large a step is, it leaves something of the ones before.
    scale, guard, signed, unsigned = (
        math.exp(-min(freedom / memory, 0.5))
        for memory in (_SCALE_MEMORY, _GUARD_MEMORY, _SIGNED_MEMORY, _UNSIGNED_MEMORY)
    )
    sizes, squares = new["terms"]
    score_squares, left_out, left_out_squares = new["logits"]
    now = old._replace(
        sizes=scale * old.sizes + sizes,
        squares=scale * old.squares + squares,
        rows=scale * old.rows + rows,
        freedom=scale * old.freedom + freedom,
        total_squares=scale * old.total_squares + total_squares,
        left_out=guard * old.left_out + left_out,
        left_out_squares=guard**2 * old.left_out_squares + left_out_squares,
        score_squares=signed**2 * old.score_squares + score_squares,
        evidence_rows=signed**2 * old.evidence_rows + freedom,
        strays=unsigned**2 * old.strays + new["units"][1],
    )
    spread = np.sqrt(np.maximum(now.squares / now.freedom, squares / freedom))
    scales = 1 / (spread + 1e-3 * math.sqrt(np.square(spread).mean()) + 1e-100)
    strayed = new["unsigned"] - np.outer(new["units"][0], now.sizes / now.rows)
    now = now._replace(
        signed=signed * old.signed + (new["signed"] * scales).astype(np.float32),
        unsigned=unsigned * old.unsigned + (strayed * scales).astype(np.float32),
    )

    guess = min(0.5, _USUAL_SCOPE / len(listed))
    against = _ODDS_AGAINST_A_FALSE_SCOPE * listed.size
    prior = np.where(unknown, math.log(guess / (1 - guess)), -math.log(against)).astype(np.float32)
    odds = prior + _signed_evidence(now, layout) + _unsigned_evidence(now, scales)
    if old.rows:
        odds = np.maximum(odds, old.odds - min(freedom / _FADING, 0.5))
    odds[listed] = _SIGNED_RANGE[1]
    now = now._replace(odds=odds, share_of_the_sum=_share_of_the_sum(now, unknown))
    return learned | now.as_tensors()


def _signed_evidence(memory: Memory, layout: Layout) -> Array:
    """[units, terms]: the log Bayes factor for a normal prior on each logit's slope."""
    of_logit, squares = units_of(layout)[1], memory.score_squares
    starts, counts = np.flatnonzero(np.diff(of_logit, prepend=-1)), np.bincount(of_logit)
    precision = (squares.sum() / len(starts) + 1e-3) / memory.evidence_rows / _USUAL_EFFECT
    # The scores of a unit with categories sum to 0, which takes one of their degrees of freedom.
    free = np.where(counts > 2, (counts - 1) / counts, 1.0)[of_logit] / 2
    fits = np.square(memory.signed) * (free / (squares + precision)).astype(np.float32)[:, None]
    fits = np.add.reduceat(fits, starts)
    fits -= np.add.reduceat(free * np.log1p(squares / precision), starts)[:, None]
    return np.asarray(fits.clip(*_SIGNED_RANGE), np.float32)


def _unsigned_evidence(memory: Memory, scales: Array) -> Array:
    """[units, terms]: the log likelihood ratio for a sum that is two standard deviations out."""
    variances = (memory.squares / memory.rows - (memory.sizes / memory.rows) ** 2).clip(0)
    null = np.outer(memory.strays, variances * scales**2).astype(np.float32)
    return np.asarray((2 * memory.unsigned / np.sqrt(null + 1e-6) - 2).clip(*_UNSIGNED_RANGE))


def _share_of_the_sum(memory: Memory, unknown: Array) -> float:
    """The guard. Its sums are over rows that the weights had not seen, so without a gradient in
    what was left out, each entry's square is about its variance."""
    live = memory.left_out_squares > 0
    entries = int(live.sum()) + 1
    excess = (np.square(memory.left_out[live]) / memory.left_out_squares[live] - 1).sum() / entries
    threshold = _GUARD_THRESHOLD["learned" if unknown.any() else "declared"]
    share = 2 * float(excess) - threshold * math.sqrt(2 / entries)
    least = _LEAST_SHARE / math.sqrt(len(unknown)) * bool(unknown.any())
    ratio = memory.total_squares / float(memory.squares.sum() + TINY)
    return min(max(share, 1 - ratio / _CANCELLING if ratio else 0.0, least), 1.0)


class Learned:
    """The weights that earlier steps give a request, and the lessons that it leaves."""

    def __init__(self, context: Context, declared: Scopes) -> None:
        assert context.terms is not None
        distribution, unknown = context.distribution, context.terms.sizes < 0
        layout, device = distribution.layout, distribution.device
        self._parts = distribution.parts if isinstance(distribution, Mixed) else [distribution]
        listed, of_logit = declared.listed, units_of(layout)[1]
        memory = Memory.of(context.learned, layout, listed)

        found = listed | (memory.odds > 0)
        chances = 1 / (1 + np.exp(-memory.odds.clip(-50, 50)))
        weights = np.where(unknown, chances, found).astype(np.float64)
        if unknown.any():
            # A unit that has shown nothing yet is credited with all of these terms alike.
            weights[:, unknown] /= weights[:, unknown].max(1, keepdims=True)
        self._weights, self._units = to_device(weights.T, device), to_device(of_logit, device)
        self.share_of_the_sum = memory.share_of_the_sum
        in_use = self.share_of_the_sum or (unknown.any() and memory.rows) or (found > listed).any()
        self.scopes = Scopes.learned(self._weights, found.T) if in_use else declared

    def lessons(
        self, draws: WeightedSample, scores: Tensor, terms: Tensor, filled: Tensor
    ) -> Tensors:
        """Sums over a chunk's problems, leaving out any in which a row failed."""
        rows, used = scores.shape[1], ~filled[:, None, None]
        chances = (draws.exact_mass + draws.sampled_weight)[..., None]
        chances = chances / chances.sum(1, keepdim=True)
        scale = join(map(_scale, self._parts))
        scores, terms = (
            (each - chances.mT @ each) * used
            for each in (scores / scale[:, None], terms - terms[:, :1])
        )
        variance = join(map(_variance, self._parts)) / scale.square()
        strays = scores.square() - variance[:, None] * (1 - chances.square().sum(1, keepdim=True))
        by_unit = strays.new_zeros(*strays.shape[:2], len(self._weights.T))
        strays = by_unit.index_add_(2, self._units, strays)
        weighted, strays, terms = (
            each.flatten(0, 1)
            for each in (scores * (rows * chances), strays * (rows * chances * used), terms)
        )
        left_out = (terms.sum(1, keepdim=True) - terms @ self._weights)[:, self._units] * weighted
        problems, pairs, sizes = used.sum().double(), rows / (rows - 1), terms.abs()
        of_logits = weighted.square().sum(0), left_out.sum(0), pairs * left_out.square().sum(0)
        return {
            "signed": weighted.T @ terms,
            "unsigned": strays.T @ sizes,
            "logits": torch.stack(of_logits),
            "units": torch.stack([strays.sum(0), pairs * strays.square().sum(0)]),
            "terms": torch.stack([sizes, terms.square()]).sum(1),
            "totals": torch.stack(
                [problems * rows, problems * (rows - 1), terms.sum(1).square().sum()]
            ),
        }


def _scale(part: Distribution) -> Tensor:
    """What makes scores of any distribution comparable. A choice's are left as they are, so that
    one that has settled adds little evidence."""
    if part.layout.family.is_index or part.layout.family.is_bit:
        return torch.ones_like(part.logits)
    return _variance(part).clamp(min=1e-300).sqrt()


def _variance(part: Distribution) -> Tensor:
    """Of each entry of the score."""
    return part.score_scale.square() if isinstance(part, Reals) else part.unseen_mass
