"""An ask: the caller is the source of rewards, and the store keeps the run until its tell."""

from functools import partial
from typing import ClassVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gradmill_engine import Answer, Question, Relay, Run
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.wire.flat import WANTS_FLAT
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.wire.times import rfc3339
from gradmill_protocol.work import upgrades
from gradmill_protocol.work.estimates import Ask, Estimate
from gradmill_protocol.work.plans import RunPlan
from gradmill_protocol.work.stored import Upgrades
from gradmill_queue.interface import Feed
from gradmill_queue.jobs import Reply
from gradmill_worker.compute import Compute
from gradmill_worker.jobs.driver import RewardSource, drive
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.rows import rows_of


class StoredAsk(Struct):
    upgrades: ClassVar[Upgrades] = upgrades.ASK

    estimate: Estimate
    plan: RunPlan
    questions: list[Question]

    def problems(self) -> Array:
        """Each row's."""
        return np.concatenate([question.problems for question in self.questions])


class CallerRewards(RewardSource):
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
    estimate, caller = work.estimate, CallerRewards([])
    price = price_of(work)
    start = partial(Run, [estimate], await compute.device_for(price))
    await drive(start, caller, compute, handle, brief=price.brief)
    rows = rows_of(caller.relay.asked)
    # A tell needs only the memo, which holds the rows in the engine's own form.
    kept = [replace(question, samples=None, points=None) for question in caller.relay.asked]
    stored = StoredAsk(estimate, caller.run.plan, kept)
    whole = price_of(estimate)
    shape = replace(rows.expected, seconds=whole.seconds, peak_bytes=whole.peak_bytes)
    expires = await feed.asks.store(handle.job, shape, stored)
    document = rows.document(handle.job.id, None)
    if estimate.flat:
        document[WANTS_FLAT] = True
    return document | {"expires_at": rfc3339(expires), "seed": estimate.seed}
