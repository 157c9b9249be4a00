"""The calls of a job with a study: only for new rows, whose rewards go into the study."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from gradmill_engine import Answer
from gradmill_protocol.wire.tensors import Array
from gradmill_queue.studies import Address
from gradmill_worker.jobs.rows import RowBatch, digest_of
from gradmill_worker.jobs.study_rows import StudyLink

RowsInFlight: TypeAlias = dict[tuple[Address, bytes], asyncio.Event]
"""The rows of deterministic studies that a worker's calls are out for, and when each call ends."""


class StudyCalls:
    """The run's rows and their numbers are as without a study, so a job resumes in the same way."""

    def __init__(self, study: StudyLink, job_id: str, in_flight: RowsInFlight) -> None:
        self._study, self._job_id, self._in_flight = study, job_id, in_flight
        self.free_rows = 0
        """Those that have been answered without a call."""

    async def answer(
        self, numbers: Array, rows: RowBatch, call: Callable[[Array, RowBatch], Awaitable[Answer]]
    ) -> Answer:
        """For a deterministic study. `call` gets the new rows, if there are any."""
        keys = [(self._study.address, row.tobytes()) for row in rows.values]
        # What another call is out for will be in the study once that ends.
        while busy := next(filter(None, map(self._in_flight.get, keys)), None):
            await busy.wait()
        ended = asyncio.Event()
        self._in_flight.update(dict.fromkeys(keys, ended))
        try:
            new, rewards = await self._study.new_among(rows.values), np.zeros(0)
            self._unmark([keys[row] for row in np.flatnonzero(new.sources < 0)], ended)
            if len(at := new.places):
                unpaid = replace(rows, problems=rows.problems[at], values=rows.values[at])
                rewards = (await call(numbers[at], replace(unpaid, weights=None))).rewards
        finally:
            self._unmark(keys, ended)
            ended.set()
        self.free_rows += len(rows) - len(at)
        return Answer(new.all_rewards(rewards))

    async def store(self, numbers: Array, samples: Array, rewards: Array) -> None:
        key = f"job {self._job_id} {digest_of(numbers, rewards)[:16]}"
        await self._study.add({key: (samples, rewards)})

    def _unmark(self, keys: list[tuple[Address, bytes]], ours: asyncio.Event) -> None:
        for key in keys:
            if self._in_flight.get(key) is ours:
                del self._in_flight[key]
