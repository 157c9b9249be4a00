"""Reading a request for a gradient that names a study."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from gradmill_protocol.studies.gradients import use_of
from gradmill_protocol.studies.records import Head, Reserved
from gradmill_protocol.studies.study import Study
from gradmill_protocol.validation import study_use as validation
from gradmill_protocol.validation.studies import check_room
from gradmill_protocol.wire.errors import InvalidRequest, NotFound
from gradmill_protocol.work.estimates import Ask, Estimate
from gradmill_protocol.work.kinds import Work
from gradmill_queue import Job
from gradmill_queue.studies import Address
from gradmill_service.backend import Backend
from gradmill_service.exchange import Exchange

T = TypeVar("T")

# Choosing a study's rows costs about as much for each as decoding this many bytes of a body.
_BYTES_PER_ROW = 256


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
        if (await api.studies.open(Address(exchange.owner, name))).definition.deterministic:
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
        api.studies.require_durable()
        reserve(api.job_for(exchange, work), Study(Head(address.name, definition, "", 0.0)))
        study = await api.studies.create(address, definition, shared=api.limits.shared)
    else:
        study = await api.studies.open(address)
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
        await api.study_room.append(address._replace(study_id=use.id), partial(reserve, job))
    return job
