"""One request's share of a run's results, in the shape of the reply."""

import math
from typing import Any

import numpy as np

from gradmill_engine.diagnostics.float_range import refuse_tiny_rewards
from gradmill_engine.interface import Estimator
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.wire.flat import WANTS_FLAT
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate

_PER_PROBLEM = ("status", "evaluations", "variance", "snr", "expected_reward_interval")
_ON_REQUEST = ("precision", "missing")
_PER_ENTRY = ("stderr", "interval")


def build_reply(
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
    diagnostics |= {name: share(columns[name]) for name in _ON_REQUEST if name in columns}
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
        "estimator": name,
        "unbiased": CATALOG[name].unbiased,
        "seed": estimate.seed,
        "diagnostics": diagnostics,
        **({WANTS_FLAT: True} if estimate.flat else {}),
    }


def _no_errors(gradient: Array, exact: Array) -> Array:
    """Where no variance was measured: 0 for an exact problem, and undefined for any other."""
    errors = np.zeros(gradient.shape, gradient.dtype)
    errors[~exact] = np.nan
    return errors
