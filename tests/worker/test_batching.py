"""Asks and tells that wait together: one computation, and otherwise as if each were alone."""

import asyncio
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from gradmill_engine import Devices, start_estimation
from gradmill_protocol.validation import read_ask
from gradmill_protocol.work.estimates import Tell
from gradmill_queue import Job
from gradmill_queue.jobs import Delivery
from gradmill_worker.jobs import batching
from gradmill_worker.jobs.batching import Batcher, Order
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.handle import JobHandle
from testbed.jobs import make_job, reply_to


def request_for(seed, **fields):
    logits = seed % 4 * np.random.default_rng(seed).normal(size=12)
    request = {"logits": logits.tolist(), "distribution": "bernoulli", "samples": 16, "seed": seed}
    return request | {"reward": {"deterministic": seed % 3 > 0}} | fields


def tell(queue, ask, scale=1.0, **fields):
    rewards = scale * np.sin(ask["samples"] @ np.arange(12.0))
    return queue.run(Job(work=Tell(ask["id"], rewards, None, 60), deadline_s=60, **fields))


@pytest.fixture
def batches(monkeypatch):
    """The seeds of each estimation, and whether it ran on the event loop."""
    seen = []

    def start(estimates, device, plan):
        on_loop = threading.current_thread() is threading.main_thread()
        seen.append(([estimate.seed for estimate in estimates], on_loop))
        return start_estimation(estimates, device, plan=plan)

    monkeypatch.setattr(batching, "start_estimation", start)
    return seen


async def test_a_step_is_the_same_among_other_callers_and_keys(any_queue, batches):
    options = [{}, {"estimator": "rloo"}, {"state": "new"}, {"diagnostics": "summary"}]
    requests = [request_for(seed, **options[seed // 12]) for seed in range(48)]
    keys = [{"owner": f"{seed % 5}a", "shared": True} for seed in range(48)]

    async def steps(some):
        asks = [reply_to(any_queue, requests[n], read=read_ask, **keys[n]) for n in some]
        asks = await asyncio.gather(*asks)
        told = [tell(any_queue, ask, **keys[n]) for n, ask in zip(some, asks, strict=True)]
        return list(zip(asks, await asyncio.gather(*told), strict=True))

    together = await steps(range(48))
    assert len(batches) < 2 * 48
    for number, (ask, told) in enumerate(together):
        ((own_ask, own),) = await steps([number])
        np.testing.assert_array_equal(ask["samples"], own_ask["samples"], strict=True)
        np.testing.assert_allclose(ask["weights"], own_ask["weights"], rtol=1e-9)
        # `auto` fits in float32.
        np.testing.assert_allclose(told.reply["gradient"], own.reply["gradient"], atol=1e-4)
        assert told.reply.keys() == own.reply.keys()
        for name in ("status", "evaluations"):
            assert told.reply["diagnostics"][name] == own.reply["diagnostics"][name]
        assert told.reply["diagnostics"].keys() == own.reply["diagnostics"].keys()


async def test_a_tell_that_the_engine_refuses_fails_alone_and_can_be_sent_again(queue, batches):
    requests = [request_for(seed, estimator="rloo", reward={}) for seed in range(4)]
    asks = await asyncio.gather(*(reply_to(queue, each, read=read_ask) for each in requests))
    scales = [1.0, 1e-300, 1.0, 1.0]
    outcomes = await asyncio.gather(*map(tell, [queue] * 4, asks, scales))
    assert [seeds for seeds, _ in batches[:2]] == [[0, 1, 2, 3]] * 2
    assert [outcome.error and outcome.error.status for outcome in outcomes] == [
        None,
        422,
        None,
        None,
    ]
    assert "gradient" in (await tell(queue, asks[1])).reply


@pytest.fixture
async def compute():
    with closing(Compute(Devices("cpu"))) as compute:
        yield compute


def order_for(seed, count=1, **fields):
    job = make_job(request_for(seed, estimator="rloo", reward={}), read=read_ask, **fields)
    return Order(job.work.estimate, job.price, JobHandle(Delivery(job, "short", count)))


async def test_a_redelivered_job_is_never_fused(compute, batches):
    orders = [order_for(seed, count) for seed, count in enumerate((1, 2, 1, 2))]
    await asyncio.gather(*map(Batcher(compute, True).run, orders))
    assert sorted(seeds for seeds, _ in batches) == [[0, 2], [1], [3]]


async def test_a_caller_that_hangs_up_leaves_its_batch_to_the_others(compute):
    batcher = Batcher(compute, True)
    first, *others = (asyncio.create_task(batcher.run(order_for(seed))) for seed in range(3))
    await asyncio.sleep(0)
    first.cancel()
    assert [len(each.asked) for each in await asyncio.gather(*others)] == [1, 1]


async def test_a_key_that_has_had_its_share_of_the_loop_is_batched_on_its_own_thread(
    compute, batches
):
    orders = [order_for(n, owner=owner, shared=True) for n, owner in enumerate("abac")]
    await compute.run(orders[0].handle, lambda: time.sleep(0.5), brief=True)
    await asyncio.gather(*map(Batcher(compute, True).run, orders))
    assert sorted(batches) == [([0, 2], False), ([1, 3], True)]


async def test_a_lone_caller_waits_for_no_timer(compute):
    batcher = Batcher(compute, True)
    await asyncio.gather(*(batcher.run(order_for(seed)) for seed in range(8)))
    lone = asyncio.create_task(batcher.run(order_for(8)))
    for _ in range(3):
        await asyncio.sleep(0)
    assert lone.done()
