"""Suggestions and the best row, from a Gaussian process near the best row so far."""

import math
from functools import cached_property

import numpy as np
from numpy.random import Generator

from gradmill_engine.search import evidence
from gradmill_engine.search.candidates import Candidates
from gradmill_engine.search.choice import choose
from gradmill_engine.search.evidence import Evidence, since_last_restart
from gradmill_engine.search.kernel import Kernel
from gradmill_engine.search.model import NOISE, Model, fit_variances, prior_variances
from gradmill_protocol.studies.rows import Best, Definition, StudyRows
from gradmill_protocol.wire.tensors import Array

_RANDOM_ROWS = 4
_NOISE_INFLATION = 4.0
# The most outcomes in a model: of a deterministic reward, and the coarse one that locates the best.
_MODEL_OUTCOMES, _COARSE_OUTCOMES = 256, 128
# A noisy row says less, so the model grows with the study: at these rows, it has these outcomes.
_NOISY_ROWS, _NOISY_OUTCOMES = (500, 1000), (352, 768)
# `best` is always an evaluated row, and a noisy search tries rows far from what it believes best.
# So once in this many rows it chooses as if it were ending: less often if it knows when it will.
_FINAL_EVERY, _FINAL_EVERY_WITH_END = 10, 100
# Pending rows beyond this many more likely were abandoned than are running.
_MOST_RUNNING = 32
_MOST_PENDING = 96
# A large count is chosen in groups, each with the earlier ones pending.
_GROUP = 32
# Variances are fitted to a study's first rows, and again whenever it has grown by this factor.
_FIRST_FIT, _REFIT_GROWTH, _FITTING_OUTCOMES = 8, 1.25, 192


class Search:
    """The search of one study. It caches hyperparameters between calls, which changes no result."""

    def __init__(self, definition: Definition) -> None:
        self._kernel = Kernel(definition)
        self._fit: _Hyperparameters | None = None

    def suggest(
        self,
        rows: StudyRows,
        pending: Array,
        count: int,
        rng: Generator,
        remaining: int | None = None,
    ) -> Array:
        """[count, variables], or fewer once a deterministic study has no more to offer.
        The caller will ask for `remaining` rows after these, if it knows."""
        candidates, chosen = Candidates(rows, pending, rng), pending[:0]
        known, noisy = self._evidence_for_suggestions(rows), not rows.definition.deterministic
        if known is not None and noisy and not (np.ptp(known.means) or known.squares.any()):
            # Equal rewards leave only the risk of failing to go by, which a repeat always wins.
            candidates.take(rows.outcomes)
        finals = _final_rows(rows, len(pending), count, remaining)
        outliers = evidence.to_repeat(rows)
        while wanted := count - len(chosen):
            if known is None:
                group = candidates.fresh(wanted)
            elif len(chosen) == finals and len(repeats := candidates.available(outliers)):
                group = repeats[:1]
            else:
                models = self._models(rows, known, np.concatenate([pending, chosen]))
                final = len(chosen) < finals
                size = min(finals - len(chosen) if final else wanted, _GROUP)
                group = choose(*models, candidates, size, final=final)
            if not len(group):
                if not noisy:
                    break
                # Every outcome is pending, and a noisy one is worth evaluating again.
                candidates.forget_pending()
            candidates.take(group)
            chosen = np.concatenate([chosen, group])
        return chosen

    def best(self, rows: StudyRows) -> Best | None:
        """For a noisy reward: the reliable outcome with the highest fitted mean."""
        rewarded = evidence.rewarded(rows)
        if rows.definition.deterministic or not len(rewarded):
            return rows.highest()
        rewarded = evidence.reliable(rows, rewarded)
        variances, cut = self._fitted(rows).variances, evidence.clipped(rows)
        known = _near_best(self._kernel, variances, cut, rewarded, _NOISY_OUTCOMES[-1])
        model = Model(self._kernel, variances, known, known.samples[:0])
        incumbent = model.incumbent()
        mean, interval = model.fitted()[incumbent], model.interval(incumbent)
        # Without repeats, noise is hard to tell from a rough reward. Allow for much more of it.
        inflated = np.append(variances[:NOISE], _NOISE_INFLATION * variances[NOISE])
        noisier = Model(self._kernel, inflated, known, known.samples[:0])
        if interval is not None and (other := noisier.interval(incumbent)) is not None:
            interval = max(interval, float(abs(noisier.fitted()[incumbent] - mean)) + other)
        seen = np.nanmin(rows.rewards), np.nanmax(rows.rewards)
        return Best(known.samples[incumbent], float(np.clip(mean, *seen)), interval)

    def _evidence_for_suggestions(self, rows: StudyRows) -> Evidence | None:
        """The training data, or None while there are too few distinct rewards to fit a model."""
        attempt = since_last_restart(rows)
        attempt[rows.replaced] = False
        rewards = rows.rewards[attempt & ~np.isnan(rows.rewards)]
        if len(rewards) < _RANDOM_ROWS or rewards.min() == rewards.max():
            failures = attempt.sum() - len(rewards)
            if failures < max(_RANDOM_ROWS, len(rewards)) or np.isnan(rows.rewards).all():
                return None
            # Random rows mostly fail, so search beside those that did not, however few they are.
            attempt |= not len(rewards)
        rewarded, variances = evidence.rewarded(rows, attempt), self._fitted(rows).variances
        most = _MODEL_OUTCOMES
        if not rows.definition.deterministic:
            most = int(np.interp(len(rows), _NOISY_ROWS, _NOISY_OUTCOMES))
        return _near_best(self._kernel, variances, evidence.clipped(rows), rewarded, most)

    def _models(
        self, rows: StudyRows, known: Evidence, pending: Array
    ) -> tuple[Model, Model | None]:
        """A model of the reward, and one of the failure rate if any row has failed."""
        fit = self._fitted(rows)
        # A row that failed has taught nothing, but must not look attractive for being unknown.
        unknown = np.concatenate([rows.outcomes[rows.totals.counts == 0], pending])
        model = Model(self._kernel, fit.variances, known, unknown[-_MOST_PENDING:])
        if (rows.tries == rows.totals.counts).all():
            return model, None
        failures = evidence.of_failures(rows, known.samples[model.incumbent()], _FITTING_OUTCOMES)
        return model, Model(self._kernel, fit.failure_variances, failures, pending[:0])

    def _fitted(self, rows: StudyRows) -> "_Hyperparameters":
        growths = math.floor(math.log(len(rows) / _FIRST_FIT, _REFIT_GROWTH))
        count = int(_FIRST_FIT * _REFIT_GROWTH**growths)
        fit = self._fit
        replaced = len(rows.replaced[rows.replaced < count])
        if fit is None or (len(fit.rows), len(fit.rows.replaced)) != (count, replaced):
            fit = self._fit = _Hyperparameters(self._kernel, evidence.clipped(rows.first(count)))
        return fit


