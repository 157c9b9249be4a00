"""The choice among candidates: those whose reward might be highest, and that differ in why."""

import math
from dataclasses import dataclass

import numpy as np

from gradmill_engine.search.ascent import ascend
from gradmill_engine.search.candidates import Candidates
from gradmill_engine.search.model import Model, Prediction
from gradmill_protocol.wire.tensors import Array

# A candidate scores its predicted reward plus this many standard deviations.
_OPTIMISM, _MOST_OPTIMISM = 2.5, 5.0
# Noise hides a small move, so a noisy search is bolder, and fully so once the noise has this
# variance. The best of n outcomes lies about sqrt(log n) deviations up, and its optimism follows.
_MUCH_NOISE, _OPTIMISM_PER_DEVIATION = 0.3, 0.7
_VARIATIONS, _VARIATIONS_IN_NOISE = 64, 32
_VARIATIONS_PER_CHOICE = 8
# The best variations are varied again, since a good pair of changes is rarely drawn at once.
_PARENTS = 4
_ROUNDS_IN_NOISE, _ROUNDS_FOR_BELIEF = 5, 12
# Beyond the first, on average. Under noise, an evaluation that tests several teaches more.
_EXTRA_CHANGES, _EXTRA_CHANGES_PER_NOISE, _LARGEST_SHARE_CHANGED = 0.5, 2.0, 0.1
# A chance of failing under the first costs nothing, and one over the second rules a sample out.
_RISKS = (0.2, 0.6)
# Keeps the update for a choice finite where the model is already sure.
_LEAST_NOISE = 1e-3


@dataclass(frozen=True)
class _Judge:
    """Scores a sample by its predicted reward, how unsure that is, and its chance of failing."""

    model: Model
    failures: Model | None
    optimism: float

    def scores(self, samples: Array) -> Array:
        hopes = (
            self.hopes(self.model.predict(samples)) if self.optimism else self.model.means(samples)
        )
        return np.asarray(hopes - self.penalties(samples, hopes))

    def ranked(self, samples: Array) -> Array:
        return samples[np.argsort(-self.scores(samples))]

    def hopes(self, prediction: Prediction) -> Array:
        deviations = self.model.unit * np.sqrt(prediction.variances)
        return np.asarray(prediction.means + self.optimism * deviations)

    def penalties(self, samples: Array, hopes: Array) -> Array:
        if self.failures is None:
            return np.zeros(len(samples))
        risks = self.failures.means(samples)
        # Failures that strike everywhere alike are no reason to avoid anything.
        harm = np.interp(risks - risks.min().clip(min=0), _RISKS, (0, 1))
        return np.asarray(harm * (np.ptp(hopes) + self.model.unit))


def choose(model: Model, failures: Model | None, candidates: Candidates, count: int) -> Array:
    """Up to `count` samples. There is none only if none is left."""
    judge = _Judge(model, failures, _optimism(model.noise, candidates.outcomes))
    pool = _shortlist(judge, candidates, count)
    if not len(pool):
        return pool
    prediction = model.predict(pool)
    penalties = judge.penalties(pool, judge.hopes(prediction))
    chosen = [int((judge.hopes(prediction) - penalties).argmax())]
    if count > 1:
        covariance = model.covariance(pool, prediction)
        for _ in range(min(count, len(pool)) - 1):
            # As if the last choice had earned just what is predicted: only the variances change.
            last = covariance[chosen[-1]]
            covariance -= np.outer(last, last / (last[chosen[-1]] + model.noise + _LEAST_NOISE))
            penalties[chosen[-1]] = np.inf
            prediction = prediction._replace(variances=covariance.diagonal().clip(min=0))
            chosen.append(int((judge.hopes(prediction) - penalties).argmax()))
    return pool[chosen]


def believed_best(model: Model, failures: Model | None, candidates: Candidates) -> Array:
    """The sample with the highest predicted reward near the best, or none if it is pending."""
    judge, leader = _Judge(model, failures, optimism=0), model.evidence.samples[[model.leader()]]
    return candidates.available(ascend(leader, judge.scores, candidates, _ROUNDS_FOR_BELIEF))


def _optimism(noise: float, outcomes: int) -> float:
    boldest = _OPTIMISM_PER_DEVIATION * math.sqrt(math.log(outcomes))
    boldest = min(max(boldest, _OPTIMISM), _MOST_OPTIMISM)
    return float(np.interp(noise, (0, _MUCH_NOISE), (_OPTIMISM, boldest)))


def _shortlist(judge: _Judge, candidates: Candidates, count: int) -> Array:
    """High-scoring samples near the best: at least `count`, if so many are left."""
    model, noisy = judge.model, judge.model.evidence.noisy
    leader = model.evidence.samples[model.leader()]
    width = (_VARIATIONS_IN_NOISE if noisy else _VARIATIONS) + _VARIATIONS_PER_CHOICE * (count - 1)
    extra = min(_EXTRA_CHANGES_PER_NOISE * model.noise, _LARGEST_SHARE_CHANGED * len(leader))
    pool = candidates.around(leader, width, _EXTRA_CHANGES + extra)
    if not len(pool):
        return pool
    ranked = judge.ranked(pool)
    if noisy:
        improved = ascend(ranked[:count], judge.scores, candidates, _ROUNDS_IN_NOISE)
    else:
        children = candidates.changed(ranked[:_PARENTS], _VARIATIONS, extra_changes=0)
        improved = candidates.available(np.concatenate([ranked[:_PARENTS], children]))
    return candidates.available(np.concatenate([ranked[: _PARENTS * count], improved]))
