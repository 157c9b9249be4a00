"""Reading a request for a gradient that names a study."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from gradmill_protocol.studies.gradients import use_of
from gradmill_protocol.validation import study_use as validation
from gradmill_protocol.wire.errors import InvalidRequest, NotFound
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.estimates import Ask, Estimate
from gradmill_queue.studies import Address, Studies
from gradmill_service.exchange import Exchange

T = TypeVar("T")

# Choosing a study's rows costs about as much for each as decoding this many bytes of a body.
_BYTES_PER_ROW = 256


class StudyReader:
    def __init__(self, studies: Studies, limits: Limits, shared: bool) -> None:
        self._studies, self._limits, self._shared = studies, limits, shared

    async def read(self, exchange: Exchange, reader: Callable[[Any], T]) -> T:
        """As `exchange.read`. A study that exists has its say in what the request means."""

        def read_unless_named(document: Any) -> Any:
            name = validation.study_named_in(document)
            return (None, reader(document)) if name is None else (name, document)

        name, found = await exchange.read(read_unless_named)
        if name is None:
            work: T = found
            return work
        with suppress(NotFound):
            if (await self._studies.open(Address(exchange.owner, name))).definition.deterministic:
                found = validation.as_deterministic(found)
        return await exchange.compute(partial(reader, found))

    async def with_rows(self, exchange: Exchange, work: T) -> T:
        """The same work, with the rows that it may use. Its study is created if need be."""
        if isinstance(work, Ask) and work.estimate.study:
            return replace(work, estimate=await self.with_rows(exchange, work.estimate))
        if not isinstance(work, Estimate) or work.study is None:
            return work
        address = Address(exchange.owner, work.study.name)
        if work.samples:
            self._studies.require_durable()
            definition = validation.definition_for(work)
            study = await self._studies.create(address, definition, shared=self._shared)
        else:
            study = await self._studies.open(address)
        validation.check_suits(study, work, self._limits)
        rows = study.rows
        size = rows.outcomes.size + _BYTES_PER_ROW * len(rows)
        use = await exchange.compute(partial(use_of, study, rows, work), size)
        if not work.samples and use.rewards is None:
            raise InvalidRequest(
                "samples is 0, but the study has no rewarded row that these logits allow. "
                "Add some, or raise `samples`."
            )
        return replace(work, study=use)
