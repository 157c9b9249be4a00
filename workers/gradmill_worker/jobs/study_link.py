"""A request's rows and its study: which are worth paying for, and storing those that were."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Self

import numpy as np
from msgspec import Struct

from gradmill_protocol.studies.rows import StudyRows
from gradmill_protocol.studies.study import Added
from gradmill_protocol.wire.errors import NotFound
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.estimates import Estimate
from gradmill_queue.studies import Address, Studies
from gradmill_worker.jobs.ledger import Entry, Ledger

# The rows of deterministic studies that this process's calls are out for, and when each call ends.
_in_flight: dict[tuple[Address, bytes], asyncio.Event] = {}


class NewRows(Struct):
    """Of the rows that the engine wants, those that need an evaluation. Stored with an ask."""

    samples: np.ndarray
    """[new rows, variables]."""
    places: np.ndarray
    """[new rows]: among the engine's."""
    sources: np.ndarray
    """[the engine's rows]: the new row that answers each, or -1 if the study does."""
    known: np.ndarray
    """[the engine's rows]: the study's rewards, with NaN for a failure."""

    @classmethod
    def among(
        cls, samples: Array, stored: StudyRows | None, retries: Callable[[bytes], bool]
    ) -> Self:
        samples = samples.reshape(len(samples), int(np.prod(samples.shape[1:])))
        everything = np.arange(len(samples))
        if stored is None:
            return cls(samples, everything, everything, np.zeros(0))
        known = np.append(stored.totals.means, np.nan)[outcomes := stored.find(samples)]
        keys, firsts = stored.definition.keys(samples), dict[bytes, int]()
        no_reward = np.flatnonzero(np.isnan(known)).tolist()
        unknown = [row for row in no_reward if outcomes[row] < 0 or retries(keys[row])]
        first_of = [firsts.setdefault(keys[row], row) for row in unknown]
        places, sources = np.array(list(firsts.values()), np.int64), np.full(len(samples), -1)
        sources[unknown] = np.searchsorted(places, first_of)
        return cls(samples[places], places, sources, known)

    def record_the_others(self, ledger: Ledger, numbers: Array, fill: float) -> None:
        """Once the ledger has the new rows. `numbers` are those of all the engine's rows."""
        if len(free := np.delete(np.arange(len(numbers)), self.places)):
            rewards, repeats = self.known[free], np.flatnonzero(self.sources[free] >= 0)
            found, earned = ledger.look_up(numbers[self.places[self.sources[free[repeats]]]])
            rewards[repeats[found]] = earned
            ledger.record(Entry(numbers[free], rewards, fill=fill), paid=False)


class StudyLink:
    """A study that is deleted meanwhile does not cost the request its gradient."""

    def __init__(self, studies: Studies, owner: str, estimate: Estimate) -> None:
        assert estimate.study is not None
        self._studies, self._reward = studies, estimate.reward
        self._address = Address(owner, estimate.study.name, estimate.study.id)
        self._dropped: set[bytes] = set()

    async def new_among(self, samples: Array) -> NewRows:
        """By the study as it is now. A known reward is the same whenever it came, so it is no
        source of bias."""
        stored = None
        if self._reward.deterministic:
            with suppress(NotFound):
                stored = (await self._studies.open(self._address)).rows
        return NewRows.among(samples, stored, self._retries)

    @asynccontextmanager
    async def claim(self, samples: Array) -> AsyncIterator[None]:
        """Wait for calls in flight on the same rows, whose rewards the study then has. Later calls
        wait likewise, until this block ends."""
        keys = self._keys(samples)
        while busy := next(filter(None, map(_in_flight.get, keys)), None):
            await busy.wait()
        _in_flight.update(dict.fromkeys(keys, ended := asyncio.Event()))
        try:
            yield
        finally:
            for key in keys:
                if _in_flight.get(key) is ended:
                    del _in_flight[key]
            ended.set()

    def release(self, samples: Array) -> None:
        """Let other calls go ahead with these claimed rows, which need no evaluation."""
        for key in self._keys(samples):
            _in_flight.pop(key, None)

    def _retries(self, key: bytes) -> bool:
        """A row that failed is tried again by each request, unless failure has a reward."""
        return isinstance(self._reward.on_missing, str) and key not in self._dropped

    def _keys(self, samples: Array) -> list[tuple[Address, bytes]]:
        return [(self._address, row.tobytes()) for row in samples if self._reward.deterministic]

    async def feed(self, entries: dict[str, Entry]) -> None:
        """Add the entries that the study lacks. Each key keeps its entry from being added twice."""
        with suppress(NotFound):
            study = await self._studies.open(self._address)
            for key, entry in entries.items():
                if entry.samples is None:
                    continue
                rows = entry.samples.reshape(len(entry.rows), -1).astype(study.definition.dtype)
                if self._reward.on_missing == "drop":
                    self._dropped.update(study.definition.keys(rows[entry.failed]))
                if not study.has_added(key):
                    means = entry.rewards.reshape(len(rows), -1).mean(1)
                    await self._studies.add(self._address, Added(rows, means, key))
