"""Many calls for one job, and many jobs: how rows are cut, and what overlaps."""

import asyncio
import itertools

import numpy as np
import pytest
from structlog.testing import capture_logs

from gradmill_engine import Estimation
from gradmill_engine.estimation import schedule
from gradmill_queue import formats
from gradmill_worker.jobs.callbacks import pipeline
from gradmill_worker.jobs.ledger import Entry
from testbed.callbacks import rewards_from
from testbed.jobs import SMALL, calling, eventually, make_job, refused, reply_to

RANDOM = np.random.default_rng(0)
LOGITS, TABLE = RANDOM.normal(size=(2, 3, 2, 4))
BATCH = {"logits": LOGITS.tolist(), "batched": True, "samples": 100, "seed": 5}


def look_up(samples, problems):
    return TABLE[problems[:, None], [0, 1], samples].sum(1)


@pytest.fixture
def small_chunks(monkeypatch):
    """About 30 rows to a chunk."""
    monkeypatch.setattr(schedule, "BLOCK_ELEMENTS", 64)


async def hang(call):
    await asyncio.sleep(300)


async def assert_matches_the_table(queue, reply, estimator="rloo"):
    request = {**BATCH, "estimator": estimator, "reward": {"table": TABLE.tolist()}}
    assert reply["gradient"] == pytest.approx((await reply_to(queue, request))["gradient"])


@pytest.mark.parametrize("max_rows", [7, 70, 4096])
async def test_calls_are_full_whatever_the_chunks(queue, callback, small_chunks, max_rows):
    callback.handler = rewards_from(look_up, batched=True)
    reply = await reply_to(queue, calling(callback.url, request=BATCH, max_rows=max_rows))
    whole, rest = divmod(300, max_rows)
    assert [call.rows for call in callback.calls] == [max_rows] * whole + [rest]
    assert [int(call.body["id"].split("-")[1]) for call in callback.calls] == [*range(whole + 1)]
    assert callback.most_in_flight == 1
    await assert_matches_the_table(queue, reply)


async def test_answers_that_come_out_of_order_go_to_their_rows(queue, callback, small_chunks):
    answer, order = rewards_from(look_up, batched=True), itertools.count()

    async def shuffled(call):
        number = next(order)
        await eventually(lambda: callback.most_in_flight >= 4)
        await asyncio.sleep(0.01 * (3 - number % 4))
        return await answer(call)

    callback.handler = shuffled
    reply = await reply_to(queue, calling(callback.url, request=BATCH, max_rows=20, concurrency=4))
    assert callback.most_in_flight == 4
    await assert_matches_the_table(queue, reply)


@pytest.mark.parametrize("background", [False, True])
async def test_a_call_that_leaves_while_an_answer_is_being_stored_does_not_disturb_it(
    queue, callback, small_chunks, monkeypatch, background
):
    stored, append = [], queue.records.append

    async def over_a_network(key, answer):
        await asyncio.sleep(0.002)
        stored.extend(formats.unpack(answer.entry, Entry).rows)
        return await append(key, answer)

    monkeypatch.setattr(queue.records, "append", over_a_network)
    callback.handler = rewards_from(look_up, batched=True)
    job = make_job(calling(callback.url, request=BATCH, max_rows=3, concurrency=8))
    with capture_logs() as logs:
        if background:
            await queue.submit(job)
        outcome = (await queue.look(job.id, "", 30)).outcome if background else await queue.run(job)
    assert (outcome.error, sorted(stored)) == (None, [*range(300)])
    assert not [line for line in logs if line["log_level"] == "warning"]


@pytest.mark.parametrize("bound", ["MAX_CALL_BYTES", "AHEAD_BYTES"])
async def test_memory_bounds_shorten_calls(queue, callback, small_chunks, monkeypatch, bound):
    monkeypatch.setattr(pipeline, bound, 400)
    callback.handler = rewards_from(look_up, batched=True)
    reply = await reply_to(queue, calling(callback.url, request=BATCH))
    assert max(call.rows for call in callback.calls) <= 50
    await assert_matches_the_table(queue, reply)


@pytest.mark.parametrize("encoding", ["json", "msgpack"])
async def test_reward_gradients_are_recut_with_their_rows(queue, callback, small_chunks, encoding):
    def multilinear(points, problems):
        return (points * TABLE[problems]).sum((1, 2)), TABLE[problems]

    callback.handler = rewards_from(multilinear, batched=True)
    relaxed = BATCH | {"estimator": "gumbel_softmax"}
    options = {"differentiable": True, "max_rows": 37, "format": encoding}
    reply = await reply_to(queue, calling(callback.url, request=relaxed, **options))
    assert [call.rows for call in callback.calls] == [37] * 8 + [4]
    await assert_matches_the_table(queue, reply, "gumbel_softmax")


async def test_asks_run_only_a_little_ahead(queue, callback, small_chunks, monkeypatch):
    asked, ask = [], Estimation.ask
    monkeypatch.setattr(Estimation, "ask", lambda run: asked.append(run) or ask(run))
    callback.handler = hang
    await queue.submit(make_job(calling(callback.url, request={"samples": 10**6}, max_rows=64)))
    await eventually(lambda: callback.calls and len(asked) > 1)
    await asyncio.sleep(0.2)
    assert len(asked) <= 4


async def test_the_first_failure_ends_the_calls(queue, callback):
    callback.handler = lambda call: {"rewards": []}
    with refused(502):
        await reply_to(queue, calling(callback.url, max_rows=8))
    await asyncio.sleep(0.1)
    assert len(callback.calls) == 1


async def test_two_hundred_jobs_wait_for_their_callbacks_at_once(queue, callback):
    answer = callback.handler

    async def when_all_are_here(call):
        await eventually(lambda: callback.most_in_flight == 200, within_s=60)
        return await answer(call)

    callback.handler = when_all_are_here
    replies = await asyncio.gather(*(reply_to(queue, calling(callback.url)) for _ in range(200)))
    assert len(replies) == len(callback.calls) == callback.most_in_flight == 200


async def test_progress_counts_answered_rows(queue, callback):
    answer = callback.handler
    callback.handler = lambda call: answer(call) if len(callback.calls) < 4 else hang(call)
    job_id = (await queue.submit(make_job(calling(callback.url, max_rows=64)))).id

    async def three_quarters():
        return (await queue.look(job_id, "")).progress == 0.75

    await eventually(three_quarters)
    assert (await reply_to(queue, SMALL))["estimator"] == "exact"


@pytest.mark.parametrize("ending", ["cancelled", "abandoned", "overdue"])
async def test_unwanted_work_hangs_up_on_its_callback(queue, callback, ending):
    callback.handler = hang
    request = calling(callback.url, max_rows=8, concurrency=3)
    job = make_job(request, deadline_s=3 if ending == "overdue" else 60)
    waiting = asyncio.create_task((queue.run if ending == "abandoned" else queue.submit)(job))
    await eventually(lambda: callback.in_flight == 3)
    if ending == "cancelled":
        await queue.cancel(job.id, "")
    waiting.cancel()
    await eventually(lambda: callback.in_flight == 0)
    await asyncio.sleep(0.1)
    assert len(callback.calls) == 3
