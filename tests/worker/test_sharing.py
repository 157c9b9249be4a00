"""One key's load must leave a worker's threads, places and memory open to another key."""

import asyncio
import threading

import numpy as np
import pytest

from gradmill_protocol.validation import read_compare
from gradmill_queue.jobs import Outcome
from gradmill_worker.jobs.batching import Batcher
from gradmill_worker.jobs.executor import JobExecutor
from gradmill_worker.shares import Shares, bytes_of
from testbed.callbacks import CallbackServer
from testbed.jobs import SMALL, calling, eventually, make_job, reply_to

A, B = ({"owner": owner, "shared": True} for owner in ("aa", "bb"))
LONG = {**SMALL, "estimator": "rloo", "samples": 2**24}
MEDIUM = {**SMALL, "estimator": "rloo", "samples": 2**20}
BITS = {"logits": np.zeros((8, 200)).tolist(), "distribution": "bernoulli", "batched": True}


@pytest.fixture
def stuck():
    async def never(call):
        await asyncio.sleep(3600)

    with CallbackServer(never, record=False) as server:
        yield server


@pytest.fixture
def endless_turns(monkeypatch):
    """The table jobs of key A stay in their first turn until the test ends. Lists those begun."""
    begun, ended, run_order = [], threading.Event(), Batcher.run

    async def run(batcher, order):
        if order.handle.job.owner != "bb" and order.estimate.samples > 1000:
            begun.append(order.handle.job.id)
            await batcher.compute.run(order.handle, ended.wait)
        return await run_order(batcher, order)

    monkeypatch.setattr(Batcher, "run", run)
    yield begun
    ended.set()


async def counts(queue):
    await asyncio.sleep(0.1)
    stats = await queue.stats()
    return stats.running, stats.queued


@pytest.mark.parametrize("load", [MEDIUM, LONG], ids=["short", "long"])
async def test_no_key_waits_behind_anothers_turn(queue, endless_turns, load):
    for _ in range(12):
        await queue.submit(make_job(load, **A))
    await eventually(lambda: endless_turns)
    assert "gradient" in await reply_to(queue, load, **B)


async def test_long_jobs_leave_the_rest_to_other_workers_and_let_a_comparison_by(
    queue, endless_turns
):
    for _ in range(5):
        await queue.submit(make_job(LONG))
    await eventually(lambda: len(endless_turns) == 4)
    assert await counts(queue) == (4, 1)
    request = {**SMALL, "estimators": ["rloo"], "samples": 8, "repeats": 4}
    assert await reply_to(queue, request, read=read_compare)


async def test_slow_callbacks_take_half_of_the_places_and_none_from_other_work(
    start_worker, stuck, callback
):
    queue = await start_worker(max_worker_jobs=8)
    for _ in range(12):
        await queue.submit(make_job(calling(stuck.url), **A))
    await eventually(lambda: stuck.in_flight == 4)
    assert await counts(queue) == (4, 8)
    assert "gradient" in await reply_to(queue, calling(callback.url), **B)
    assert "gradient" in await reply_to(queue, SMALL, **A)


async def test_a_lone_key_may_fill_the_places_for_callbacks_and_still_compute(start_worker, stuck):
    queue = await start_worker(max_worker_jobs=4)
    for _ in range(6):
        await queue.submit(make_job(calling(stuck.url)))
    await eventually(lambda: stuck.in_flight == 4)
    assert await counts(queue) == (4, 2)
    assert "gradient" in await reply_to(queue, SMALL)


@pytest.mark.parametrize(("budget_in_jobs", "at_once"), [(6.5, 3), (0.5, 1)])
async def test_jobs_that_do_not_fit_in_memory_wait_in_the_queue(
    start_worker, stuck, callback, budget_in_jobs, at_once
):
    request = calling(stuck.url, request=BITS)
    needed = bytes_of(make_job(request))
    budget = int(budget_in_jobs * needed)
    queue = await start_worker(max_worker_bytes=budget)
    ids = [(await queue.submit(make_job(request, **A))).id for _ in range(6)]
    await eventually(lambda: stuck.in_flight >= at_once)
    assert await counts(queue) == (at_once, 6 - at_once)
    assert "gradient" in await reply_to(queue, calling(callback.url), **B)
    await queue.cancel(ids[0], "aa")
    await eventually(lambda: is_running(queue, ids[at_once]))


async def test_short_jobs_of_many_megabytes_wait_for_memory_too(start_worker, monkeypatch):
    request = {"logits": [0] * 1500, "distribution": "bernoulli", "estimator": "ram"}
    request |= {"reward": {"table": [[0, 1]] * 1500}, "samples": 1501}
    started, release = [], asyncio.Event()

    async def held(self, handle):
        started.append(handle.delivery.lane)
        await release.wait()
        return Outcome(reply={})

    monkeypatch.setattr(JobExecutor, "execute", held)
    queue = await start_worker(max_worker_bytes=5 * bytes_of(make_job(request)))
    replies = asyncio.gather(*(queue.run(make_job(request)) for _ in range(6)))
    await eventually(lambda: len(started) >= 2)
    await asyncio.sleep(0.05)
    assert started == ["short"] * 2
    release.set()
    assert len(await replies) == len(started) == 6


async def is_running(queue, job_id):
    return (await queue.look(job_id, "aa")).status == "running"


async def test_holders_come_to_equal_shares_and_a_cancelled_wait_costs_nothing():
    shares = Shares(12)

    async def hold(holder):
        async with shares.hold(holder):
            await asyncio.sleep(3600)

    tasks = {holder: [asyncio.create_task(hold(holder)) for _ in range(20)] for holder in "ab"}
    await asyncio.sleep(0)
    assert shares.held == {"a": 6, "b": 3}
    for task in tasks["a"][:8]:
        task.cancel()
    await asyncio.sleep(0.01)
    assert shares.held == {"a": 4, "b": 4}
    for task in (*tasks["a"], *tasks["b"]):
        task.cancel()
    await asyncio.sleep(0.01)
    assert (shares.free, shares.has_room("a")) == (12, True)


async def test_a_key_takes_half_of_the_connections_and_waiting_for_one_is_no_timeout(
    start_worker, stuck, callback, monkeypatch
):
    monkeypatch.setattr("gradmill_worker.jobs.callbacks.client.MAX_CONNECTIONS", 8)
    queue = await start_worker()
    many_calls = calling(stuck.url, request=BITS, concurrency=256, max_rows=1)
    job_id = (await queue.submit(make_job(many_calls, **A))).id
    await eventually(lambda: stuck.in_flight == 4)
    assert "gradient" in await reply_to(queue, calling(callback.url), **B)
    waiting = asyncio.create_task(reply_to(queue, calling(callback.url, timeout_s=1), **A))
    await asyncio.sleep(1.2)
    assert (stuck.most_in_flight, waiting.done()) == (4, False)
    await queue.cancel(job_id, "aa")
    assert "gradient" in await waiting
