"""What both queues promise. The test plays the worker."""

import asyncio

import numpy as np
import pytest

from gradmill_protocol.validation import read_ask
from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.wire.errors import CallbackFailed
from gradmill_queue import formats
from gradmill_queue.jobs import Idempotency, Outcome, Timings, Told, lane_of, new_id
from gradmill_queue.records import Append, Key
from testbed.jobs import SMALL, eventually, make_job, refused

REPLY = {"answer": 1}
SHAPE = Expected(4, (3,))


def job_of(megabytes, **fields):
    logits = np.zeros(int(megabytes * 2**20 / 16))
    packed = {"dtype": "float64", "shape": [len(logits)], "data": logits.tobytes()}
    return make_job({"logits": packed, "reward": {"table": packed}}, **fields)


async def body_of(queue, ask_id, owner, kind=dict):
    return formats.unpack((await queue.asks.read(ask_id, owner)).body, kind)


async def settle(queue, ask_id, told):
    return await queue.asks.settle(await queue.asks.read(ask_id, ""), make_job(), told)


async def take_one(feed, lane="short"):
    (delivery,) = await eventually(lambda: feed.take(lane, 1, wait=False))
    return delivery


async def complete(queue, feed, reply=REPLY, **fields):
    view = await queue.submit(make_job(**fields))
    await feed.finish(await take_one(feed), Outcome(reply=reply))
    return view.id


async def entries(queue, store):
    return (await queue.stats()).usage[store].entries


async def is_empty(queue):
    return not any(usage.entries or usage.bytes for usage in (await queue.stats()).usage.values())


async def test_a_waiting_request_gets_its_reply_and_leaves_nothing(open_ends):
    queue, feed = await open_ends()
    job = make_job(request_id="r1")
    waiting = asyncio.create_task(queue.run(job))
    (delivery,) = await eventually(lambda: feed.take("short", 8))
    assert (delivery.job.id, delivery.job.request_id, delivery.count) == (job.id, "r1", 1)
    assert delivery.job.work.policy.logits.tolist() == [[[0, 1, 0.5]]]
    outcome = Outcome(reply=REPLY, timings=Timings(1, 2, 3))
    await feed.finish(delivery, outcome)
    assert await waiting == outcome
    assert await is_empty(queue)


async def test_an_error_keeps_its_status_code_and_detail(open_ends):
    queue, feed = await open_ends()
    waiting = asyncio.create_task(queue.run(make_job()))
    error = CallbackFailed("Row 3 is null.")
    await feed.finish(await take_one(feed), Outcome(error=error))
    assert (await waiting).error.to_problem() == error.to_problem()


async def test_large_payloads_pass_both_ways(open_ends):
    queue, feed = await open_ends()
    job = job_of(9)
    job.work.policy.logits = noise = np.random.default_rng(0).random(job.work.policy.logits.shape)
    waiting = asyncio.create_task(queue.run(job))
    delivery = await take_one(feed)
    await feed.finish(delivery, Outcome(reply={"echo": delivery.job.work.policy.logits}))
    assert np.array_equal((await waiting).reply["echo"], noise)


async def test_jobs_answers_and_results_of_over_32_mib_pass(open_ends):
    queue, feed = await open_ends()
    job = make_job()
    job.work.policy.logits = noise = np.random.default_rng(0).random((1, 1, 2**22 + 1))
    await queue.submit(job)
    (delivery,) = await feed.take(lane_of(job, noise.nbytes), 1)
    key, answer = Key("job", job.owner, job.id), formats.pack(noise)
    await queue.records.append(key, Append(answer))
    assert (await queue.records.get(key, body=False, entries_from=0)).entries == [answer]
    await feed.finish(delivery, Outcome(reply={"echo": delivery.job.work.policy.logits}))
    assert np.array_equal((await queue.look(job.id, job.owner)).outcome.reply["echo"], noise)


