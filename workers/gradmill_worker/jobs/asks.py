"""Ask and tell: the caller is the source of rewards, and the queue keeps the run in between."""

from datetime import UTC, datetime
from functools import partial
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from gradmill_engine import Answer, Question, Relay, Run
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.wire.errors import Conflict
from gradmill_protocol.work import upgrades
from gradmill_protocol.work.estimates import Ask, Estimate, Tell
from gradmill_protocol.work.plans import RunPlan
from gradmill_protocol.work.stored import Upgrades
from gradmill_queue.interface import Feed
from gradmill_queue.jobs import Reply, Told
from gradmill_worker import metrics
from gradmill_worker.compute import Compute
from gradmill_worker.jobs.driver import RewardSource, drive
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.rows import digest_of, rows_of


class StoredAsk(Struct):
    upgrades: ClassVar[Upgrades] = upgrades.ASK

    estimate: Estimate
    plan: RunPlan
    questions: list[Question]


class _CallerRewards(RewardSource):
    """Tells a run what the caller has answered, and collects what it asks after that."""

    def __init__(self, answered: list[tuple[Question, Answer]]) -> None:
        self._answered = answered

    def open(self, run: Run) -> Relay:
        self.run, self.relay = run, Relay(run)
        self.relay.answered.extend(self._answered)
        return self.relay

    async def exchange(self, idle: bool) -> bool:
        return self.run.can_ask or bool(self.relay.answered)


async def ask(work: Ask, feed: Feed, compute: Compute, handle: JobHandle) -> Reply:
    estimate, caller = work.estimate, _CallerRewards([])
    price = price_of(work)
    start = partial(Run, [estimate], await compute.device_for(price))
    await drive(start, caller, compute, handle, brief=price.brief)
    rows = rows_of(caller.relay.asked)
    # A tell needs only the memo, which holds the rows in the engine's own form.
    kept = [replace(question, samples=None, points=None) for question in caller.relay.asked]
    stored = StoredAsk(estimate, caller.run.plan, kept)
    expires = await feed.asks.store(handle.job, rows.expected, stored)
    expires_at = datetime.fromtimestamp(expires, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return rows.document(handle.job.id, None) | {"expires_at": expires_at}


async def tell(work: Tell, feed: Feed, compute: Compute, handle: JobHandle) -> Reply:
    digest = digest_of(work.rewards, work.gradients)
    found = await feed.asks.load(work.id, handle.job.owner, StoredAsk)
    if isinstance(found, StoredAsk):
        reply = await _answer(found, work, compute, handle)
        metrics.count_evaluations(reply)
        job = handle.job
        found = await feed.asks.settle(work.id, job.owner, Told(digest, reply), shared=job.shared)
    if found.digest != digest:
        raise Conflict(
            "This ask has been answered with other rewards. Send those again for the same reply, "
            "or make a new ask."
        )
    return found.reply


async def _answer(stored: StoredAsk, work: Tell, compute: Compute, handle: JobHandle) -> Reply:
    answered, first = [], 0
    for question in stored.questions:
        rows = slice(first, first := first + len(question.problems))
        gradients = None if work.gradients is None else work.gradients[rows]
        answered.append((question, Answer(work.rewards[rows], gradients)))
    price = price_of(stored.estimate)
    start = partial(Run, [stored.estimate], await compute.device_for(price), plan=stored.plan)
    replies = await drive(start, _CallerRewards(answered), compute, handle, brief=price.brief)
    assert replies is not None
    return replies[0]
