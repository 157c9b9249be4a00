"""Requests to /v1/tell."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from gradmill_protocol.requests import TellRequest
from gradmill_protocol.wire.answers import Expected, read_answer
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.fields import parse
from gradmill_protocol.wire.limits import DEFAULT_DEADLINE_S, Limits
from gradmill_protocol.wire.tensors import Array, is_empty, read_tensor, refuse_any
from gradmill_protocol.work.estimates import Tell


def parse_tell(document: object) -> TellRequest:
    """Look up what the ask with its `id` expects, then call `read_tell`."""
    return parse(TellRequest, document)


def read_tell(request: TellRequest, expected: Expected, limits: Limits) -> Tell:
    tell = Tell(request.id, np.empty(0), None, DEFAULT_DEADLINE_S, on_missing=request.on_missing)
    tell.seconds, tell.peak_bytes = expected.seconds, expected.peak_bytes
    tell.fit_seconds = expected.fit_seconds
    if request.rewards is None:
        if request.on_missing is None or request.rows is not None or request.gradients is not None:
            raise InvalidRequest(
                "rewards is missing. To finish with the rows told so far, send only `id` and "
                "`on_missing`."
            )
        return replace(tell, rows=np.empty(0, np.int64), final=True)
    rows = None if request.rows is None else _read_rows(request.rows, expected.rows, limits)
    if rows is not None:
        expected = replace(expected, rows=len(rows))
    if not expected.rows and is_empty(request.rewards):
        return replace(tell, rows=rows)
    answer = {"rewards": request.rewards, "gradients": request.gradients}
    rewards, gradients = read_answer(answer, expected, limits, rows)
    return replace(tell, rewards=rewards, gradients=gradients, rows=rows)


def _read_rows(value: Any, count: int, limits: Limits) -> Array:
    rows = np.empty(0) if is_empty(value) else read_tensor(value, "rows", limits)
    if rows.ndim != 1:
        raise InvalidRequest("rows must be a list of indices into the ask, such as [0, 5].")
    faults = ~((rows >= 0) & (rows < count) & (rows == np.floor(rows)))
    refuse_any(faults, rows, "rows", f", but this ask has {count:,} rows, numbered from 0.")
    return rows.astype(np.int64)