async def test_concurrent_requests_each_get_their_own_reply(open_ends):
    queue, feed = await open_ends()
    jobs = [make_job() for _ in range(300)]
    waiting = asyncio.gather(*map(queue.run, jobs))
    deliveries = []
    while len(deliveries) < len(jobs):
        deliveries += await feed.take("short", 64)
    for delivery in reversed(deliveries):
        await feed.finish(delivery, Outcome(reply={"id": delivery.job.id}))
    assert [outcome.reply["id"] for outcome in await waiting] == [job.id for job in jobs]


async def test_without_a_worker_requests_are_refused_and_background_jobs_wait(open_ends):
    queue, feed = await open_ends()
    assert (await queue.stats()).workers == 1
    await feed.retire()
    await feed.renew()
    assert (await queue.stats()).workers == 0
    with refused(503, "No worker"):
        await queue.run(make_job())
    assert (await queue.submit(make_job())).status == "queued"


async def test_a_background_job_goes_from_queued_to_succeeded(open_ends, monkeypatch):
    # A long poll must be woken by the job's end, and not by looking again.
    monkeypatch.setattr("gradmill_queue.queue.RECHECK_S", 3600)
    queue, feed = await open_ends()
    job_id = (await queue.submit(make_job())).id
    assert (await queue.look(job_id, "", wait_s=0.05)).status == "queued"
    delivery = await take_one(feed)
    delivery.progress = 0.25
    await feed.renew()
    view = await queue.look(job_id, "")
    assert (view.status, view.progress) == ("running", 0.25)

    polls = asyncio.gather(*(queue.look(job_id, "", wait_s=60) for _ in range(2)))
    await asyncio.sleep(0.05)
    await feed.finish(delivery, Outcome(reply=REPLY))
    for view in [*await asyncio.wait_for(polls, 30), await queue.cancel(job_id, "")]:
        assert (view.status, view.progress, view.outcome.reply) == ("succeeded", 1, REPLY)


async def test_a_cancelled_job_is_never_delivered_or_is_stopped(open_ends):
    queue, feed = await open_ends()
    await complete(queue, feed)
    running, queued = [(await queue.submit(make_job())).id for _ in range(2)]
    delivery = await take_one(feed)
    for job_id in (running, queued):
        assert (await queue.cancel(job_id, "")).status == "cancelled"
    assert list(await feed.renew()) == [running]
    assert await feed.take("short", 8, wait=False) == []
    await feed.finish(delivery, Outcome(reply=REPLY))
    assert (await queue.look(running, "")).status == "cancelled"


async def test_a_job_stops_when_its_waiter_goes_away(open_ends):
    queue, feed = await open_ends()
    waiting = asyncio.create_task(queue.run(make_job()))
    delivery = await take_one(feed)
    waiting.cancel()
    assert list(await eventually(feed.renew)) == [delivery.job.id]
    assert await is_empty(queue)


async def test_overdue_jobs_fail_and_stop(open_ends):
    queue, feed = await open_ends()
    assert (await queue.run(make_job(deadline_s=0.05))).error.status == 504
    await eventually(lambda: is_empty(queue))
    job_id = (await queue.submit(make_job(deadline_s=2))).id
    await take_one(feed)
    view = await queue.look(job_id, "", wait_s=20)
    assert (view.status, view.outcome.error.status) == ("failed", 504)
    assert list(await feed.renew()) == [job_id]


async def test_only_the_owner_sees_a_job_or_an_ask(open_ends):
    queue, _ = await open_ends()
    job = make_job(owner="aa")
    await queue.submit(job)
    await queue.asks.store(job, SHAPE, REPLY)
    for name, owner in [(job.id, "bb"), (job.id, ""), (new_id(), "aa"), ("é *\n", "aa")]:
        for call in (queue.look, queue.cancel, queue.asks.shape):
            with refused(404):
                await call(name, owner)
    with refused(404):
        await body_of(queue, job.id, "bb")
    ask = await queue.asks.read(job.id, "aa")
    with refused(404):
        await queue.asks.settle(ask, make_job(owner="bb"), Told("x", REPLY))
    assert (await queue.look(job.id, "aa")).status == "queued"
    assert await body_of(queue, job.id, "aa") == REPLY


