"""The fixed priors that `auto` blends. Each costs a factorisation, so they are tried in stages,
and most only where an earlier one points their way.

They were chosen on instances of the benchmark's problems that it never measures.
"""

import math
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import Backend, BackendArray, as_numpy
from gradmill_engine.backend.devices import to_device
from gradmill_engine.surrogates.blend import (
    Candidates,
    GroupSmoother,
    KernelSmoother,
    MeanSmoother,
    Smoother,
)
from gradmill_engine.surrogates.cholesky import inverse_cholesky
from gradmill_engine.surrogates.designs.base import Design
from gradmill_engine.surrogates.kernels import PARTS, Distances, centred_grams
from gradmill_protocol.wire.tensors import Array

# Only enough to keep a fit defined. It recovers a reward to about this relative error.
_NO_PENALTY = 1e-7
# With fewer rows than this for each effect, the rewards cannot tell one prior from another.
_ROWS_TO_CHOOSE = 0.42
# With this many rows for each effect, and a few dozen more, it no longer matters how far a prior
# shrinks the effects.
_ROWS_TO_PIN_DOWN = 6
# With no more outcomes than this for each row, many rows are repeats, which predict each other.
_OUTCOMES_PER_ROW = 8

GOOD_MISFIT_RATIO = 1.2
"""The largest misfit ratio of a prior that describes the rewards well."""


class Prior(NamedTuple):
    """The misfit ratio of a fit is the reward variance that its residuals imply, over the observed
    variance. Near 1, the prior describes the rewards well."""

    variances: tuple[float, float, float, float, float]
    """One for each of `kernels.PARTS`."""
    penalty: float
    """Unexplained variance for each unit explained."""
    score_offset: float = 0.0
    """Added to −2 log likelihood."""
    after: "tuple[Prior, ...]" = ()
    """If given, this prior is tried only where one of these is the best so far."""
    misfit_range: tuple[float, float] = (0.0, math.inf)
    """The best prior's misfit ratio must also lie in this range. A good exact fit is final."""

    @property
    def exact(self) -> bool:
        """Whether it passes through the rewards, which takes float64."""
        return self.penalty <= _NO_PENALTY


Stages: TypeAlias = tuple[tuple[Prior, ...], ...]

CONSTANT = Prior((0.0, 0.0, 0.0, 0.0, 0.0), math.inf)
"""The mean alone, which comes before the first stage."""

_SINGLES = (1.0, 0.0, 0.0, 0.0, 0.0)
_CLOSE, _FAR = (0.0, GOOD_MISFIT_RATIO), (GOOD_MISFIT_RATIO, math.inf)

_NEARLY_ADDITIVE = Prior((0.99, 0.004, 0.002, 0.004, 0.0), 0.001)
_ADDITIVE = Prior(_SINGLES, _NO_PENALTY, 2.0, (_NEARLY_ADDITIVE,), _CLOSE)
_ALL_BUT_ADDITIVE = Prior(_SINGLES, 1e-4, 2.0, (_NEARLY_ADDITIVE,), _CLOSE)
_MOSTLY_ADDITIVE = Prior((0.9, 0.05, 0.02, 0.03, 0.0), 0.01, 0.0, (_NEARLY_ADDITIVE,), _FAR)

_GENERAL = Prior((0.45, 0.33, 0.18, 0.0, 0.04), 0.2, -2.0)
_SMOOTH = Prior(_GENERAL.variances, 0.01, 0.0, (_GENERAL,), (0.0, 0.4))
_NOISY = Prior(_GENERAL.variances, 1.5, -2.0, (_GENERAL, CONSTANT), (0.7, math.inf))
_QUADRATIC = Prior((0.5, 0.5, 0.0, 0.0, 0.0), _NO_PENALTY, 0.0, (_SMOOTH,), _CLOSE)
_INTERPOLATING = Prior(_GENERAL.variances, _NO_PENALTY, 0.0, (_SMOOTH,), (0.0, 0.3))
_TABLE = Prior(_GENERAL.variances, _NO_PENALTY)

