"""Collecting finished problems on the device, and turning them into replies."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.devices import to_host
from gradmill_engine.distributions.base import Distribution
from gradmill_engine.intervals import half_widths
from gradmill_engine.method import Summary
from gradmill_engine.observations import ENOUGH_DISTINCT, Observations
from gradmill_protocol.errors import InvalidRequest
from gradmill_protocol.layout import Policy
from gradmill_protocol.tensors import Array

_STATUSES = np.array(["ok", "unresolved", "exact"])
_LARGEST = {4: float(np.finfo(np.float32).max), 8: float(np.finfo(np.float64).max)}


class Results:
    def __init__(self, policy: Policy, full_diagnostics: bool, device: torch.device) -> None:
        self._policy = policy
        dtype = torch.float32 if policy.logits.dtype == np.float32 else torch.float64
        names = ("gradient", "stderr", "interval") if full_diagnostics else ("gradient",)
        self._tensors = {
            name: torch.empty(policy.logits.shape, dtype=dtype, device=device) for name in names
        }
        self._figures: list[Tensor] = []
        self._counts: list[tuple[slice, Tensor | int, Tensor | int, Tensor | bool]] = []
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
        if summary.expected_reward is not None:
            observed.expected = summary.expected_reward
        axes = tuple(range(1, summary.gradient.ndim))
        length = (summary.gradient * summary.gradient).sum(axes)
        if summary.variance is None:
            total = torch.full_like(length, torch.nan)
        else:
            total = summary.variance.sum(axes)
        figures = [observed.expected, length, total, observed.lowest, observed.highest]
        self._figures.append(torch.stack(figures))
        self._counts.append((problems, observed.evaluations, observed.distinct(), summary.exact))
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
        figures = self._figures[0] if len(self._figures) == 1 else torch.cat(self._figures, 1)
        expected, length, variance, lowest, highest = to_host(figures)
        spent, distinct, solved = counts = np.empty((3, policy.problems), np.int64)
        for problems, *values in self._counts:
            for row, value in zip(counts, values, strict=True):
                row[problems] = to_host(value) if isinstance(value, Tensor) else value
        exact = solved > 0
        unresolved = np.isnan(variance) | (lowest >= highest) | self._too_few_seen(distinct)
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
            "evaluations": spent,
            "variance": variance.astype(dtype),
            "snr": snr.astype(dtype),
        }
        for name, tensor in self._tensors.items():
            array = to_host(tensor)
            if name != "gradient":
                array[exact], array[unresolved] = 0.0, np.nan
            columns[name] = policy.layout.from_engine(array)
        return columns

    def details(self) -> dict[str, Array]:
        return {name: to_host(torch.cat(parts)) for name, parts in self._details.items()}

    def _write(
        self, name: str, problems: slice, values: Tensor, categories: Tensor | None = None
    ) -> None:
        if self._policy.temperature != 1:
            values = values / self._policy.temperature
        target = self._tensors[name][problems]
        if categories is None:
            target.copy_(values)
        else:
            target.zero_().scatter_add_(2, categories, values.to(target.dtype))

    def _too_few_seen(self, distinct: Array) -> Array:
        """Fewer than ENOUGH_DISTINCT samples, while some allowed outcome went unseen."""
        few: Array = distinct < ENOUGH_DISTINCT
        if few.any():
            policy = self._policy
            doubtful = Policy(policy.layout, policy.logits[few], policy.temperature)
            with np.errstate(over="ignore"):
                few[few] = distinct[few] < doubtful.allowed_counts().prod(-1)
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
