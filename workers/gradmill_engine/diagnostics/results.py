"""Collecting finished problems on the device, and working out their figures on the host.

A figure that the reply's floats cannot hold must never reach a caller looking like a result.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import (
    Backend,
    BackendArray,
    add_at,
    as_numpy,
    as_tensor,
    dot_rows,
)
from gradmill_engine.backend.devices import to_host
from gradmill_engine.diagnostics.intervals import (
    NORMAL_QUANTILE,
    checked,
    covering_the_whole,
    error_length,
    student_quantile,
    variances_of,
)
from gradmill_engine.diagnostics.observations import ENOUGH_DISTINCT, Observations
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.interface import Summary
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate, Tables
from gradmill_protocol.work.layout import Policy

_STATUSES = np.array(["ok", "unresolved", "exact"])
# n distinct samples show n - 1 differences in reward, and the unseen outcomes are judged by those.
# So they get Student's t on that many degrees. One difference alone gives no scale.
_QUANTILE_BY_DISTINCT = np.array(
    [math.nan] * 3 + [student_quantile(n - 1) for n in range(3, ENOUGH_DISTINCT)]
)
_LARGEST = {4: float(np.finfo(np.float32).max), 8: float(np.finfo(np.float64).max)}
# Error bars are often a millionth of the rewards. Below these sizes they would underflow: in
# float32 when the reply is written, and in float64 as soon as they are squared.
_SMALLEST_REWARD = {4: 1e-32, 8: 1e-148}
_SMALLEST_FLOAT32 = float(np.finfo(np.float32).tiny)


class Finished(NamedTuple):
    """Some problems whose rows are all in."""

    summary: Summary
    observed: Observations
    distribution: Distribution


class Results:
    def __init__(self, estimate: Estimate, backend: Backend) -> None:
        self._estimate, self._policy, self._backend = estimate, estimate.policy, backend
        self._figures = backend.empty((7, estimate.policy.problems))
        self._evaluations = backend.zeros((estimate.policy.problems,))
        self._error_figures = backend.zeros((5, estimate.policy.problems)) + math.nan
        # Each is allocated when it is first written, so an exact answer never pays for errors.
        self._tensors: dict[str, BackendArray] = {}
        self._details: dict[str, list[tuple[slice | Array, Tensor]]] = defaultdict(list)

    def count(self, problems: slice, evaluations: Tensor | int) -> None:
        self._evaluations[problems] += self._view(evaluations)

    def add(self, problems: slice | Array, finished: Finished) -> None:
        """Nothing here waits for the device."""
        (summary, observed, distribution), view = finished, self._backend.view
        summary, doubts = checked(summary, self._policy.problems)
        details = summary.details
        if observed.terms is not None:
            details = details | {"expected_terms": observed.terms[:, :-1] / observed.terms[:, -1:]}
        for name, values in details.items():
            self._details[name].append((problems, values))
        places = problems if isinstance(problems, slice) else self._backend.from_host(problems)
        gradient, expected = view(summary.gradient), summary.expected_reward
        figures = (
            observed.mean.value if expected is None else view(expected),
            dot_rows(gradient, gradient),
            observed.lowest,
            observed.highest,
            observed.distinct(),
            self._view(summary.exact),
            self._view(summary.biased),
        )
        for row, figure in enumerate(figures):
            # torch converts a dtype when it writes to a slice, but not to a list of places.
            floats = figure if isinstance(figure, int) else self._backend.astype(figure, "float64")
            self._figures[row, places] = floats
        self._write("gradient", places, gradient, summary.categories)
        if summary.variance is None:
            return
        measured = view(summary.variance)
        allowed, of_reward = variances_of(summary, observed, distribution)
        quantile, axes = student_quantile(summary.degrees), tuple(range(1, allowed.ndim))
        if doubts is not None:
            allowed = view(covering_the_whole(summary, doubts, as_tensor(allowed), quantile))
        total = allowed.sum(axes)
        concentration = dot_rows(allowed, allowed) / total / total
        for row, part in enumerate((measured.sum(axes), total, concentration, of_reward)):
            self._error_figures[row, places] = part
        self._error_figures[-1, places] = quantile
        if self._estimate.full_diagnostics:
            # In place, and one at a time: each may take hundreds of megabytes.
            allowed **= 0.5
            allowed *= quantile
            self._write("interval", places, allowed)
            del allowed
            self._write("stderr", places, self._backend.xp.sqrt(measured), summary.categories)

    @np.errstate(all="ignore")
    def finish(self, doubtful: Array | bool = False) -> dict[str, Array]:
        """Everything that has one row for each problem, on the host.

        `stderr` and `interval` are absent if no problem has them. A `doubtful` problem is
        unresolved, whatever it found.
        """
        policy = self._policy
        dtype, scale = policy.logits.dtype, 1 / policy.temperature
        expected, length, lowest, highest, distinct, solved, biased = as_numpy(self._figures)
        variance, allowed, concentration, of_reward, written = as_numpy(self._error_figures)
        exact, sizes = np.greater(solved, doubtful), np.maximum(highest, -lowest)
        quantile = self._allow_for_few_distinct(written, distinct)
        resolved = (highest > lowest) & (sizes >= _SMALLEST_REWARD[dtype.itemsize])
        # An interval of 0 is true only where there is a single outcome.
        resolved &= (quantile > 0) & ((allowed > 0) | ((allowed == 0) & (distinct == 1)))
        unresolved = ~(exact | resolved) | doubtful

        def where_ok(figure: Array) -> Array:
            return np.where(exact, 0.0, np.where(unresolved, np.nan, figure))

        variance = where_ok(variance)
        implied = where_ok(allowed * (quantile / NORMAL_QUANTILE) ** 2)
        snr = np.where(implied > 0, np.maximum(length - variance, 0) / implied, np.nan)
        variance, largest = variance * scale * scale, _LARGEST[dtype.itemsize]
        # A NaN in the length spreads, and fails the comparison; in the variance it is `unresolved`.
        biggest = np.maximum(
            np.sqrt(np.maximum(length, np.fmax(implied, 0))) * scale,
            np.fmax(np.abs(expected), variance),
        ).max()
        if not biggest <= largest:
            raise too_large(dtype.name)
        # A problem may have no rows, and then has no range.
        expected = np.where(lowest <= highest, np.clip(expected, lowest, highest), expected)
        columns = {
            "status": _STATUSES[unresolved + 2 * exact],
            "expected_reward": expected.astype(dtype),
            "expected_reward_interval": where_ok(quantile * np.sqrt(of_reward)).astype(dtype),
            "evaluations": as_numpy(self._evaluations).astype(np.int64),
            "biased": biased > 0,
            "variance": _narrow_variance(variance, dtype),
            "snr": np.minimum(snr, largest).astype(dtype),
            "largest_reward": sizes,
            "reward_range": highest - lowest,
        }
        for name, tensor in self._tensors.items():
            array = as_numpy(tensor)
            if name == "interval" and quantile is not written:
                array *= (quantile / written).reshape(-1, *[1] * (array.ndim - 1))
            if name != "gradient":
                array[exact], array[unresolved] = 0.0, np.nan
            columns[name] = policy.layout.from_engine(array)
        if self._estimate.precision:
            error = error_length(implied, concentration) * scale
            columns["precision"] = _relative(error, columns["gradient"], columns["variance"])
        return columns

    def details(self) -> dict[str, Array]:
        details = {}
        for name, parts in self._details.items():
            found = to_host(torch.cat([values for _, values in parts]))
            everything = np.arange(self._policy.problems)
            absent = np.nan if found.dtype.kind == "f" else 0
            details[name] = np.full((len(everything), *found.shape[1:]), absent, found.dtype)
            details[name][np.concatenate([everything[problems] for problems, _ in parts])] = found
        return details

    def _view(self, figure: Tensor | int) -> BackendArray | int:
        return self._backend.view(figure) if isinstance(figure, Tensor) else figure

    def _write(
        self,
        name: str,
        problems: slice | BackendArray,
        values: BackendArray,
        categories: Tensor | None = None,
    ) -> None:
        backend, logits = self._backend, self._policy.logits
        if name not in self._tensors:
            floats = "float32" if logits.itemsize == 4 else "float64"
            self._tensors[name] = backend.empty(logits.shape, floats)
        target = self._tensors[name][problems]
        if self._policy.temperature != 1:
            values = values / self._policy.temperature
        if categories is None:
            target[...] = values
        else:
            target[...] = 0
            add_at(target, backend.flat_indices(backend.view(categories), target.shape[-1]), values)
        if not isinstance(problems, slice):
            self._tensors[name][problems] = target

    def _allow_for_few_distinct(self, quantile: Array, distinct: Array) -> Array:
        """Raise the quantile where few samples were seen, while some allowed outcome was not."""
        few: Array = (distinct < ENOUGH_DISTINCT) & (quantile > 0)
        if not np.count_nonzero(few):
            return quantile
        policy = self._policy
        doubtful = Policy(policy.layout, policy.logits[few], policy.temperature)
        few[few] = distinct[few] < doubtful.supports()
        raised = quantile.copy()
        raised[few] = np.maximum(quantile[few], _QUANTILE_BY_DISTINCT[distinct[few].astype(int)])
        return raised


def _relative(error: Array, gradient: Array, variance: Array) -> Array:
    """A bound on the error's length, over the gradient's. NaN where there is no error bar."""
    squared_length = np.square(gradient.reshape(len(error), -1).astype(np.float64)).sum(1)
    # Noise lengthens an estimate. Where it may be all that there is, the ratio is large anyway.
    true_squared = np.maximum(squared_length - variance, squared_length / 4)
    shares: Array = np.minimum(error / np.sqrt(true_squared), np.finfo(np.float32).max)
    return np.where(error == 0, 0.0, shares)


def too_large(floats: str) -> InvalidRequest:
    wider = "" if floats == "float64" else ", or send the logits as float64"
    return InvalidRequest(
        f"The gradient or its variance is too large for {floats}. Scale the rewards down, or "
        f"raise `temperature`{wider}.",
        code="overflow",
    )


def refuse_tiny_rewards(estimate: Estimate, largest_reward: float) -> None:
    dtype = estimate.policy.logits.dtype
    smallest = _SMALLEST_REWARD[dtype.itemsize]
    if largest_reward < smallest and isinstance(estimate.reward, Tables):
        # A closed form shows only the expected reward, which may be tiny for an ordinary table.
        largest_reward = max(float(np.abs(each.tables).max()) for each in estimate.reward.groups)
    if 0 < largest_reward < smallest:
        wider = "" if dtype.itemsize == 8 else ", or send the logits as float64"
        raise InvalidRequest(
            f"No reward is larger than {largest_reward:.1g}, which is too small for a gradient "
            f"and its error in {dtype.name}. Scale the rewards up{wider}.",
            code="underflow",
        )


def _narrow_variance(variance: Array, dtype: np.dtype[Any]) -> Array:
    """A square can underflow where the gradient does not. It then stays in float64."""
    lost = dtype.itemsize == 4 and np.count_nonzero((variance > 0) & (variance < _SMALLEST_FLOAT32))
    return variance if lost else variance.astype(dtype)
