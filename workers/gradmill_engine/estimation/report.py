"""All that is found out about a request's problems, and the one place that makes it a reply."""

import math
from typing import Any

import numpy as np

from gradmill_engine.backend.arrays import Backend
from gradmill_engine.diagnostics.results import Results, refuse_tiny_rewards
from gradmill_engine.estimation.questions import Earnings
from gradmill_engine.estimators import pathwise
from gradmill_engine.interface import Estimator
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate

_PER_PROBLEM = ("status", "evaluations", "variance", "snr", "expected_reward_interval")
_PER_ENTRY = ("stderr", "interval")


class Report:
    """The public arrays have one flag for each problem."""

    def __init__(self, estimate: Estimate, backend: Backend) -> None:
        self._estimate, problems = estimate, estimate.policy.problems
        self.results = Results(estimate, backend)
        self.doubtful = np.zeros(problems, bool)
        """It lost a row that the others cannot stand in for."""
        self.blank = np.zeros(problems, bool)
        """It has too few rows left for an estimate."""
        self._dropped, self._filled, self._has_free_rows = np.zeros((3, problems), bool)
        self._evaluations, self._missing = np.zeros((2, problems), np.int64)
        self._weights: list[tuple[Array, Array]] = []

    def count(self, problems: Array, earnings: Earnings, paid: Array | None) -> None:
        """An outside reward's rows. `problems` holds the problem of each."""
        failed = earnings.failed
        np.add.at(self._evaluations, problems if paid is None else problems[paid], 1)
        if failed.any():
            self._dropped[problems[np.isnan(earnings.rewards)]] = True
            self._filled[problems[failed & ~np.isnan(earnings.rewards)]] = True
            np.add.at(self._missing, problems[failed if paid is None else failed & paid], 1)
        if paid is not None:
            self._has_free_rows[problems[~paid]] = True

    def correct_weights(self, sources: Array, weights: Array) -> None:
        """Note the final weights of rows that went out with other ones."""
        self._weights.append((sources[sources >= 0], weights[sources >= 0]))

    def replies(
        self, estimator: Estimator, shares: list[tuple[Estimate, slice]]
    ) -> list[dict[str, Any]]:
        """One for each request, from its share of the problems."""
        estimate, reward = self._estimate, self._estimate.reward
        dtype = estimate.policy.logits.dtype
        # A reward for a failed row is a jump, which a pathwise gradient cannot see.
        jumps = self._filled & (estimator.tell is pathwise.tell)
        # Known rows never fail, so dropping the others tilts the estimate towards what is known.
        columns = self.results.finish(self.doubtful | jumps | (self._dropped & self._has_free_rows))
        columns["expected_reward"][self.blank] = np.nan
        columns["evaluations"] += self._evaluations
        columns["biased"] |= self._dropped | jumps
        columns["missing"] = self._missing
        if estimate.precision:
            columns["precision"] = columns["precision"].astype(dtype)
        details = self.results.details()
        if reward.terms:
            # Where every row failed, nothing is known of the terms.
            unknown = np.full((estimate.policy.problems, reward.terms.count), np.nan)
            columns["expected_terms"] = details.pop("expected_terms", unknown).astype(dtype)
        replies = [_reply(each, estimator, share, columns, details) for each, share in shares]
        if self._weights and estimate.sends_weights:
            weights = np.zeros(columns["evaluations"].sum())
            for sources, shared in self._weights:
                np.add.at(weights, sources, shared)
            replies[0]["weights"] = weights.astype(dtype)
        return replies


def _reply(
    estimate: Estimate,
    estimator: Estimator,
    problems: slice,
    columns: dict[str, Array],
    details: dict[str, Array],
) -> dict[str, Any]:
    def share(column: Array) -> Any:
        if estimate.batched:
            return column[problems].tolist() if column.dtype.kind == "U" else column[problems]
        if column.ndim > 1:
            return column[problems.start]
        value = column[problems.start].item()
        return None if isinstance(value, float) and not math.isfinite(value) else value

    refuse_tiny_rewards(estimate, float(columns["largest_reward"][problems].max()))
    diagnostics = {name: share(columns[name]) for name in _PER_PROBLEM}
    if estimate.precision:
        diagnostics["precision"] = share(columns["precision"])
    if estimate.reward.on_missing != "refuse" or columns["missing"][problems].any():
        diagnostics["missing"] = share(columns["missing"])
    exact = columns["status"] == "exact"
    if estimate.full_diagnostics and not (estimate.compact and exact[problems].all()):
        for name in _PER_ENTRY:
            if name not in columns:
                columns[name] = _no_errors(columns["gradient"], exact)
            diagnostics[name] = share(columns[name])
    diagnostics["details"] = {"method": estimator.label} if estimator.label else {}
    for name, column in details.items():
        # Plain lists, because `details` has no schema that would tell a client to unpack them.
        value = share(column)
        diagnostics["details"][name] = value.tolist() if estimate.batched else value
    name = estimator.reported_as or estimate.estimator
    return {
        "gradient": share(columns["gradient"]),
        "expected_reward": share(columns["expected_reward"]),
        **({"expected_terms": share(columns["expected_terms"])} if estimate.reward.terms else {}),
        "estimator": name,
        "unbiased": CATALOG[name].unbiased and not columns["biased"][problems].any(),
        "seed": estimate.seed,
        "diagnostics": diagnostics,
        # The worker takes this out again, when it files the step.
        **({"reward_range": columns["reward_range"][problems]} if estimate.run else {}),
    }


def _no_errors(gradient: Array, exact: Array) -> Array:
    """Where no variance was measured: 0 for an exact problem, and undefined for any other."""
    errors = np.zeros(gradient.shape, gradient.dtype)
    errors[~exact] = np.nan
    return errors