_SEQUENCE = Prior((0.5, 0.03, 0.0, 0.47, 0.0), 0.02)
_SMOOTH_SEQUENCE = Prior((0.5, 0.01, 0.0, 0.49, 0.0), 0.003, 0.0, (_SEQUENCE,), _CLOSE)
_WEAK_SEQUENCE = Prior((0.96, 0.005, 0.0, 0.035, 0.0), 0.001, 0.0, (_SEQUENCE,), _CLOSE)
_CHAIN = Prior((0.5, 0.0, 0.0, 0.5, 0.0), _NO_PENALTY, 0.0, (_SMOOTH_SEQUENCE,), _CLOSE)

_BROAD = Prior((0.75, 0.15, 0.08, 0.0, 0.02), 0.1, -2.0)
_ONE_VARIABLE = tuple(Prior(_SINGLES, p) for p in (_NO_PENALTY, 1e-3, 0.03, 0.3, 2.0, 15.0))

_LINEAR = Prior(_SINGLES, 0.01)
LINEAR: Stages = (
    (_LINEAR, Prior(_SINGLES, 0.2), Prior(_SINGLES, 2.0)),
    (Prior(_SINGLES, _NO_PENALTY, 2.0, (_LINEAR,)),),
)
"""The stages for a subset, whose distribution gives the means of single items only."""


def choose_priors(rows: int, variables: int, categories: int, effects: float) -> Stages:
    """`effects` is how many categories, besides each variable's likeliest, the rows will show."""
    if variables == 1:
        return (_ONE_VARIABLE,)
    if rows < _ROWS_TO_CHOOSE * effects:
        return ((_BROAD,),)
    repeats = variables * math.log(categories) <= math.log(_OUTCOMES_PER_ROW * rows)
    interactions = (_GENERAL, _SEQUENCE, *[_TABLE] * repeats)
    if rows <= effects + 2:
        return ((_NEARLY_ADDITIVE, *interactions),)
    pairs = math.comb(variables, 2) * (effects / variables) ** 2
    links = (variables - 1) * (effects / variables) ** 2
    # In units of its penalty, this is the nearly additive prior with smaller single effects.
    shrinking = (_MOSTLY_ADDITIVE,) * (rows < _ROWS_TO_PIN_DOWN * (effects + 8))
    return (
        (_NEARLY_ADDITIVE,),
        (_ADDITIVE,),
        interactions,
        (_ALL_BUT_ADDITIVE, *shrinking, _SMOOTH, _NOISY, _SMOOTH_SEQUENCE, _WEAK_SEQUENCE),
        (
            _INTERPOLATING,
            *[_QUADRATIC] * (rows > effects + pairs),
            *[_CHAIN] * (rows > (effects + links) / 2),
        ),
    )


def usual_factorisations(stages: Stages) -> int:
    """A factorisation in float64 counts as two. Most rewards call for one or two later priors."""
    always = [prior for stage in stages for prior in stage if not prior.after]
    return sum(1 + prior.exact for prior in always) + 2 * (len(stages) > 1)


