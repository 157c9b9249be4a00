"""Records that a release has written must still open, and later ones must be left alone."""

import asyncio
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from redis import Redis

from gradmill_engine import estimate_from_tables
from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.work.kinds import FindBest, Suggest
from gradmill_queue import Job, formats
from gradmill_queue.jobs import Outcome, Told
from gradmill_worker.jobs.asks import StoredAsk
from testbed.jobs import eventually, make_job, refused
from tests.queue.test_contract import REPLY, body_of, take_one
from tests.support.engine import reply_from

CPU = torch.device("cpu")
EXACT = pytest.approx([-0.208845, -0.061219, 0.270064], abs=1e-6)
# What the stored ask drew, and RLOO's gradient when each sample earns itself plus one.
SAMPLES = np.array([0, 1, 0, 2, 2, 2, 0, 2])
FROM_SAMPLES = pytest.approx(np.bincount(SAMPLES, SAMPLES - SAMPLES.mean()) / 7)


def fixture(name, version=1):
    return (Path(__file__).parents[1] / "fixtures" / f"{name}.v{version}.bin").read_bytes()


def from_the_future(record):
    return b"\x63" + record[1:]


def test_a_stored_job_runs():
    job = formats.unpack(fixture("job"), Job)
    assert (job.owner, job.request_id, job.work.seed) == ("ab", "r1", 7)
    assert estimate_from_tables([job.work], CPU)[0]["gradient"] == EXACT


def test_stored_tells_and_jobs_on_a_study_open():
    records = msgspec.msgpack.decode(fixture("jobs", version=2))
    work = {kind: formats.unpack(record, Job).work for kind, record in records.items()}
    study = ("tuning", "0123456789abcdef", 12, 5, 0, 60.0)
    assert work["suggest"] == Suggest(*study, count=3, seed=7, remaining=None)
    assert work["best"] == FindBest(*study)
    assert (work["tell"].rows.tolist(), work["tell"].rewards.tolist()) == ([0, 3], [1, 2.5])


def test_a_stored_result_opens():
    outcome = formats.unpack_outcome(fixture("result"))
    assert (outcome.reply["gradient"], outcome.timings.compute) == (EXACT, 2)


def test_a_stored_ask_can_be_told():
    ask = formats.unpack(fixture("ask"), StoredAsk)
    reply = reply_from(ask.estimate, [(ask.questions[0], SAMPLES + 1.0)], ask.plan)
    assert reply["gradient"] == FROM_SAMPLES


def test_the_stored_answer_to_an_ask_opens():
    assert formats.unpack(fixture("told"), Told).reply["gradient"] == FROM_SAMPLES


@pytest.fixture
async def ends(open_redis, exits):
    queue = await open_redis(lease_s=1)
    feed = await exits.enter_async_context(queue.feed())
    await feed.renew()
    return queue, feed


async def submit_as(record, send, monkeypatch):
    pack = formats.pack
    monkeypatch.setattr(formats, "pack", lambda v: record if isinstance(v, Job) else pack(v))
    return await send(make_job())


async def test_a_later_job_waits_for_a_worker_that_can_read_it(ends, monkeypatch):
    queue, feed = ends
    view = await submit_as(from_the_future(fixture("job")), queue.submit, monkeypatch)
    assert await feed.take("short", 1) == []

    monkeypatch.setattr(Job, "upgrades", (dict,) * (0x63 - 1), raising=False)

    async def reclaim():
        await feed.renew()
        return await feed.reclaim(1)

    (delivery,) = await eventually(reclaim)
    assert (delivery.count, delivery.job.work.seed) == (1, 7)
    assert (await queue.look(view.id, "")).status == "running"


@pytest.mark.parametrize(
    ("record", "code"),
    [(from_the_future(fixture("job")), "unknown_format"), (fixture("job")[:-9], "damaged_record")],
    ids=["later", "damaged"],
)
async def test_a_waiter_is_told_that_its_job_is_unreadable(ends, monkeypatch, record, code):
    queue, feed = ends
    waiting = asyncio.create_task(submit_as(record, queue.run, monkeypatch))
    while not waiting.done():
        assert await feed.take("short", 1) == []
    assert waiting.result().error.code == code


async def test_a_later_result_or_ask_is_refused_and_kept(ends, open_redis, redis_server):
    queue, feed = ends
    job = make_job()
    await queue.submit(job)
    await feed.finish(await take_one(feed), Outcome(reply=REPLY))
    await queue.asks.store(job, Expected(8, None), REPLY)
    with Redis.from_url(redis_server.url) as client:
        for kind, name, read in [
            ("job", "result", lambda: queue.look(job.id, "")),
            ("ask", "ask", lambda: body_of(queue, job.id, "", StoredAsk)),
        ]:
            key, record = f"{open_redis.prefix}:{kind}:{job.id}", from_the_future(fixture(name))
            client.hset(key, "body", record)
            with refused(503, "format 99"):
                await read()
            assert client.hget(key, "body") == record
    assert (await queue.stats()).usage["results"].entries == 1
