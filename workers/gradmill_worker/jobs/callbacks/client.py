"""Rewards for one call's rows: the body, the signature, the retries, and checking the answer."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache

import structlog

from gradmill_protocol.wire.answers import Expected, read_answer, read_finite_rows
from gradmill_protocol.wire.encoding import JSON, MSGPACK, decode, encode
from gradmill_protocol.wire.errors import CallbackFailed, InvalidRequest, UnreadableBody, quoted
from gradmill_protocol.wire.flat import for_caller
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.wire.webhooks import TIMEOUT_HEADER
from gradmill_protocol.work.estimates import Callback, Estimate
from gradmill_worker import metrics
from gradmill_worker.jobs.callbacks.transport import (
    MAX_CONNECTIONS,
    BrokenConnection,
    Busy,
    NoAnswer,
    TransientError,
    Transport,
)
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.ledger import Entry
from gradmill_worker.jobs.rows import RowBatch
from gradmill_worker.settings import WorkerSettings
from gradmill_worker.shares import Shares

log = structlog.get_logger()

_FIRST_BACKOFF_S = 0.25
_LONGEST_BACKOFF_S = 10.0
_LONGEST_PAUSE_S = 30.0
_PAUSE_WHEN_BUSY_S = 0.01
# An answer may spend this much on each number, as indented JSON does, and this much on the rest.
_BYTES_PER_NUMBER = 96
_SPARE_BYTES = 4 * 2**20
# With `per_example`, the callback chooses how many numbers a row gets. This bounds one call's.
_MOST_EXAMPLE_REWARDS = 2**21
_WRONG = "The callback answered wrongly."


class RowsOutOfRange(CallbackFailed):
    """An answer with an infinite number, or one too large. Its other rows are worth keeping."""

    def __init__(self, detail: str, entry: Entry, finite: Array) -> None:
        super().__init__(detail)
        self.entry, self.finite = entry, finite


class RewardClient:
    def __init__(self, transport: Transport, settings: WorkerSettings) -> None:
        self._transport = transport
        self._signer_for = cache(settings.signer_for)
        self._retries = settings.callback_retries
        self._connections = Shares(MAX_CONNECTIONS)

    async def call(
        self,
        estimate: Estimate,
        call_id: str,
        rows: RowBatch,
        handle: JobHandle,
        waits_out_outages: Callable[[], bool],
    ) -> Entry:
        """While `waits_out_outages()`, an outage uses up no retries."""
        callback = estimate.reward
        assert isinstance(callback, Callback)
        document = rows.document(call_id, callback.context, estimate)
        body = encode(for_caller(document, estimate.form, callback.media_type), callback.media_type)
        expected = estimate.expects(len(rows), rows.point_shape)
        numbers = len(rows) * (1 + expected.terms + math.prod(rows.point_shape or ()))
        if callback.per_example:
            numbers = _MOST_EXAMPLE_REWARDS
        most_bytes = _SPARE_BYTES + _BYTES_PER_NUMBER * numbers

        async def attempt(hold_back: bool) -> tuple[bytes, str]:
            async with self._connections.hold(handle.job.share):
                headers = _headers(callback, handle)
                if signer := self._signer_for(handle.job.share):
                    headers |= signer.headers(call_id, body)
                return await self._transport.post(
                    callback.url, body, headers, callback.timeout_s, most_bytes, hold_back=hold_back
                )

        try:
            with handle.calling():
                answer = await self._retrying(attempt, handle, waits_out_outages)
            checked = _check(*answer, callback, expected, rows, numbers)
        except Exception:
            metrics.CALLBACK_CALLS.labels("failed").inc()
            raise
        metrics.CALLBACK_CALLS.labels("ok").inc()
        return checked

    async def _retrying(
        self,
        attempt: Callable[[bool], Awaitable[tuple[bytes, str]]],
        handle: JobHandle,
        waits_out_outages: Callable[[], bool],
    ) -> tuple[bytes, str]:
        failures, backoff_s, broke = 0, _FIRST_BACKOFF_S, False
        while True:
            try:
                return await attempt(broke and waits_out_outages())
            except Busy:
                pause_s = _PAUSE_WHEN_BUSY_S
            except TransientError as fault:
                broke |= isinstance(fault, BrokenConnection)
                failures += not (fault.outage and waits_out_outages())
                if failures > self._retries:
                    detail = f"{fault.detail} Attempts made: {failures}."
                    raise NoAnswer(detail, connected=fault.connected) from None
                pause_s = backoff_s * random.uniform(0.5, 1)
                pause_s = min(max(pause_s, fault.retry_after_s), _LONGEST_PAUSE_S)
                backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)
                metrics.CALLBACK_CALLS.labels("retried").inc()
                log.warning("callback will be retried", reason=fault.detail, **handle.labels)
            await asyncio.sleep(pause_s)


def _headers(callback: Callback, handle: JobHandle) -> dict[str, str]:
    own = {name.lower() for name in callback.headers}
    headers = {name: text for name, text in handle.trace_headers.items() if name not in own}
    headers |= {**callback.headers, "Content-Type": callback.media_type}
    if callback.timeout_s is not None:
        headers[TIMEOUT_HEADER] = f"{callback.timeout_s:f}"
    return headers


def _check(
    body: bytes,
    content_type: str,
    callback: Callback,
    expected: Expected,
    rows: RowBatch,
    numbers: int,
) -> Entry:
    media_type = content_type if content_type in (JSON, MSGPACK) else callback.media_type
    # The limits on requests are not for answers, whose size the worker itself chose.
    limits = Limits(max_list_values=2**22 + 8 * numbers, max_elements=2**22 + numbers)
    try:
        document = decode(body, media_type, limits)
        try:
            return Entry(rows.numbers, *read_answer(document, expected, limits, rows.numbers))
        except InvalidRequest as error:
            with suppress(InvalidRequest):
                rewards, gradients, finite = read_finite_rows(document, expected, limits)
                detail = f"{_WRONG} {error.detail}"
                raise RowsOutOfRange(
                    detail, Entry(rows.numbers, rewards, gradients), finite
                ) from None
            raise
    except UnreadableBody:
        name = "JSON" if media_type == JSON else "msgpack"
        raise CallbackFailed(
            f"The callback's answer is not valid {name}; its Content-Type is "
            f'{quoted(content_type)}. Answer with {{"rewards": [...]}}.'
        ) from None
    except InvalidRequest as error:
        raise CallbackFailed(f"{_WRONG} {error.detail}") from None
