"""The choice among candidates: those whose reward might be highest, and that differ in why."""

import math
from dataclasses import dataclass

import numpy as np

from gradmill_engine.search.ascent import ascend
from gradmill_engine.search.candidates import Candidates
from gradmill_engine.search.evidence import Evidence
from gradmill_engine.search.model import Model, Prediction
from gradmill_protocol.wire.tensors import Array

# A candidate scores its predicted reward plus this many standard deviations. For the final row of
# a search, being unknown counts only as a chance to beat the best, and not at all in much noise.
_OPTIMISM, _FINAL_OPTIMISM = 2.5, 0.8
# Noise hides a small move, so a noisy search is bolder, and fully so once the noise has this
# variance. The best of n outcomes lies about sqrt(log n) deviations up, and its optimism follows.
_MUCH_NOISE, _OPTIMISM_PER_DEVIATION, _MOST_OPTIMISM = 0.3, 0.7, 5.0
_VARIATIONS, _VARIATIONS_PER_CHOICE, _KEPT_PER_CHOICE = 64, 8, 4
# Beyond the first, on average. Under noise, an evaluation that tests several teaches more.
_EXTRA_CHANGES, _EXTRA_CHANGES_PER_NOISE, _LARGEST_SHARE_CHANGED = 0.5, 4.0, 0.1
# Rounds of a climb. A deterministic search does best in short steps, until its final ones.
_ROUNDS, _FINAL_ROUNDS = 1, 4
# A noisy score peaks far from the best row, so its climb gets what time allows: the most rounds on
# a model of up to this many outcomes, and fewer on a larger one, where each takes longer.
_LEAST_NOISY_ROUNDS, _MOST_NOISY_ROUNDS, _QUICK_OUTCOMES = 3, 14, 170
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


def choose(
    model: Model, failures: Model | None, candidates: Candidates, count: int, *, final: bool
) -> Array:
    """Up to `count` samples. There is none only if none is left."""
    judge = _Judge(model, failures, _optimism(model.noise, candidates.outcomes, final))
    pool = _shortlist(judge, candidates, count, _rounds(model.evidence, count, final))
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


def _optimism(noise: float, outcomes: int, final: bool) -> float:
    boldest = _OPTIMISM_PER_DEVIATION * math.sqrt(math.log(outcomes))
    boldest = min(max(boldest, _OPTIMISM), _MOST_OPTIMISM)
    ends = (_FINAL_OPTIMISM, 0) if final else (_OPTIMISM, boldest)
    return float(np.interp(noise, (0, _MUCH_NOISE), ends))


def _shortlist(judge: _Judge, candidates: Candidates, count: int, rounds: int) -> Array:
    """High-scoring samples near the best: at least `count`, if so many are left."""
    model = judge.model
    leader = model.evidence.samples[model.leader()]
    width = _VARIATIONS + _VARIATIONS_PER_CHOICE * (count - 1)
    extra = min(_EXTRA_CHANGES_PER_NOISE * model.noise, _LARGEST_SHARE_CHANGED * len(leader))
    pool = candidates.around(leader, width, _EXTRA_CHANGES + extra)
    if not len(pool):
        return pool
    ranked = judge.ranked(pool)
    improved = ascend(ranked[:count], judge.scores, candidates, rounds)
    return candidates.available(np.concatenate([ranked[: _KEPT_PER_CHOICE * count], improved]))


def _rounds(evidence: Evidence, count: int, final: bool) -> int:
    if not evidence.noisy:
        return _FINAL_ROUNDS if final else _ROUNDS
    cost = (len(evidence.samples) / _QUICK_OUTCOMES) ** 2 * math.sqrt(count)
    return max(round(_MOST_NOISY_ROUNDS / max(cost, 1)), _LEAST_NOISY_ROUNDS)
