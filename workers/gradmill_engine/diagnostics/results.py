"""Collecting finished problems on the device, and turning them into replies."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import add_at, as_numpy
from gradmill_engine.backend.choice import Backend
from gradmill_engine.backend.devices import to_host
from gradmill_engine.diagnostics.intervals import half_widths
from gradmill_engine.diagnostics.observations import ENOUGH_DISTINCT, Observations
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.interface import Summary
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.layout import Policy

_STATUSES = np.array(["ok", "unresolved", "exact"])
_LARGEST = {4: float(np.finfo(np.float32).max), 8: float(np.finfo(np.float64).max)}


class Results:
    def __init__(self, policy: Policy, full_diagnostics: bool, backend: Backend) -> None:
        self._policy, self._backend = policy, backend
        self._figures = backend.empty((7, policy.problems))
        dtype = "float32" if policy.logits.itemsize == 4 else "float64"
        names = ("gradient", "stderr", "interval") if full_diagnostics else ("gradient",)
        self._tensors = {name: backend.empty(policy.logits.shape, dtype) for name in names}
        self._details: dict[str, list[Tensor]] = defaultdict(list)

    def add(
        self,
        problems: slice,
        summary: Summary,
        observed: Observations,
        distribution: Distribution,
        replicates: int,
    ) -> None:
        """Take the next problems, in order. Nothing here waits for the device."""
        view = self._backend.view
        if summary.expected_reward is not None:
            observed.expected = view(summary.expected_reward)
        gradient, exact = view(summary.gradient), summary.exact
        axes = tuple(range(1, gradient.ndim))
        figures = (
            observed.expected,
            (gradient * gradient).sum(axes),
            math.nan if summary.variance is None else view(summary.variance).sum(axes),
            observed.highest - observed.lowest,
            observed.evaluations,
            observed.distinct(),
            view(exact) if isinstance(exact, Tensor) else exact,
        )
        for row, figure in enumerate(figures):
            self._figures[row, problems] = figure
        for name, values in summary.details.items():
            self._details[name].append(values)
        self._write("gradient", problems, summary.gradient, summary.categories)
        if "stderr" in self._tensors and summary.variance is not None:
            variance = summary.variance
            if summary.categories is not None:
                dense = variance.new_zeros(self._tensors["stderr"][problems].shape)
                variance = dense.scatter_add_(2, summary.categories, variance)
            widths = half_widths(summary, variance, distribution, observed, replicates)
            self._write("stderr", problems, variance.sqrt())
            self._write("interval", problems, widths)

    def finish(self) -> dict[str, Array]:
        """Everything that has one row for each problem, on the host."""
        policy = self._policy
        expected, length, variance, spread, spent, distinct, solved = as_numpy(self._figures)
        exact = solved > 0
        unresolved = np.isnan(variance) | (spread <= 0) | self._too_few_seen(distinct)
        unresolved &= ~exact
        variance[exact], variance[unresolved] = 0.0, np.nan
        dtype, scale = policy.logits.dtype, 1 / policy.temperature
        with np.errstate(all="ignore"):
            snr = np.minimum(np.maximum(length / variance - 1, 0), _LARGEST[dtype.itemsize])
            snr[variance == 0] = np.nan
            variance = variance * scale * scale
            _require_representable(np.sqrt(length) * scale, expected, variance, dtype)
        columns = {
            "status": _STATUSES[unresolved + 2 * exact],
            "expected_reward": expected.astype(dtype),
            "evaluations": spent.astype(np.int64),
            "variance": variance.astype(dtype),
            "snr": snr.astype(dtype),
        }
        for name, tensor in self._tensors.items():
            array = as_numpy(tensor)
            if name != "gradient":
                array[exact], array[unresolved] = 0.0, np.nan
            columns[name] = policy.layout.from_engine(array)
        return columns

    def details(self) -> dict[str, Array]:
        return {name: to_host(torch.cat(parts)) for name, parts in self._details.items()}

    def _write(
        self, name: str, problems: slice, values: Tensor, categories: Tensor | None = None
    ) -> None:
        backend = self._backend
        target, source = self._tensors[name][problems], backend.view(values)
        if self._policy.temperature != 1:
            source = source / self._policy.temperature
        if categories is None:
            target[...] = source
        else:
            target[...] = 0
            add_at(target, backend.flat_indices(backend.view(categories), target.shape[-1]), source)

    def _too_few_seen(self, distinct: Array) -> Array:
        """Fewer than ENOUGH_DISTINCT samples, while some allowed outcome went unseen."""
        few: Array = distinct < ENOUGH_DISTINCT
        if np.count_nonzero(few):
            policy = self._policy
            doubtful = Policy(policy.layout, policy.logits[few], policy.temperature)
            few[few] = distinct[few] < doubtful.supports()
        return few


def _require_representable(
    length: Array, expected: Array, variance: Array, dtype: np.dtype[Any]
) -> None:
    """An overflow must never reach a caller looking like a gradient."""
    # A NaN in the length spreads, and fails the comparison; in the variance it is `unresolved`.
    largest = np.maximum(length, np.fmax(np.abs(expected), variance)).max()
    if not largest <= _LARGEST[dtype.itemsize]:
        raise too_large(dtype.name)


def too_large(floats: str) -> InvalidRequest:
    wider = "" if floats == "float64" else ", or send the logits as float64"
    return InvalidRequest(
        f"The gradient or its variance is too large for {floats}. Scale the rewards down, or "
        f"raise `temperature`{wider}.",
        code="overflow",
    )
