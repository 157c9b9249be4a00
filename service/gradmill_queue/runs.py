"""Training runs on the record store.

A run is one record, with a small head and its state as the body, which a step replaces if nobody
got in first. Now and then its older steps move to a second record, which few requests read.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from msgspec.structs import replace

from gradmill_protocol.runs import RECENT_STEPS, Filing, OlderSteps, Run, Step, merged
from gradmill_protocol.wire.errors import Conflict, GradmillError, NotFound, quoted
from gradmill_protocol.work.estimates import RunUse
from gradmill_queue import formats
from gradmill_queue.jobs import new_id
from gradmill_queue.records import ABSENT, Key, Page, Put, RecordStore, Write
from gradmill_queue.settings import DAY_S

TTL_S = 30 * DAY_S
_ARCHIVED_AT_ONCE = 64
# A deferred write waits this long, and longer for a large state, so as not to wear the disk.
_DELAY_S, _BYTES_PER_S = 0.5, 2**22
_MOST_UNSAVED = 10_000
_NO_ROOM = (413, 429)

Alongside = Callable[[Run, Write], Awaitable[None]]
"""Starts right after each attempt to write a run, without waiting to hear how that went."""


@dataclass
class OpenRun:
    run: Run
    state: formats.Packed
    """The text of its `state`. Empty before the first estimate."""
    version: str
    head: bytes = b""
    """`run` as it is stored at that `version`."""
    unsaved: list[Filing] = field(default_factory=list)
    learned: bool = False
    """Whether `state` is unsaved too."""


class Runs:
    def __init__(self, records: RecordStore, *, deferred: bool = False) -> None:
        """`deferred` is for a process that is both API and worker: no step waits for the disk."""
        self._records, self._deferred = records, deferred
        self._unsaved: dict[Key, OpenRun] = {}
        self._writers: dict[Key, asyncio.Task[None]] = {}
        self._locks: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()

    async def open(self, owner: str, name: str, *, state: bool = True) -> OpenRun:
        if found := await self._find(_key(owner, name), state):
            return found
        raise NotFound(
            f"This key has no run named {quoted(name)}. The runs are listed at /v1/runs. "
            "Letter case matters."
        )

    async def join(self, owner: str, use: RunUse, problem: str, *, shared: bool) -> OpenRun:
        """Fill in `use` from its run, which is created if need be. Raises 429 without room."""
        key = _key(owner, use.name)
        while not (found := await self._find(key, bool(problem))):
            run = Run(use.name, new_id(), now := time.time(), now, problem, shared)
            await self._records.put(key, _put_of(run, b"", ABSENT))
        if not found.run.suits(problem):
            raise Conflict(
                f"The run {quoted(use.name)} is one of {found.run.problem}, and this step is one "
                f"of {problem}. Name another run, or delete that one."
            )
        use.id = found.run.id
        if problem and not self._deferred:
            use.head, use.version = found.head, found.version
        return found

    async def file(
        self,
        owner: str,
        use: RunUse,
        filing: Filing,
        state: str | None,
        alongside: Alongside | None = None,
    ) -> Run | None:
        """None if the run is gone, or another has taken its name."""
        key = _key(owner, use.name)
        async with self._lock(key):
            known = OpenRun(formats.unpack(use.head, Run), b"", use.version) if use.head else None
            found = known or await self._find(key, state is None)
            if not (found and found.run.id == use.id and found.run.suits(filing.problem)):
                return None
            found.run.add(filing)
            found.unsaved.append(filing)
            if state is not None:
                found.state, found.learned = state.encode(), True
            if not self._deferred:
                return await self._save(key, found, alongside)
            self._unsaved[key] = found
            if key not in self._writers:
                self._writers[key] = asyncio.create_task(self._save_later(key))
            return found.run

    async def steps(self, owner: str, name: str, after: int = 0) -> list[Step]:
        run = (await self.open(owner, name, state=False)).run
        steps = list(run.recent)
        if run.archived_at and not (steps and steps[0]["step"] <= after + 1):
            steps = (await self._older(owner, run))[0].followed_by(steps)
        return [step for step in steps if step["step"] > after]

    async def page(self, owner: str, limit: int, before: int | None) -> Page[Run]:
        records, following = await self._records.list("run", owner, limit, before)
        held = ((self._unsaved.get(_key(owner, record.id)), record) for record in records)
        runs = [new.run if new else formats.unpack(record.head, Run) for new, record in held]
        return Page(runs, following)

    async def delete(self, owner: str, name: str) -> None:
        async with self._lock(key := _key(owner, name)):
            run = (await self.open(owner, name, state=False)).run
            await self._records.delete(key)
            self._unsaved.pop(key, None)
            await self._records.delete(_older_key(owner, run))

    async def hand_over(self, owner: str, name: str, new_owner: str) -> bool:
        """False if the new owner has a run of that name."""
        run = (await self.open(owner, name, state=False)).run
        if moved := await self._records.transfer(_key(owner, name), new_owner):
            await self._records.transfer(_older_key(owner, run), new_owner)
        return moved

    async def close(self) -> None:
        for key in list(self._unsaved):
            await self._flush(key)
        for writer in self._writers.values():
            writer.cancel()

    def _lock(self, key: Key) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def _find(self, key: Key, state: bool) -> OpenRun | None:
        return self._unsaved.get(key) or await self._read(key, state)

    async def _read(self, key: Key, state: bool = True) -> OpenRun | None:
        if record := await self._records.get(key, body=state):
            run = formats.unpack(record.head, Run)
            return OpenRun(run, record.body, record.version, record.head)
        return None

    async def _older(self, owner: str, run: Run) -> tuple[OlderSteps, str]:
        if record := await self._records.get(_older_key(owner, run)):
            return formats.unpack(record.body, OlderSteps), record.version
        return OlderSteps(), ABSENT

    async def _save_later(self, key: Key) -> None:
        while found := self._unsaved.get(key):
            await asyncio.sleep(_DELAY_S + len(found.state) / _BYTES_PER_S)
            await self._flush(key)
        del self._writers[key]

    async def _flush(self, key: Key) -> None:
        async with self._lock(key):
            if found := self._unsaved.get(key):
                del found.unsaved[:-_MOST_UNSAVED], found.run.recent[:-_MOST_UNSAVED]
                # A disk that fails has been logged. The run goes on in memory until it is back.
                with suppress(GradmillError):
                    await self._save(key, found)
                    del self._unsaved[key]

    async def _save(
        self, key: Key, found: OpenRun, alongside: Alongside | None = None
    ) -> Run | None:
        """If another process has changed the run, our steps go on top of what it wrote."""
        while True:
            run, no_room = found.run, False
            try:
                run.store_full = False
                await self._archive(key.owner, run)
                put = _put_of(run, found.state, found.version)
                further = [alongside(run, (key, put))] if alongside else []
                written, *_ = await asyncio.gather(self._records.put(key, put), *further)
                if written:
                    return run
            except GradmillError as error:
                if not (no_room := error.status in _NO_ROOM):
                    raise
            latest = await self._read(key)
            if not (latest and latest.run.id == run.id and latest.run.suits(run.problem)):
                return None
            if no_room and latest.version == found.version:
                # The count must go on, or a caller with a fixed seed would repeat its draws.
                counts = {"steps": run.steps, "evaluations": run.evaluations}
                run = replace(latest.run, **counts, updated_at=run.updated_at, store_full=True)
                if await self._records.put(key, _put_of(run, latest.state, latest.version)):
                    return run
                continue
            for filing in found.unsaved:
                latest.run.add(filing)
            found.run, found.version = latest.run, latest.version
            found.state = found.state if found.learned else latest.state

    async def _archive(self, owner: str, run: Run) -> None:
        """Also once a day, since that renews the record, which must last as long as its run."""
        older = len(run.recent) - RECENT_STEPS
        if older < _ARCHIVED_AT_ONCE and not 0 < run.archived_at < run.updated_at - DAY_S:
            return
        kept, version = await self._older(owner, run)
        body = formats.pack(OlderSteps(merged(kept.followed_by(run.recent[:-RECENT_STEPS]))))
        put = Put("run_steps", b"", body, run.shared, ttl_s=TTL_S + DAY_S, if_version=version)
        if await self._records.put(_older_key(owner, run), put):
            run.recent, run.archived_at = run.recent[-RECENT_STEPS:], run.updated_at


def _put_of(run: Run, state: formats.Packed, if_version: str) -> Put:
    return Put("runs", formats.pack(run), state, run.shared, ttl_s=TTL_S, if_version=if_version)


def _key(owner: str, name: str) -> Key:
    return Key("run", owner, name)


def _older_key(owner: str, run: Run) -> Key:
    return Key("run_steps", owner, run.id)
