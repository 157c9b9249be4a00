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
from gradmill_engine.observations import ENOUGH_DISTINCT
from gradmill_protocol.errors import InvalidRequest
from gradmill_protocol.layout import Policy
from gradmill_protocol.tensors import Array

_STATUSES = np.array(["ok", "unresolved", "exact"])


class Results:
    def __init__(self, policy: Policy, full_diagnostics: bool, device: torch.device) -> None:
        self._policy = policy
        dtype = torch.float32 if policy.logits.dtype == np.float32 else torch.float64
        names = ("gradient", "stderr", "interval") if full_diagnostics else ("gradient",)
        self._tensors = {
            name: torch.empty(policy.logits.shape, dtype=dtype, device=device) for name in names
        }
        self._figures: list[Tensor] = []
        self._details: dict[str, list[Tensor]] = defaultdict(list)

    def add(
        self,
        problems: slice,
        summary: Summary,
        observed: Tensor,
        distribution: Distribution,
        replicates: int,
    ) -> None:
        """Take the next problems, in order. `observed` is from `Observations.figures`."""
        if summary.expected_reward is not None:
            observed[0] = summary.expected_reward
        axes = tuple(range(1, summary.gradient.ndim))
        length = summary.gradient.square().sum(axes)
        exact = summary.exact
        exact = exact if isinstance(exact, Tensor) else torch.full_like(length, exact)
        total = torch.full_like(length, torch.nan)
        if summary.variance is not None:
            total = summary.variance.sum(axes)
        self._figures.append(torch.cat([observed, torch.stack([length, total, exact])]))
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
        expected, spent, lowest, highest, distinct, length, variance, exact = to_host(figures)
        exact = exact > 0
        unresolved = np.isnan(variance) | (lowest >= highest) | self._too_few_seen(distinct)
        unresolved &= ~exact
        variance = np.where(exact, 0.0, np.where(unresolved, np.nan, variance))
        dtype, scale = policy.logits.dtype, 1 / policy.temperature
        with np.errstate(all="ignore"):
            snr = np.where(variance > 0, np.maximum(length / variance - 1, 0), np.nan)
            largest = np.maximum(np.sqrt(length) * scale, np.abs(expected))
            variance = variance * scale * scale
            _require_representable(np.fmax(largest, variance), length, dtype)
            snr = np.minimum(snr, np.finfo(dtype).max)
        columns = {
            "status": _STATUSES[unresolved + 2 * exact],
            "expected_reward": expected.astype(dtype),
            "evaluations": spent.astype(np.int64),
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
        few: Array = (distinct < ENOUGH_DISTINCT) & (distinct > 0)
        if few.any():
            policy = self._policy
            doubtful = Policy(policy.layout, policy.logits[few], policy.temperature)
            with np.errstate(over="ignore"):
                few[few] = distinct[few] < doubtful.allowed_counts().prod(-1)
        return few


def _require_representable(sizes: Array, length: Array, dtype: np.dtype[Any]) -> None:
    """An overflow must never reach a caller looking like a gradient."""
    if not ((sizes <= np.finfo(dtype).max) & np.isfinite(length)).all():
        raise InvalidRequest(
            f"The gradient or its variance is too large for {dtype.name}. Scale the rewards down, "
            "raise `temperature`, or send the logits as float64.",
            code="overflow",
        )