def _final_rows(rows: StudyRows, pending: int, count: int, remaining: int | None) -> int:
    """How many of `count` rows to choose as if the search ended with them."""
    every = _FINAL_EVERY if remaining is None else _FINAL_EVERY_WITH_END
    due = not rows.definition.deterministic and (len(rows) + pending) % every + count >= every
    # The last row of each worker ends too late to guide another.
    late = 0 if remaining is None else min(pending, _MOST_RUNNING) + count - remaining
    return min(max(late, int(due)), count)


class _Hyperparameters:
    """The kernel's variances, fitted to these rows when first needed."""

    def __init__(self, kernel: Kernel, rows: StudyRows) -> None:
        self._kernel, self.rows = kernel, rows

    @cached_property
    def _known(self) -> Evidence | None:
        rows, rewarded = self.rows, evidence.rewarded(self.rows)
        if rows.totals.counts.sum() < _FIRST_FIT:
            return None
        return _near_best(
            self._kernel, prior_variances(self._kernel), rows, rewarded, _FITTING_OUTCOMES
        )

    @cached_property
    def variances(self) -> Array:
        if self._known is None:
            return prior_variances(self._kernel)
        return fit_variances(self._kernel, self._known, fit_signal=self._known.noisy)

    @cached_property
    def failure_variances(self) -> Array:
        if self._known is None:
            return prior_variances(self._kernel)
        centre = self._known.samples[self._known.means.argmax()]
        return fit_variances(
            self._kernel, evidence.of_failures(self.rows, centre, _FITTING_OUTCOMES)
        )


def _near_best(
    kernel: Kernel, variances: Array, rows: StudyRows, among: Array, most: int
) -> Evidence:
    if len(among) <= most:
        return evidence.of_rewards(rows, among)
    if rows.definition.deterministic:
        centre = rows.outcomes[among[rows.totals.means[among].argmax()]]
    else:
        coarse = evidence.of_rewards(rows, evidence.promising(rows, among, _COARSE_OUTCOMES))
        centre = coarse.samples[Model(kernel, variances, coarse, coarse.samples[:0]).incumbent()]
    return evidence.of_rewards(rows, evidence.near(rows, among, centre, most))