class FixedFits:
    """The regressions under the fixed priors, tried stage by stage.

    Whether a prior is tried is decided for each row from the other rows alone, so it adds no bias.
    A prior that no row of a problem asks for is never factorised.
    """

    def __init__(
        self,
        design: Design,
        distances: Distances | None,
        targets: BackendArray,
        stages: Stages,
        dtype: torch.dtype,
    ) -> None:
        """`distances` compares the rows with themselves. One variable needs none."""
        self._design, self._distances, self._targets = design, distances, targets[:, None]
        (problems, rows), backend = targets.shape, design.backend
        self.spread = design.spread()
        constant = Candidates(MeanSmoother(problems, rows, backend), self._targets, 0.0, [True])
        self.candidates, self._priors = [constant], [CONSTANT]
        self._weights = [backend.zeros((problems, 1, len(PARTS)))]
        self.in_float64 = dtype == torch.float64
        """Whether any regression was solved in float64."""
        leaders = None
        for number, stage in enumerate(stages):
            if number:
                leaders = leaders or self._leaders()
                offsets = self._offsets(stage, *leaders)
                asked = as_numpy(backend.xp.amin(offsets, 2) < math.inf)
            else:
                offsets = backend.from_host(np.array([[[p.score_offset] for p in stage]]))
                asked = np.ones((1, len(stage)), bool)
            wanted = np.flatnonzero(asked.any(0)).tolist()
            # One variable's fits are all in float64, and cheap.
            exact = [n for n in wanted if stage[n].exact or not distances]
            for some, floats in (
                ([n for n in wanted if n not in exact], dtype),
                (exact, torch.float64),
            ):
                if some:
                    own = offsets[:, backend.from_host(np.array(some))]
                    self._add([stage[n] for n in some], own, asked[:, some], floats)
                    leaders = None

    def duals(self, residuals: BackendArray) -> BackendArray:
        """[B, parts, N], from the residuals [B, C, N] of these candidates and any after them."""
        weights = self._design.backend.xp.concatenate(self._weights, 1)
        return weights.mT @ residuals[:, : len(self._priors)]

    def _leaders(self) -> tuple[BackendArray, BackendArray]:
        """[B, N] each: the best of the priors so far for each row, and its misfit ratio."""
        backend, join = self._design.backend, self._design.backend.xp.concatenate
        leaders = join([group.scores for group in self.candidates], 1).argmin(1)
        misfits = join([group.misfits for group in self.candidates], 1)
        leading = misfits[backend.places(leaders)[0], leaders, backend.arange(leaders.shape[1])]
        totals = backend.from_host(np.array([1 + 1 / prior.penalty for prior in self._priors]))
        return leaders, leading / misfits[:, 0] * totals[leaders]

    def _offsets(
        self, stage: tuple[Prior, ...], leaders: BackendArray, ratios: BackendArray
    ) -> BackendArray:
        """[B, C, N]: each prior's `score_offset` for the rows that ask for it, else infinity."""
        backend = self._design.backend
        least, most, offsets = _conditions(stage, tuple(self._priors), backend)
        asks = (ratios >= least[:, leaders]) & (ratios <= most)
        return backend.xp.where(asks, offsets, math.inf).swapaxes(0, 1)

    def _add(
        self, priors: list[Prior], offsets: BackendArray, asked: Array, dtype: torch.dtype
    ) -> None:
        design, backend = self._design, self._design.backend
        in_penalties = np.array([[v / prior.penalty for v in prior.variances] for prior in priors])
        weights = backend.from_host(in_penalties) / self.spread[:, None, None]
        smoother: Smoother
        if self._distances is None:
            effects = weights[..., 0] * (design.categories / (design.categories - 1))
            smoother = GroupSmoother(design.first_variable(), effects, backend)
        else:
            used = [any(part) for part in in_penalties.T]
            roots = _factorise(self._distances, weights, used, asked, dtype)
            smoother = KernelSmoother(roots, backend)
        self.candidates.append(Candidates(smoother, self._targets, offsets, [True] * len(priors)))
        self._priors += priors
        self._weights.append(weights)
        self.in_float64 |= dtype == torch.float64


@lru_cache(maxsize=1024)
def _conditions(
    stage: tuple[Prior, ...], tried: tuple[Prior, ...], backend: Backend
) -> tuple[BackendArray, ...]:
    """For a stage's C priors: the least misfit ratio [C, tried] at which a row asks for each, by
    the prior that leads there; the most [C, 1, 1]; and their score offsets [C, 1, 1]."""
    follows = np.array([[not p.after or leader in p.after for leader in tried] for p in stage])
    least, most, offsets = np.array([(*p.misfit_range, p.score_offset) for p in stage]).T[..., None]
    least = np.maximum(least, [GOOD_MISFIT_RATIO * leader.exact for leader in tried])
    tables = np.where(follows, least, np.nan), most[..., None].copy(), offsets[..., None].copy()
    return tuple(map(backend.from_host, tables))


def _factorise(
    distances: Distances, weights: BackendArray, used: list[bool], asked: Array, dtype: torch.dtype
) -> Tensor:
    """[B, C, N, N]: inverse Cholesky factors. Where no row has `asked` [B, C], the identity."""
    if not (everywhere := asked.all()):
        weights = weights * distances.backend.from_host(asked[..., None])
    (roots,) = centred_grams([distances], weights, dtype, used)
    roots.diagonal(dim1=2, dim2=3).add_(1)
    if everywhere:
        return inverse_cholesky(roots, overwrite=True)
    flat, places = roots.flatten(0, 1), to_device(np.flatnonzero(asked), roots.device)
    flat.index_copy_(0, places, inverse_cholesky(flat.index_select(0, places), overwrite=True))
    return roots
