"""How many rows a background job puts in a call, when the request leaves that open.

A call is what a crash loses, so calls should be small. But some servers take about as long for any
number of rows, and small calls would multiply their time. The first calls show which kind it is.
"""

import math
from typing import NamedTuple

from gradmill_protocol.work.estimates import DEFAULT_MAX_ROWS

FIRST_ROWS = 8
# A call should last about this long, and hold no more than this share of the job's rows.
TARGET_S = 5.0
_LARGEST_SHARE = 1 / 16
_GROWTH = 8
# A fixed cost under this share of the target is not worth larger calls.
_NEGLIGIBLE_SHARE = 0.1
# While calls are slow, every few of them is larger, to see whether rows get cheaper in bulk.
_PROBE_EVERY, _PROBE_GROWTH = 4, 4


class _Call(NamedTuple):
    rows: int
    seconds: float


class CallSizes:
    def __init__(self, job_rows: int, timeout_s: float | None = None) -> None:
        self.rows = FIRST_ROWS
        """For the next call."""
        self._largest = min(max(int(job_rows * _LARGEST_SHARE), FIRST_ROWS), DEFAULT_MAX_ROWS)
        self._timeout_s = timeout_s
        self._previous: _Call | None = None
        self._quickest_s = math.inf
        self._calls = 0

    def record(self, rows: int, seconds: float) -> None:
        call, previous = _Call(rows, seconds), self._previous
        self._quickest_s = min(self._quickest_s, seconds)
        rate = rows / max(seconds, 1e-6)
        wanted = max(min(int(rate * TARGET_S), self._largest, _GROWTH * rows), FIRST_ROWS)
        if previous and _fixed_cost_dominates(*sorted((previous, call))):
            # Waiting behind other calls looks like a fixed cost too, and grows with their size.
            # A true one is no longer than the quickest call, so that bounds the growth.
            large = max(previous, call)
            wanted = max(wanted, int(_GROWTH * large.rows * self._quickest_s / large.seconds))
        elif seconds > _NEGLIGIBLE_SHARE * TARGET_S and self._calls % _PROBE_EVERY == 0:
            wanted = max(wanted, _PROBE_GROWTH * min(rows, wanted))
        if self._timeout_s is not None:
            wanted = min(wanted, max(int(rate * self._timeout_s / 2), min(rows, FIRST_ROWS)))
        self.rows = min(wanted, DEFAULT_MAX_ROWS)
        self._previous = call
        self._calls += 1


def _fixed_cost_dominates(small: _Call, large: _Call) -> bool:
    """Whether over half of the larger call's time would be spent on a call of no rows."""
    # A much slower small call met a warm-up or an outage, which says nothing of the cost.
    if large.rows < 2 * small.rows or small.seconds > 2 * large.seconds:
        return False
    per_row = max(large.seconds - small.seconds, 0.0) / (large.rows - small.rows)
    fixed = large.seconds - per_row * large.rows
    return fixed > max(large.seconds / 2, _NEGLIGIBLE_SHARE * TARGET_S)
