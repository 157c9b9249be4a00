"""A tell, in three parts: load the ask, compute from its ledger, and settle it with the reply.

One that leaves rows open is only stored, as an entry of the ask's log.
"""

import asyncio
from contextlib import suppress

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from gradmill_engine import Answer, Question
from gradmill_protocol.wire.answers import REFUSAL_HINT, Expected
from gradmill_protocol.wire.errors import Conflict, InvalidRequest, QueueFull
from gradmill_protocol.work.estimates import OnMissing, Tell, fill_of
from gradmill_queue import formats
from gradmill_queue.asks import AlreadyTold
from gradmill_queue.jobs import Job, Reply, Told, weigh
from gradmill_queue.queue import Queue
from gradmill_queue.records import Key, Write
from gradmill_worker import metrics
from gradmill_worker.jobs.asks import StoredAsk, store_ask
from gradmill_worker.jobs.batching import Batcher, Order
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.ledger import Entry, Finishing, Ledger
from gradmill_worker.jobs.rows import digest_of
from gradmill_worker.jobs.runs import file_step
from gradmill_worker.jobs.study_link import StudyLink

_MOST_ENTRIES_ON_THE_LOOP = 256

# A ledger holds each entry apart until they are merged, which takes time for all of its rows.
_BYTES_PER_ROW, _BYTES_PER_ENTRY, _ENTRIES_PER_MERGE = 18, 1024, 32


async def tell(work: Tell, queue: Queue, batcher: Batcher, handle: JobHandle) -> Reply:
    """The estimate's reply, or the next round, or while rows are unanswered, how many."""
    try:
        if work.final and work.on_missing != "refuse":
            await _refuse_further_parts(work, queue, handle.job)
        is_part = work.rows is not None and not work.final
        if is_part and (unanswered := await add_part(work, queue, handle.job.owner)):
            return {"id": work.id, "missing": unanswered}
        return await _complete(work, queue, batcher, handle)
    except AlreadyTold as first:
        _require_a_repeat(work, first.told)
        handle.form = first.told.form
        return first.told.reply


async def _complete(work: Tell, queue: Queue, batcher: Batcher, handle: JobHandle) -> Reply:
    asks, job = queue.asks, handle.job
    record = await asks.read(work.id, job.owner, entries_from=0)
    stored = formats.unpack(record.body, StoredAsk)

    def read_log() -> AskAnswers:
        parts = [formats.unpack(entry, Entry) for entry in record.entries]
        return AskAnswers(work, stored, formats.unpack(record.head, Expected).rows, parts)

    is_long = record.count > _MOST_ENTRIES_ON_THE_LOOP
    answers = await batcher.compute.run(handle, read_log) if is_long else read_log()

    # An ask of release 0.1.0 did not note its price.
    price = job.price if work.seconds else stored.price()
    estimate = replace(
        stored.estimate, reward=replace(stored.estimate.reward, on_missing=answers.on_missing)
    )
    order = Order(estimate, price, handle, stored.plan, answers.answered, work.final)
    computed = await batcher.run(order)

    await _feed_study(work.id, stored, answers.entries, queue, job.owner)
    handle.form = stored.estimate.form
    listed, rows = answers.listed, answers.listed.rows
    digest = digest_of(listed.rewards, listed.gradients)
    on_missing = work.on_missing_for(stored.estimate)
    told = Told(
        digest, {}, listed.rewards, on_missing, None if answers.whole else rows, handle.form
    )

    async def settle(reply: Reply, if_written: Write | None = None) -> bool:
        answer = replace(told, reply=reply)
        if settled := await asks.settle(record, job, answer, work.final, if_written):
            told.reply = reply
        return settled

    if computed.reply:
        metrics.count_evaluations(computed.reply)
        reply = await file_step(
            estimate, computed.reply, work.id, queue.runs, batcher.compute, handle, settle
        )
    else:
        reply = {"id": job.id, "ask": await store_ask(stored.estimate, computed, queue, job)}
    if reply is told.reply or await settle(reply):
        return reply
    if not (first := await asks.told(work.id, job.owner)):
        # The lock could not be stored, or this job was given up. Either let more rows in.
        return await _complete(work, queue, batcher, handle)
    if not computed.reply and first.reply.get("id") != job.id:
        # A rival tell was first, so nobody will hear of this round.
        await asks.delete(job.id, job.owner)
    raise AlreadyTold(first)


