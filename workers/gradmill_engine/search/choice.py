"""The choice among candidates: those whose reward might be highest, and that differ in why."""

import numpy as np

from gradmill_engine.search.candidates import Candidates
from gradmill_engine.search.model import Model, Prediction
from gradmill_protocol.wire.tensors import Array

# A candidate scores its predicted reward plus this many standard deviations. Noise hides a
# small step, so a noisy search is bolder, and fully so once the noise has this variance.
_OPTIMISM, _OPTIMISM_IN_NOISE, _MUCH_NOISE = 2.5, 4.0, 0.3
_VARIATIONS = 64
_VARIATIONS_PER_CHOICE = 8
# The best variations are varied again, since a good pair of changes is rarely drawn at once.
_PARENTS = 4
_ROUNDS_IN_NOISE, _CLIMBING_ROUNDS = 2, 6
# Beyond the first, on average. Under noise, an evaluation that tests several teaches more.
_EXTRA_CHANGES, _EXTRA_CHANGES_PER_NOISE, _LARGEST_SHARE_CHANGED = 0.5, 3.0, 0.2
# A chance of failing under the first costs nothing, and one over the second rules a sample out.
_RISKS = (0.2, 0.6)
# Keeps the update for a choice finite where the model is already sure.
_LEAST_NOISE = 1e-3


def choose(model: Model, failures: Model | None, candidates: Candidates, count: int) -> Array:
    """Up to `count` samples. There is none only if none is left."""
    width = _VARIATIONS + _VARIATIONS_PER_CHOICE * (count - 1)
    leader = model.evidence.samples[model.leader()]
    extra = min(_EXTRA_CHANGES_PER_NOISE * model.noise, _LARGEST_SHARE_CHANGED * len(leader))
    optimism = float(np.interp(model.noise, (0, _MUCH_NOISE), (_OPTIMISM, _OPTIMISM_IN_NOISE)))
    pool = candidates.around(leader, width, _EXTRA_CHANGES + extra)
    if not len(pool):
        return pool
    ranked = _ranked(model, failures, pool, optimism)
    parents = ranked[:_PARENTS]
    for _ in range(_ROUNDS_IN_NOISE * model.evidence.noisy):
        parents = _ranked(model, failures, _with_children(candidates, parents), optimism)[:_PARENTS]
    family = _with_children(candidates, parents)
    pool = candidates.available(np.concatenate([ranked[: _PARENTS * count], family]))
    prediction, penalties = _appraise(model, failures, pool, optimism)
    chosen = [int((_scores(model, prediction, optimism) - penalties).argmax())]
    if count > 1:
        covariance = model.covariance(pool, prediction)
        for _ in range(min(count, len(pool)) - 1):
            # As if the last choice had earned just what is predicted: only the variances change.
            last = covariance[chosen[-1]]
            covariance -= np.outer(last, last / (last[chosen[-1]] + model.noise + _LEAST_NOISE))
            penalties[chosen[-1]] = np.inf
            prediction = prediction._replace(variances=covariance.diagonal().clip(min=0))
            chosen.append(int((_scores(model, prediction, optimism) - penalties).argmax()))
    return pool[chosen]


def climb(model: Model, failures: Model | None, candidates: Candidates) -> Array:
    """The sample with the highest predicted reward near the best, or none if none is left."""
    top = candidates.around(model.evidence.samples[model.leader()], _VARIATIONS, _EXTRA_CHANGES)
    if not len(top):
        return top
    top = _ranked(model, failures, top, optimism=0)[:1]
    for _ in range(_CLIMBING_ROUNDS):
        top = _ranked(model, failures, _with_children(candidates, top), optimism=0)[:1]
    return top


def _with_children(candidates: Candidates, parents: Array) -> Array:
    children = candidates.variations(parents, _VARIATIONS, extra_changes=0)
    return candidates.available(np.concatenate([parents, children]))


def _ranked(model: Model, failures: Model | None, pool: Array, optimism: float) -> Array:
    prediction, penalties = _appraise(model, failures, pool, optimism)
    return pool[np.argsort(-_scores(model, prediction, optimism) + penalties)]


def _scores(model: Model, prediction: Prediction, optimism: float) -> Array:
    return np.asarray(prediction.means + optimism * model.unit * np.sqrt(prediction.variances))


def _appraise(
    model: Model, failures: Model | None, pool: Array, optimism: float
) -> tuple[Prediction, Array]:
    """The prediction, and what each sample's score loses for its chance of failing."""
    prediction = model.predict(pool)
    if failures is None:
        return prediction, np.zeros(len(pool))
    risks = failures.predict(pool).means
    # Failures that strike everywhere alike are no reason to avoid anything.
    harm = np.interp(risks - risks.min().clip(min=0), _RISKS, (0, 1))
    return prediction, harm * (np.ptp(_scores(model, prediction, optimism)) + model.unit)
