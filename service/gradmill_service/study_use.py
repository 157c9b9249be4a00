"""Requests that name a study, and keeping it within its limits without turning away paid rows.

A request for a gradient reserves room for its rows before it is queued. Nobody reports the end of
a request, so reservations pile up until the study seems full, and are only then looked into.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from gradmill_protocol.studies.study import Ended, Entry, Head, Reserved, Study
from gradmill_protocol.validation import study_use as validation
from gradmill_protocol.validation.studies import check_room
from gradmill_protocol.validation.study_use import use_of
from gradmill_protocol.wire.errors import InvalidRequest, LimitExceeded, NotFound
from gradmill_protocol.work.estimates import Ask, Estimate
from gradmill_protocol.work.kinds import Work
from gradmill_queue import Job, Queue
from gradmill_queue.records import Key
from gradmill_queue.studies import Address
from gradmill_service.backend import Backend
from gradmill_service.exchange import Exchange

T = TypeVar("T")

# Choosing a study's rows costs about as much for each as decoding this many bytes of a body.
_BYTES_PER_ROW = 256
# A request is in the queue by this long after its reservation.
_QUEUEING_S = 1.0
_LOOKUPS_AT_ONCE = 256


async def read_with_study(api: Backend, exchange: Exchange, reader: Callable[[Any], T]) -> T:
    """As `exchange.read`. A study that exists has its say in what the request means."""

    def read_unless_named(document: Any) -> Any:
        name = validation.study_named_in(document)
        return (None, reader(document)) if name is None else (name, document)

    name, found = await exchange.read(read_unless_named)
    if name is None:
        work: T = found
        return work
    with suppress(NotFound):
        if (await api.queue.studies.open(Address(exchange.owner, name))).definition.deterministic:
            found = validation.as_deterministic(found)
    return await exchange.compute(partial(reader, found))


async def job_with_study(api: Backend, exchange: Exchange, work: Work) -> Job:
    """The job for `work`, with the rows that it may use and room for those that it will add.

    Its study is created if need be, once nothing here can refuse the request.
    """
    estimate = work.estimate if isinstance(work, Ask) else work
    if not isinstance(estimate, Estimate) or estimate.study is None:
        return api.job_for(exchange, work)
    address = Address(exchange.owner, estimate.study.name)
    definition = validation.definition_for(estimate)

    def reserve(job: Job, study: Study) -> Reserved:
        check_room(study, study.counts()["pending"] + estimate.samples, api.limits)
        return Reserved(job.id, estimate.samples, time.time())

    if estimate.samples:
        api.queue.studies.require_durable()
        reserve(api.job_for(exchange, work), Study(Head(address.name, definition, "", 0.0)))
        study = await api.queue.studies.create(address, definition, shared=api.limits.shared)
    else:
        study = await api.queue.studies.open(address)
    validation.check_suits(study.definition, definition)
    rows = study.rows
    size = rows.outcomes.size + _BYTES_PER_ROW * len(rows)
    use = await exchange.compute(partial(use_of, study, rows, estimate), size)
    if not estimate.samples and use.rewards is None:
        raise InvalidRequest(
            "samples is 0, but the study has no rewarded row that these logits allow. "
            "Add some, or raise `samples`."
        )
    informed = replace(estimate, study=use)
    job = api.job_for(
        exchange, replace(work, estimate=informed) if isinstance(work, Ask) else informed
    )
    if estimate.samples:
        await append_with_room(api.queue, address._replace(study_id=use.id), partial(reserve, job))
    return job


async def append_with_room(
    queue: Queue, address: Address, entry_for: Callable[[Study], Entry | None], rows: int = 0
) -> Study:
    """As `Studies.append`, for an `entry_for` that calls `check_room`."""
    while True:
        try:
            return await queue.studies.append(address, entry_for, rows)
        except LimitExceeded:
            if not (ended := await _ended_requests(queue, address)):
                # Another request may have made room in the meantime.
                return await queue.studies.append(address, entry_for, rows)
            await queue.studies.append(address, lambda _: Ended(ended))


async def _ended_requests(queue: Queue, address: Address) -> list[str]:
    study = await queue.studies.open(address)
    requests = list(study.reserved.items())
    for first in range(0, len(requests), _LOOKUPS_AT_ONCE):
        batch = dict(requests[first : first + _LOOKUPS_AT_ONCE])
        age = time.time() - max(reserved.at for reserved in batch.values())
        await asyncio.sleep(_QUEUEING_S - max(age, 0))
        live = await asyncio.gather(*(_may_add_rows(queue, address.owner, id) for id in batch))
        if not all(live):
            return [id for id, is_live in zip(batch, live, strict=True) if not is_live]
    return []


async def _may_add_rows(queue: Queue, owner: str, request_id: str) -> bool:
    """True for a job that runs or has answers to resume from, and for an open ask."""
    job = await queue.records.get(Key("job", owner, request_id), body=False)
    if job and (job.quota == "queue" or job.count):
        return True
    ask = await queue.records.get(Key("ask", owner, request_id), body=False)
    if ask is None or ask.quota != "repeats":
        return ask is not None
    with suppress(NotFound):
        # With `precision`, the next round goes on under the first one's reservation.
        if (told := await queue.asks.told(request_id, owner)) and "ask" in told.reply:
            return await _may_add_rows(queue, owner, told.reply["id"])
    return False