class AskAnswers:
    """An ask's rewards, from its partial tells and the tell that completes it."""

    def __init__(self, work: Tell, stored: StoredAsk, rows: int, parts: list[Entry]) -> None:
        ledger, last = Ledger(rows), _entry_of(work, stored)
        for part in parts:
            ledger.record(part)
        last = ledger.news(last) if parts or work.rows is not None else last
        ledger.record(last)
        self.entries, rest = [*parts, last], []
        on_missing = work.on_missing_for(stored.estimate)
        if len(untold := ledger.open_rows()):
            if on_missing == "refuse":
                raise _refusal(untold[0], "has not been told", stored)
            rest = [Entry(untold, np.full(len(untold), np.nan), fill=last.fill)]
            ledger.record(rest[0])
        self.listed = ledger.listed()
        self.whole = len(self.listed.rows) == rows
        if new := stored.new_rows:
            ledger = Ledger(len(new.sources))
            for entry in (*self.entries, *rest):
                ledger.record(replace(entry, rows=new.places[entry.rows]))
            fill = _fill_of_known_failures(work, stored, self.entries)
            new.record_the_others(ledger, np.arange(len(new.sources)), fill)
        now = [(question, ledger.take(len(question.problems))) for question in stored.questions]
        self.answered: list[tuple[Question, Answer]] = [*stored.earlier, *now]
        # The engine must know beforehand whether it may have to drop rows.
        drops = any(np.isnan(a.fills).any() for _, a in self.answered if a.fills is not None)
        drops |= stored.estimate.reward.on_missing == "drop"
        self.on_missing: OnMissing = "drop" if drops else on_missing


def _fill_of_known_failures(work: Tell, stored: StoredAsk, entries: list[Entry]) -> float:
    """They earn what this ask's own failures do, and failing that what the ask said."""
    fills = [entry.fill for entry in entries if entry.failed.any()]
    if work.on_missing not in (None, "refuse"):
        return entries[-1].fill
    return fills[-1] if fills else fill_of(stored.estimate.reward.on_missing)


def _require_a_repeat(work: Tell, told: Told) -> None:
    has_nulls = bool(np.isnan(work.rewards).any())
    if told.rewards is None or (work.rows is None and told.rows is None):
        same = told.digest == digest_of(work.rewards, work.gradients)
    else:
        rows = np.arange(len(told.rewards)) if told.rows is None else told.rows
        first, again = Entry(rows, told.rewards), _entry_of(work, None)
        ledger = Ledger(max(rows.max(initial=0), again.rows.max(initial=0)) + 1)
        ledger.record(first.select(~first.null))
        if len(late := (new := ledger.news(again)).rows[~new.null]):
            raise _too_late(late[0])
        same = True
        has_nulls |= work.final and (told.rows is not None or bool(first.failed.any()))
    # Nulls mean other rewards under another `on_missing`.
    if not same or (has_nulls and work.on_missing not in (None, told.on_missing)):
        raise Conflict(
            "This ask has been answered with other rewards, or another `on_missing`. Send those "
            "again for the same reply, or make a new ask."
        )