@pytest.mark.parametrize("megabytes", [0.001, 0.5])
async def test_an_idempotency_key_makes_one_job_for_each_owner(open_ends, megabytes):
    queue, feed = await open_ends(max_queue_jobs=2)
    key = Idempotency("step 7 é", "digest")
    views = await asyncio.gather(
        *(queue.submit(job_of(megabytes, owner="aa"), key) for _ in range(5))
    )
    (first,) = {view.id for view in views}
    assert (await queue.submit(job_of(megabytes, owner="bb"), key)).id != first
    with refused(409, "Idempotency-Key"):
        await queue.submit(make_job(owner="aa"), Idempotency(key.key, "another"))
    # The queue is full by now, and a repeat needs no room.
    assert (await queue.submit(make_job(owner="aa"), key)).id == first
    await feed.finish(await take_one(feed), Outcome(reply=REPLY))
    again = await queue.submit(make_job(owner="aa"), key)
    assert (again.id, again.outcome.reply) == (first, REPLY)


async def test_results_asks_and_idempotency_keys_expire(open_ends):
    queue, feed = await open_ends(result_ttl_s=0.2, ask_ttl_s=0.2)
    job, key = make_job(), Idempotency("k", "digest")
    await queue.submit(job, key)
    await feed.finish(await take_one(feed), Outcome(reply=REPLY))
    await queue.asks.store(job, SHAPE, REPLY)
    await asyncio.sleep(0.25)
    await eventually(lambda: is_empty(queue))
    for call in (queue.look, queue.asks.shape):
        with refused(404, "expired"):
            await call(job.id, "")
    assert (await queue.submit(make_job(), key)).id != job.id


async def test_the_queue_is_bounded_by_jobs_running_ones_included(open_ends):
    queue, feed = await open_ends(max_queue_jobs=3)
    for _ in range(3):
        await queue.submit(make_job())
    delivery = await take_one(feed)
    for call in (queue.run, queue.submit):
        with refused(429, "GRADMILL_MAX_QUEUE_JOBS"):
            await call(make_job())
    await feed.finish(delivery, Outcome(reply=REPLY))
    await queue.submit(make_job())


async def test_the_queue_is_bounded_by_bytes(open_ends):
    queue, _ = await open_ends(max_queue_bytes=2**20)
    with refused(413, "GRADMILL_MAX_QUEUE_BYTES"):
        await queue.submit(job_of(1.5))
    await queue.submit(job_of(0.7))
    with refused(429):
        await queue.submit(job_of(0.7))
    await queue.submit(make_job())


async def test_each_of_several_keys_leaves_room_for_the_next(open_ends):
    queue, _ = await open_ends(max_queue_jobs=16)
    for owner, share in [("aa", 8), ("bb", 4), ("cc", 2)]:
        for _ in range(share):
            await queue.submit(make_job(owner=owner, shared=True))
        with refused(429, "This API key"):
            await queue.submit(make_job(owner=owner, shared=True))


async def test_a_keys_share_counts_bytes_but_never_blocks_its_first_job(open_ends):
    queue, _ = await open_ends(max_queue_bytes=2**20)
    await queue.submit(job_of(0.7, owner="aa", shared=True))
    with refused(429, "This API key"):
        await queue.submit(make_job(owner="aa", shared=True))
    await queue.submit(make_job(owner="bb", shared=True))


async def test_unread_results_are_kept_and_read_ones_make_way(open_ends):
    queue, feed = await open_ends(max_results=2)
    first, second = await complete(queue, feed), await complete(queue, feed)
    with refused(429, "unread results"):
        await queue.submit(make_job())
    await queue.look(first, "")
    for _ in range(2):
        latest = await complete(queue, feed)
        await queue.look(latest, "")
    with refused(404):
        await queue.look(first, "")
    assert (await entries(queue, "results"), await entries(queue, "repeats")) == (1, 2)
    for job_id in (latest, second):
        assert (await queue.look(job_id, "")).outcome.reply == REPLY


