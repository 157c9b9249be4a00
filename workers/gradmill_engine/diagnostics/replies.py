"""One request's share of a run's results, in the shape of the reply."""

import math
from typing import Any

from gradmill_engine.interface import Estimator
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate

_DIAGNOSTICS = ("status", "evaluations", "variance", "snr", "stderr", "interval")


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

    diagnostics = {name: share(columns[name]) for name in _DIAGNOSTICS if name in columns}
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
    }