class _LogSoFar:
    """An ask's first `entries`. A log only grows, so this stays true in any process."""

    def __init__(self, rows: int) -> None:
        self.ledger, self.lock = Ledger(rows), asyncio.Lock()
        self.entries, self.unanswered = 0, rows
        self.bytes = _BYTES_PER_ENTRY * _ENTRIES_PER_MERGE // 2 + _BYTES_PER_ROW * rows
        self.finishers: set[str] = set()
        self.ask: StoredAsk | None = None
        """What a null or a study needs of the ask, so that no later tell reads it again."""

    def keep(self, ask: StoredAsk) -> None:
        questions = [replace(question, memo={}) for question in ask.questions]
        self.ask = replace(ask, questions=questions, earlier=[])
        self.bytes += weigh(self.ask)

    def extend(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.ledger.record(replace(entry, gradients=None))
            self.unanswered -= len(entry.rows)
            self.bytes += 2 * entry.rewards.nbytes
            if entry.finishing:
                self.finishers.add(entry.finishing.job)
        if self.entries % _ENTRIES_PER_MERGE + len(entries) >= _ENTRIES_PER_MERGE:
            self.ledger.listed()
        self.entries += len(entries)


# By an ask's id and version. It spares each tell reading all the earlier ones.
_logs: LRUCache[tuple[str, str], _LogSoFar] = LRUCache(
    2**26, getsizeof=lambda log: min(log.bytes, 2**25)
)


async def add_part(work: Tell, queue: Queue, owner: str) -> int:
    """Store a partial tell, and return how many rows are still open. If none is, nothing has been
    stored: like any tell, the last one may yet be refused."""
    asks = queue.asks
    record = await asks.read(work.id, owner, body=False)
    shape, key = formats.unpack(record.head, Expected), (work.id, record.version)
    log = _logs[key] = _logs.get(key) or _LogSoFar(shape.rows)
    if log.ask is None and (shape.in_study or np.isnan(work.rewards).any()):
        log.keep(formats.unpack((await asks.read(work.id, owner)).body, StoredAsk))
    told = _entry_of(work, stored := log.ask)
    async with log.lock:
        while True:
            record = await asks.read(work.id, owner, body=False, entries_from=log.entries)
            log.extend([formats.unpack(entry, Entry) for entry in record.entries])
            new = log.ledger.news(told)
            if not (unanswered := log.unanswered - len(new.rows)):
                return 0
            if len(new.rows) and log.finishers and await _is_finishing(log, queue, owner):
                raise _too_late(new.rows[0])
            if not len(new.rows) or await asks.append(record, owner, formats.pack(new)):
                break
    if stored and shape.in_study:
        entries = [new]
        if len(new.rows) < len(told.rows):
            # The tell that first brought these rows may have failed before it reached the study.
            record = await asks.read(work.id, owner, body=False, entries_from=0)
            entries = [formats.unpack(entry, Entry) for entry in record.entries]
        await _feed_study(work.id, stored, entries, queue, owner)
    return unanswered


async def _is_finishing(log: _LogSoFar, queue: Queue, owner: str) -> bool:
    """A job's record counts against the queue until the job ends, whatever ends it."""
    for job_id in list(log.finishers):
        job = await queue.records.get(Key("job", owner, job_id), body=False)
        if job and job.quota == "queue":
            return True
        log.finishers.remove(job_id)
    return False


async def _refuse_further_parts(work: Tell, queue: Queue, job: Job) -> None:
    """Otherwise rows that keep coming would keep the gradient from being finished."""
    mark = formats.pack(replace(_entry_of(work, None), finishing=Finishing(job.id)))
    # Finishing frees room, so a lack of room must not stop it.
    with suppress(QueueFull):
        while True:
            record = await queue.asks.read(work.id, job.owner, body=False)
            if await queue.asks.append(record, job.owner, mark):
                return


async def _feed_study(
    ask_id: str, stored: StoredAsk, entries: list[Entry], queue: Queue, owner: str
) -> None:
    if new := stored.new_rows:
        keyed = {f"ask {ask_id} {e.rows[0]}": e for e in entries if len(e.rows)}
        keyed = {key: replace(e, samples=new.samples[e.rows]) for key, e in keyed.items()}
        await StudyLink(queue.studies, owner, stored.estimate).feed(keyed)


def _entry_of(work: Tell, stored: StoredAsk | None) -> Entry:
    """Raises 422 for a null that is not allowed. `stored` is needed only if there is one."""
    rows = np.arange(len(work.rewards)) if work.rows is None else work.rows
    entry = Entry(rows, work.rewards, work.gradients)
    if stored is not None:
        entry.fill = fill_of(on_missing := work.on_missing_for(stored.estimate))
        if on_missing == "refuse" and (failed := entry.failed).any():
            first = int(failed.argmax())
            raise _refusal(rows[first], f"has no reward: rewards[{first}] is null or NaN", stored)
    return entry


def _refusal(row: int, fault: str, stored: StoredAsk) -> InvalidRequest:
    problem = stored.problem_of(row)
    return InvalidRequest(f"The ask's row {row}, of problem {problem}, {fault}. {REFUSAL_HINT}")


def _too_late(row: int) -> Conflict:
    return Conflict(
        f"This ask was finished without a reward for row {row}, and takes no more. Make a new ask."
    )
