"""When a failed request may be sent again, and after how long."""

import random

from gradmill.errors import GradmillError, QueueFull

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0
_LONGEST_RETRY_AFTER_S = 120.0
_NEVER_BEGAN = frozenset({"unreachable", "body_stalled"})
# After these, as after any 503, the work may have begun or even ended.
_OUTCOME_UNKNOWN = frozenset({"connection_lost", "gateway_error"})
# The global generator belongs to the caller, who may have seeded it.
_jitter = random.SystemRandom()


def pause_before_retry(error: GradmillError, failures: int, *, repeatable: bool) -> float | None:
    """Seconds to wait after this many earlier failures, or None if the error is final.

    `repeatable` says that running the request twice is harmless. A failed callback is never
    retried: fresh samples until the reward stops failing would bias the gradient.
    """
    never_began = isinstance(error, QueueFull) or error.code in _NEVER_BEGAN
    unknown = error.status == 503 or error.code in _OUTCOME_UNKNOWN
    asked_s = error.retry_after_s or 0.0
    if not (never_began or (unknown and repeatable)) or asked_s > _LONGEST_RETRY_AFTER_S:
        return None
    backoff_s = min(_FIRST_PAUSE_S * 2.0 ** min(failures, 16), _LONGEST_PAUSE_S)
    return max(asked_s, backoff_s) * _jitter.uniform(1.0, 1.25)
