"""Rewards for one call's rows: the body, the signature, the retries, and checking the answer."""

import asyncio
import math
import random

import structlog

from gradmill_engine import Answer
from gradmill_protocol.wire.answers import read_answer
from gradmill_protocol.wire.encoding import JSON, MSGPACK, decode, encode
from gradmill_protocol.wire.errors import CallbackFailed, InvalidRequest, UnreadableBody, quoted
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.webhooks import Signer
from gradmill_protocol.work.estimates import Callback
from gradmill_worker import metrics
from gradmill_worker.callbacks.transport import TransientError, Transport
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.rows import RowBatch
from gradmill_worker.settings import WorkerSettings

log = structlog.get_logger()

_FIRST_BACKOFF_S = 0.25
_LONGEST_BACKOFF_S = 30.0
# An answer may spend this much on each number, as indented JSON does, and this much on the rest.
_BYTES_PER_NUMBER = 96
_SPARE_BYTES = 4 * 2**20


class RewardClient:
    def __init__(self, transport: Transport, settings: WorkerSettings) -> None:
        secret = settings.callback_secret
        self._transport = transport
        self._signer = Signer(secret.get_secret_value()) if secret else None
        self._retries = settings.callback_retries

    async def call(self, callback: Callback, rows: RowBatch, handle: JobHandle) -> Answer:
        call_id = f"{handle.job.id}-{next(handle.call_numbers)}-{rows.digest()}"
        body = encode(rows.document(call_id, callback.context), callback.media_type)
        numbers = len(rows) * (1 + math.prod(rows.expected.point_shape or ()))
        try:
            with handle.calling():
                answer = await self._post(callback, call_id, body, numbers, handle)
            checked = _check(*answer, callback, rows, numbers)
        except Exception:
            metrics.CALLBACK_CALLS.labels("failed").inc()
            raise
        metrics.CALLBACK_CALLS.labels("ok").inc()
        return checked

    async def _post(
        self, callback: Callback, call_id: str, body: bytes, numbers: int, handle: JobHandle
    ) -> tuple[bytes, str]:
        most_bytes = _SPARE_BYTES + _BYTES_PER_NUMBER * numbers
        attempts = 0
        while True:
            headers = {**callback.headers, "Content-Type": callback.media_type}
            if self._signer:
                headers |= self._signer.headers(call_id, body)
            try:
                return await self._transport.post(
                    callback.url, body, headers, callback.timeout_s, most_bytes
                )
            except TransientError as fault:
                attempts += 1
                if attempts > self._retries:
                    raise CallbackFailed(f"{fault.detail} Attempts made: {attempts}.") from None
                backoff_s = _FIRST_BACKOFF_S * 2 ** (attempts - 1) * random.uniform(0.5, 1)
                pause_s = min(max(backoff_s, fault.retry_after_s), _LONGEST_BACKOFF_S)
                metrics.CALLBACK_CALLS.labels("retried").inc()
                log.warning("callback will be retried", reason=fault.detail, **handle.labels)
            await asyncio.sleep(pause_s)


def _check(
    body: bytes, content_type: str, callback: Callback, rows: RowBatch, numbers: int
) -> Answer:
    media_type = content_type if content_type in (JSON, MSGPACK) else callback.media_type
    # The limits on requests are not for answers, whose size the worker itself chose.
    limits = Limits(max_list_values=2**22 + 8 * numbers, max_elements=2**22 + numbers)
    try:
        return Answer(*read_answer(decode(body, media_type, limits), rows.expected, limits))
    except UnreadableBody:
        name = "JSON" if media_type == JSON else "msgpack"
        raise CallbackFailed(
            f"The callback's answer is not valid {name}; its Content-Type is "
            f'{quoted(content_type)}. Answer with {{"rewards": [...]}}.'
        ) from None
    except InvalidRequest as error:
        raise CallbackFailed(f"The callback answered wrongly. {error.detail}") from None
