"""Ask and tell: the same steps as for a callback, with the queue keeping them in between."""

from datetime import UTC, datetime
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gradmill_engine import Question, Run
from gradmill_protocol.wire.errors import Conflict
from gradmill_protocol.work.estimates import Ask, Estimate, Tell
from gradmill_queue.interface import Feed
from gradmill_queue.jobs import Reply, Told
from gradmill_worker import metrics
from gradmill_worker.compute import Compute
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.jobs.rows import digest_of, rows_of


class StoredAsk(Struct):
    estimate: Estimate
    questions: list[Question]


async def ask(work: Ask, feed: Feed, compute: Compute, handle: JobHandle) -> Reply:
    run = await compute.run(handle, partial(Run, [work.estimate], compute.device))
    questions = [await compute.run(handle, partial(run.ask, step)) for step in range(run.steps)]
    rows = rows_of(questions)
    # A tell needs only the memo, which holds the rows in the engine's own form.
    kept = [replace(question, samples=None, points=None) for question in questions]
    expires = await feed.store_ask(handle.job, rows.expected, StoredAsk(work.estimate, kept))
    expires_at = datetime.fromtimestamp(expires, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return rows.document(handle.job.id, None) | {"expires_at": expires_at}


async def tell(work: Tell, feed: Feed, compute: Compute, handle: JobHandle) -> Reply:
    digest = digest_of(work.rewards, work.gradients)
    found: StoredAsk | Told = await feed.load_ask(work.id, handle.job.owner, StoredAsk)
    if isinstance(found, StoredAsk):
        reply = await _answer(found, work, compute, handle)
        metrics.count_evaluations(reply)
        found = await feed.settle_ask(work.id, handle.job.owner, Told(digest, reply))
    if found.digest != digest:
        raise Conflict(
            "This ask has been answered with other rewards. Send those again for the same reply, "
            "or make a new ask."
        )
    return found.reply


async def _answer(stored: StoredAsk, work: Tell, compute: Compute, handle: JobHandle) -> Reply:
    run = await compute.run(handle, partial(Run, [stored.estimate], compute.device))
    start = 0
    for question in stored.questions:
        rows = slice(start, start := start + len(question.problems))
        gradients = None if work.gradients is None else work.gradients[rows]
        await compute.run(handle, partial(run.tell, question, work.rewards[rows], gradients))
    return (await compute.run(handle, run.replies))[0]
