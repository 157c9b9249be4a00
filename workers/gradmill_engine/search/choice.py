"""The choice among candidates: those whose reward might be highest, and that differ in why."""

import numpy as np

from gradmill_engine.search.candidates import Candidates
from gradmill_engine.search.model import Model, Prediction
from gradmill_protocol.wire.tensors import Array

# A candidate scores its predicted reward plus this many standard deviations.
_OPTIMISM = 2.5
_VARIATIONS = 64
_VARIATIONS_PER_CHOICE = 8
# The best variations are varied again, since a good pair of changes is rarely drawn at once.
_PARENTS = 4
# Beyond the first, on average. Under noise, an evaluation that tests several teaches more.
_EXTRA_CHANGES, _EXTRA_CHANGES_IN_NOISE = 0.5, 1.5
# A chance of failing under the first costs nothing, and one over the second rules a sample out.
_RISKS = (0.2, 0.6)
# Keeps the update for a choice finite where the model is already sure.
_LEAST_NOISE = 1e-3


def choose(model: Model, failures: Model | None, candidates: Candidates, count: int) -> Array:
    """Up to `count` samples. There is none only if none is left."""
    width = _VARIATIONS + _VARIATIONS_PER_CHOICE * (count - 1)
    extra = _EXTRA_CHANGES + _EXTRA_CHANGES_IN_NOISE * min(model.noise, 1)
    pool = candidates.around(model.evidence.samples[model.leader()], width, extra)
    if not len(pool):
        return pool
    prediction, penalties = _appraise(model, failures, pool)
    ranked = pool[np.argsort(-_scores(model, prediction) + penalties)]
    children = candidates.variations(ranked[:_PARENTS], _VARIATIONS, extra_changes=0)
    pool = candidates.available(np.concatenate([ranked[: _PARENTS * count], children]))
    prediction, penalties = _appraise(model, failures, pool)
    chosen = [int((_scores(model, prediction) - penalties).argmax())]
    if count > 1:
        covariance = model.covariance(pool, prediction)
        for _ in range(min(count, len(pool)) - 1):
            # As if the last choice had earned just what is predicted: only the variances change.
            last = covariance[chosen[-1]]
            covariance -= np.outer(last, last / (last[chosen[-1]] + model.noise + _LEAST_NOISE))
            penalties[chosen[-1]] = np.inf
            prediction = prediction._replace(variances=covariance.diagonal().clip(min=0))
            chosen.append(int((_scores(model, prediction) - penalties).argmax()))
    return pool[chosen]


def _scores(model: Model, prediction: Prediction) -> Array:
    return np.asarray(prediction.means + _OPTIMISM * model.unit * np.sqrt(prediction.variances))


def _appraise(model: Model, failures: Model | None, pool: Array) -> tuple[Prediction, Array]:
    """The prediction, and what each sample's score loses for its chance of failing."""
    prediction = model.predict(pool)
    if failures is None:
        return prediction, np.zeros(len(pool))
    risks = failures.predict(pool).means
    # Failures that strike everywhere alike are no reason to avoid anything.
    harm = np.interp(risks - risks.min().clip(min=0), _RISKS, (0, 1))
    return prediction, harm * (np.ptp(_scores(model, prediction)) + model.unit)
