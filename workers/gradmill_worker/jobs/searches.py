"""A study's suggestions and its best row."""

import asyncio
import time
from contextlib import suppress
from functools import lru_cache, partial
from weakref import WeakValueDictionary

import numpy as np

from gradmill_engine import Search
from gradmill_protocol.studies.study import Study, Suggested
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.kinds import FindBest, Suggest
from gradmill_queue.jobs import Reply
from gradmill_queue.studies import Address, Studies
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.handle import JobHandle

# Long enough for a slow evaluation. A caller that gives up sooner can release its rows.
PENDING_S = 86_400.0
_SEARCHES_KEPT = 64


class Searches:
    def __init__(self, studies: Studies, compute: Compute) -> None:
        self._studies, self._compute = studies, compute
        self._search_of = lru_cache(_SEARCHES_KEPT)(lambda id, definition: Search(definition))
        self._study_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def suggest(self, work: Suggest, handle: JobHandle) -> Reply:
        address = Address(handle.job.owner, work.name, work.study_id)
        # One at a time, so that each caller's rows are chosen with those of the others pending.
        async with self._study_locks.setdefault(work.study_id, asyncio.Lock()):
            while True:
                study = await self._studies.open(address)
                rows, pending = study.rows, study.pending(time.time())
                search = self._search_of(work.study_id, study.definition)
                rng = np.random.default_rng([work.seed, len(rows)])
                count, remaining = min(work.count, room := _room(work, study)), work.remaining
                if work.total is not None:
                    remaining = min(room - count, room if remaining is None else remaining)
                choose = partial(search.suggest, rows, pending, count, rng, remaining)
                samples = await self._compute.run(handle, choose)
                with suppress(_TakenError):
                    await self._studies.append(address, partial(_claim, work, samples, pending))
                    return study.definition.rows_document(samples)

    async def best(self, work: FindBest, handle: JobHandle) -> Reply:
        study = await self._studies.open(Address(handle.job.owner, work.name, work.study_id))
        search, document = self._search_of(work.study_id, study.definition), study.describe()
        rows = study.rows
        best = await self._compute.run(handle, partial(search.best, rows))
        return document | {"best": rows.document_of(best)}


def _room(work: Suggest, study: Study) -> int:
    """How many more rows the caller's `total` allows."""
    if work.total is None:
        return work.count
    # A row expires PENDING_S after it was suggested, so this leaves out those older than patience.
    running = study.pending(time.time() + max(PENDING_S - (work.patience_s or PENDING_S), 0))
    return max(work.total - study.evaluations - len(running), 0)


def _claim(work: Suggest, samples: Array, pending_then: Array, study: Study) -> Suggested | None:
    """Make the rows pending, unless another caller has since taken one, or the room for it."""
    definition, now = study.definition, time.time()
    taken = set(definition.keys(study.pending(now))) - set(definition.keys(pending_then))
    known = definition.deterministic and (study.rows.find(samples) >= 0).any()
    if known or len(samples) > _room(work, study) or not taken.isdisjoint(definition.keys(samples)):
        raise _TakenError
    return Suggested(samples, now + PENDING_S) if len(samples) else None


class _TakenError(Exception):
    pass
