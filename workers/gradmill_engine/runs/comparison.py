"""Ranking estimators on one request, by repeating each at the same budget."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from gradmill_engine.diagnostics.float_range import too_large
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.requests.common import LARGEST_SEED
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.compare import Compare
from gradmill_protocol.work.estimates import Estimate, Tables
from gradmill_protocol.work.state import read_state


@dataclass
class _Contender:
    name: str
    options: dict[str, Any]
    state: str = "new"
    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(()))
    squared_deviations: float = 0.0
    evaluations: float = 0.0
    seconds: float = 0.0
    exact: bool = False

    def record(self, reply: dict[str, Any], seconds: float) -> None:
        self.count += 1
        step = np.asarray(reply["gradient"], np.float64) - self.mean
        self.mean = self.mean + step / self.count
        self.squared_deviations += float(np.vdot(step, step)) * (1 - 1 / self.count)
        self.evaluations += float(np.mean(reply["diagnostics"]["evaluations"]))
        self.seconds += seconds
        self.state = reply.get("state", self.state)
        self.exact = bool(np.all(np.asarray(reply["diagnostics"]["status"]) == "exact"))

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
            "unbiased": CATALOG[self.name].unbiased,
            "variance": variance,
            "bias": bias,
            "mse": mse,
            "evaluations": self.evaluations / self.count,
            "seconds": self.seconds / self.count,
        }


class Comparison:
    """Run each `next_estimate` and `record` its reply, until there is none; then take `reply`."""

    def __init__(self, compare: Compare) -> None:
        self._estimate, self._repeats = compare.estimate, compare.repeats
        self._contenders = [_Contender(*contender) for contender in compare.contenders]
        self._reference = _Contender("exact", {}) if _has_exact_gradient(compare) else None
        self._waiting = [c for c in (self._reference, *self._contenders) if c is not None]
        words = np.random.SeedSequence(self._estimate.seed).generate_state(self._repeats, np.uint64)
        self._seeds = (words & np.uint64(LARGEST_SEED)).tolist()
        # At most: an exact answer is not repeated, since rewards may cost money.
        self.runs = len(self._contenders) * self._repeats + (self._reference is not None)

    def next_estimate(self) -> Estimate | None:
        if not self._waiting:
            return None
        contender, estimate = self._waiting[0], self._estimate
        state = estimate.state and read_state(
            contender.state, contender.name, estimate.policy.layout
        )
        return replace(
            estimate,
            estimator=contender.name,
            options=contender.options,
            seed=self._seeds[contender.count],
            full_diagnostics=False,
            state=state,
        )

    def record(self, reply: dict[str, Any], seconds: float) -> None:
        contender = self._waiting[0]
        contender.record(reply, seconds)
        if contender.exact or contender.count == self._repeats:
            del self._waiting[0]

    def reply(self) -> dict[str, Any]:
        truth = self._reference.mean if self._reference else None
        results = [each.result(truth, self._estimate.policy.problems) for each in self._contenders]
        return {"results": sorted(results, key=_rank), "seed": self._estimate.seed}


def _has_exact_gradient(compare: Compare) -> bool:
    """A callback is enumerated when that costs no more than one more contender would."""
    estimate = compare.estimate
    if isinstance(estimate.reward, Tables):
        return True
    return (
        estimate.reward.deterministic
        and estimate.policy.largest_support() <= estimate.samples * compare.repeats
    )


def _rank(result: dict[str, Any]) -> tuple[int, float]:
    if result["mse"] is not None:
        return 0, result["mse"]
    return (1 if result["unbiased"] else 2), result["variance"]