async def test_repeats_make_way_in_order_of_delivery_not_of_expiry(open_ends):
    queue, feed = await open_ends(max_results=2, result_ttl_s=600)
    first, second = make_job(), make_job()
    for job in (first, second):
        await queue.asks.store(job, SHAPE, REPLY)
    await settle(queue, first.id, Told("x", REPLY))
    job_id = await complete(queue, feed)
    await queue.look(job_id, "")
    await settle(queue, second.id, Told("x", REPLY))
    assert (await queue.look(job_id, "")).outcome.reply == REPLY
    with refused(404):
        await queue.asks.shape(first.id, "")


async def test_unread_results_are_bounded_by_bytes(open_ends):
    queue, feed = await open_ends(max_result_bytes=100_000)
    job_id = await complete(queue, feed, {"gradient": np.ones(20_000)})
    with refused(429, "GRADMILL_MAX_RESULT_BYTES"):
        await queue.submit(make_job())
    assert (await queue.look(job_id, "")).outcome.reply["gradient"].sum() == 20_000
    await queue.submit(make_job())


@pytest.mark.parametrize("numbers", [3, 30_000])
async def test_the_first_answer_to_an_ask_wins(open_ends, numbers):
    queue, _ = await open_ends()
    job, body = make_job(), {"memo": np.arange(numbers)}
    await queue.asks.store(job, SHAPE, body)
    await queue.asks.store(job, SHAPE, body)
    assert await entries(queue, "asks") == 1
    assert np.array_equal((await body_of(queue, job.id, ""))["memo"], body["memo"])
    ask = await queue.asks.read(job.id, "")
    assert await queue.asks.told(job.id, "") is None
    for digest in ("first", "second"):
        assert await queue.asks.settle(ask, job, Told(digest, body)) == (digest == "first")
    told = await queue.asks.told(job.id, "")
    assert told.digest == "first"
    assert np.array_equal(told.reply["memo"], body["memo"])
    assert await queue.asks.shape(job.id, "") == SHAPE
    assert await entries(queue, "asks") == 0


async def test_open_asks_are_bounded_and_answered_ones_free_their_room(open_ends):
    queue, _ = await open_ends(max_asks=1, max_ask_bytes=10_000)
    job = make_job()
    with refused(413, "GRADMILL_MAX_ASK_BYTES"):
        await queue.asks.store(job, SHAPE, {"memo": np.ones(2000)})
    await queue.asks.store(job, SHAPE, REPLY)
    with refused(429, "open asks"):
        await queue.run(make_job({"logits": [0, 1]}, read=read_ask))
    with refused(429, "open asks"):
        await queue.asks.store(make_job(), SHAPE, REPLY)
    await settle(queue, job.id, Told("x", REPLY))
    await queue.asks.store(make_job(), SHAPE, REPLY)


async def test_stats_give_depth_and_age(open_ends):
    queue, feed = await open_ends()
    await queue.submit(make_job())
    await take_one(feed)
    assert (await queue.stats()).oldest_queued_s == 0
    await queue.submit(make_job())
    await asyncio.sleep(0.1)
    await queue.submit(make_job())
    stats = await queue.stats()
    assert (stats.queued, stats.running, stats.usage["queue"].entries) == (2, 1, 3)
    assert 0.09 < stats.oldest_queued_s < 20


async def test_long_jobs_queue_apart(open_ends):
    queue, feed = await open_ends()
    long = await queue.submit(make_job({**SMALL, "estimator": "rloo", "samples": 2**24}))
    short = await queue.submit(make_job())
    assert (await take_one(feed)).job.id == short.id
    assert (await take_one(feed, "long")).job.id == long.id
