"""An ask: the caller is the source of rewards, and the store keeps the questions until its tell."""

from typing import ClassVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gradmill_engine import Answer, Question
from gradmill_protocol.catalog.prices import Price, price_of
from gradmill_protocol.wire.encoding import rfc3339
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work import upgrades
from gradmill_protocol.work.estimates import Ask, Estimate
from gradmill_protocol.work.plans import EstimationPlan
from gradmill_protocol.work.stored import Upgrades
from gradmill_queue.jobs import Job, Reply
from gradmill_queue.queue import Queue
from gradmill_worker.jobs.batching import Batcher, Computed, Order
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.rows import RowBatch
from gradmill_worker.jobs.study_link import NewRows, StudyLink


class StoredAsk(Struct):
    upgrades: ClassVar[Upgrades] = upgrades.ASK

    estimate: Estimate
    plan: EstimationPlan
    questions: list[Question]
    earlier: list[tuple[Question, Answer]] = []
    """With `precision`, the rounds before this one."""
    new_rows: NewRows | None = None
    """With a study: the questions' rows that the caller was shown."""

    def price(self) -> Price:
        """Of its tell, which with `precision` takes only the rows so far."""
        rounds = [question.round.round.spent for question in self.questions if question.round]
        return price_of(replace(self.estimate, samples=max(rounds, default=self.estimate.samples)))

    def problem_of(self, row: int) -> int:
        """Rows are numbered as the caller was shown them. A study has only one problem."""
        return int(np.concatenate([question.problems for question in self.questions])[row])


async def ask(work: Ask, queue: Queue, batcher: Batcher, handle: JobHandle) -> Reply:
    computed = await batcher.run(Order(work.estimate, handle.job.price, handle))
    return await store_ask(work.estimate, computed, queue, handle.job)


async def store_ask(estimate: Estimate, computed: Computed, queue: Queue, job: Job) -> Reply:
    """Keep what has been asked under the job's id, and return it as the caller sees it."""
    rows = RowBatch.join([RowBatch.of(question) for question in computed.asked])
    questions = [question.for_storage() for question in computed.asked]
    stored = StoredAsk(estimate, computed.plan, questions, list(computed.told))
    if estimate.study:
        link = StudyLink(queue.studies, job.owner, estimate)
        stored.new_rows = await link.new_among(rows.values)
        rows = rows[stored.new_rows.places]
    price = stored.price() if estimate.precision else job.price
    fit_seconds = 0.0 if estimate.precision else price.fit_seconds
    shape = replace(
        estimate.expects(len(rows), rows.point_shape),
        seconds=price.seconds + fit_seconds,
        fit_seconds=fit_seconds,
        peak_bytes=price.peak_bytes,
        in_study=bool(estimate.study),
    )
    expires = await queue.asks.store(job, shape, stored, durable=bool(computed.told))
    document = rows.document(job.id, None, estimate)
    if estimate.compact_samples and "samples" in document:
        document["samples"] = _narrowed(document["samples"])
    return document | {"expires_at": rfc3339(expires), "seed": estimate.seed}


def _narrowed(samples: Array) -> Array:
    fits = samples.dtype.kind == "i" and samples.max(initial=0) <= np.iinfo(np.uint8).max
    return samples.astype(np.uint8) if fits else samples
