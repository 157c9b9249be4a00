"""Ranking estimators on one request, by repeating each at the same budget."""

import math
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace

from gradmill_engine.diagnostics.results import too_large
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.requests import LARGEST_SEED
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.kinds import Compare
from gradmill_protocol.work.state import read_state


@dataclass
class _Contender:
    name: str
    options: dict[str, Any]
    samples: int
    state: str = "new"
    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(()))
    squared_deviations: float = 0.0
    evaluations: float = 0.0
    seconds: float = 0.0
    exact: bool = False
    unbiased: bool = True

    def record(self, reply: dict[str, Any], seconds: float) -> None:
        self.count += 1
        deviation = np.asarray(reply["gradient"], np.float64) - self.mean
        self.mean = self.mean + deviation / self.count
        self.squared_deviations += float(np.vdot(deviation, deviation)) * (1 - 1 / self.count)
        self.evaluations += float(np.mean(reply["diagnostics"]["evaluations"]))
        self.seconds += seconds
        self.state = reply.get("state", self.state)
        self.exact = bool(np.all(np.asarray(reply["diagnostics"]["status"]) == "exact"))
        self.unbiased &= reply["unbiased"]

    def result(self, truth: Array | None, problems: int) -> dict[str, Any]:
        variance = self.squared_deviations / max(self.count - 1, 1) / problems
        bias = mse = None
        if truth is not None and not CATALOG[self.name].other_objective:
            offset = float(np.vdot(error := self.mean - truth, error)) / problems
            mse = offset + self.squared_deviations / self.count / problems
            # Noise alone puts the mean of the repeats variance / count from the truth.
            bias = math.sqrt(max(offset - variance / self.count, 0.0))
        if not math.isfinite(variance + (mse or 0.0)):
            raise too_large("float64")
        return {
            "estimator": self.name,
            "options": self.options,
            "samples": self.samples,
            "unbiased": self.unbiased,
            "variance": variance,
            "bias": bias,
            "mse": mse,
            "evaluations": self.evaluations / self.count,
            "seconds": self.seconds / self.count,
        }


class Comparison:
    """Run each `next_estimate` and `record` its reply, until there is none; then take `reply`."""

    def __init__(self, compare: Compare) -> None:
        self._compare, self._estimate = compare, compare.estimate
        samples = self._estimate.samples
        self._contenders = [_Contender(*choice, samples) for choice in compare.contenders]
        self._smaller = [_Contender(*compare.contenders[i], less) for i, less in compare.smaller]
        self._reference = _Contender("exact", {}, samples) if compare.has_reference else None
        # Each contender's trials run together, so that progress tells whose turn it is.
        self._trials = [[contender] for contender in self._contenders]
        for (index, _), trial in zip(compare.smaller, self._smaller, strict=True):
            self._trials[index].append(trial)
        self._waiting = [self._reference] if self._reference else []
        self._waiting += chain.from_iterable(self._trials)
        words = np.random.SeedSequence(self._estimate.seed).generate_state(
            compare.repeats, np.uint64
        )
        self._seeds = (words & np.uint64(LARGEST_SEED)).tolist()

    def progress(self) -> float:
        """From 0 to 1, with an equal share for each contender."""
        repeats = self._compare.repeats
        shares = [fmean(1 if t.exact else t.count / repeats for t in own) for own in self._trials]
        return fmean(shares)

    def next_estimate(self) -> Estimate | None:
        if not self._waiting:
            return None
        contender, estimate = self._waiting[0], self._estimate
        state = estimate.state and read_state(
            contender.state, contender.name, estimate.policy.layout
        )
        if contender is self._reference and estimate.reward.tables is not None:
            estimate = replace(estimate, reward=estimate.reward.tables)
        return replace(
            estimate,
            estimator=contender.name,
            options=contender.options,
            samples=contender.samples,
            seed=self._seeds[contender.count],
            full_diagnostics=False,
            state=state,
        )

    def record(self, reply: dict[str, Any], seconds: float) -> None:
        contender = self._waiting[0]
        contender.record(reply, seconds)
        # An exact answer is not repeated, since rewards may cost money.
        if contender.exact or contender.count == self._compare.repeats:
            del self._waiting[0]
        if contender is self._reference and self._estimate.reward.tables is None:
            for trial in self._waiting:
                if trial.name == "exact":
                    trial.record(reply, seconds)
            self._waiting = [trial for trial in self._waiting if trial.name != "exact"]

    def reply(self) -> dict[str, Any]:
        # An enumeration that lost rows is not the true gradient.
        reference = self._reference
        truth = reference.mean if reference and reference.unbiased else None
        problems = self._estimate.policy.problems
        return {
            "results": sorted((c.result(truth, problems) for c in self._contenders), key=_rank),
            "smaller": [trial.result(truth, problems) for trial in self._smaller],
            "skipped": [{"estimator": name, "code": code} for name, code in self._compare.skipped],
            "seed": self._estimate.seed,
        }


def _rank(result: dict[str, Any]) -> tuple[int, float]:
    if result["mse"] is not None:
        return 0, result["mse"]
    return (1 if CATALOG[result["estimator"]].unbiased else 2), result["variance"]
