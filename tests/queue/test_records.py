"""What both record stores promise, and what the queue builds on them: lists and resuming."""

import asyncio

import pytest

from gradmill_protocol.wire.errors import CallbackFailed
from gradmill_queue.jobs import Idempotency, Outcome, Told, new_id
from gradmill_queue.records import ABSENT, NEVER, Append, Key, Put
from testbed.jobs import calling, eventually, make_job, refused
from tests.queue.test_contract import (
    REPLY,
    SHAPE,
    complete,
    entries,
    is_empty,
    job_of,
    settle,
    take_one,
)

STUDY = Key("study", "aa", "a name: é */%20\n")
FAILURE = Outcome(error=CallbackFailed("Row 3 is null."))


def key_of(job):
    return Key("job", job.owner, job.id)


@pytest.fixture(params=["ask", "study"])
def kind(request):
    """A key and its quota. An embedded server keeps these two kinds in different places."""
    return (STUDY, "studies") if request.param == "study" else (Key("ask", "aa", new_id()), "asks")


@pytest.mark.parametrize("body", [b"body", bytes(range(256)) * 1000], ids=["small", "large"])
async def test_a_put_happens_only_at_the_version_given(open_ends, kind, body):
    (key, quota), records = kind, (await open_ends())[0].records
    assert await records.put(key, Put(quota, b"x", if_version="1")) is None
    assert await records.put(key, Put(quota, b"head", body, if_version=ABSENT)) == NEVER
    first = await records.get(key)
    assert await records.put(key, Put(quota, b"x", body, if_version=ABSENT)) is None
    await records.append(key, Append(b"entry"))
    found = await records.get(key)
    assert (found.head, found.body, found.count, found.expires_at) == (b"head", body, 1, NEVER)

    assert await records.put(key, Put(quota, b"new", if_version=first.version))
    second = await records.get(key)
    assert (second.created_at, second.count) == (first.created_at, 0)
    assert await records.append(key, Append(b"entry", if_version=first.version)) is None
    assert await records.get(key._replace(owner="bb")) is None
    assert not await records.delete(key._replace(owner="bb"))
    assert [await records.delete(key), await records.delete(key)] == [True, False]
    assert await records.append(key, Append(b"entry")) is None


async def test_rival_appends_each_see_all_that_came_before(open_ends, kind):
    (key, quota), (queue, _) = kind, await open_ends()
    await queue.records.put(key, Put(quota, b""))

    async def count_on(records):
        while True:
            count = (await records.get(key)).count
            if await records.append(key, Append(b"%d" % count, if_count=count)):
                return

    await asyncio.gather(*(count_on(queue.records) for _ in range(12)))
    assert (await queue.records.get(key, entries_from=9)).entries == [b"9", b"10", b"11"]
    assert (await queue.stats()).usage[quota].bytes == 14


async def test_studies_are_bounded_for_each_key_and_never_evicted(open_ends):
    queue, _ = await open_ends(max_study_bytes=1000, max_studies=3)
    records, other = queue.records, STUDY._replace(owner="bb")
    await records.put(STUDY, Put("studies", b"", shared=True))
    assert await records.append(STUDY, Append(bytes(500))) == 1
    with refused(429, "This API key"):
        await records.append(STUDY, Append(b"x"))
    with refused(429, "GRADMILL_MAX_STUDIES"):
        await records.put(STUDY._replace(id="2"), Put("studies", b"", shared=True))
    await records.put(other, Put("studies", bytes(100), shared=True))
    with refused(413, "GRADMILL_MAX_STUDY_BYTES"):
        await records.append(other, Append(bytes(1001)))
    assert (await records.get(STUDY, entries_from=0)).entries == [bytes(500)]


async def test_a_study_passes_whole_to_another_key(open_ends):
    queue, _ = await open_ends()
    records = queue.records
    for owner in ("aa", "cc"):
        await records.put(STUDY._replace(owner=owner), Put("studies", owner.encode()))
    await records.append(STUDY, Append(b"row"))
    moves = [await records.transfer(STUDY, owner) for owner in ("aa", "cc", "bb", "dd")]
    assert moves == [False, False, True, False]
    moved = await records.get(STUDY._replace(owner="bb"), entries_from=0)
    assert (moved.head, moved.entries) == (b"aa", [b"row"])
    names = [[r.id for r in (await records.list("study", o, 5)).items] for o in ("aa", "bb")]
    assert names == [[], [STUDY.id]]
    assert await entries(queue, "studies") == 2


async def test_a_record_with_a_time_to_live_expires(open_ends, kind):
    (key, quota), records = kind, (await open_ends())[0].records
    await records.put(key, Put(quota, b"", ttl_s=0.05))
    await asyncio.sleep(0.1)
    assert await records.get(key) is None
    assert (await records.list(key.kind, key.owner, 5)).items == []
    assert await records.put(key, Put(quota, b"", if_version=ABSENT))


async def test_a_partial_tell_renews_its_ask(open_ends):
    queue, _ = await open_ends(ask_ttl_s=2)
    told, idle = make_job(), make_job()
    first_expiry = await queue.asks.store(told, SHAPE, REPLY)
    await queue.asks.store(idle, SHAPE, REPLY)
    while await queue.records.get(Key("ask", "", idle.id)):
        assert await queue.asks.append(await queue.asks.read(told.id, ""), "", b"rows")
        await asyncio.sleep(0.2)
    assert await entries(queue, "asks") == 1
    ask = await queue.asks.read(told.id, "", entries_from=0)
    assert ask.expires_at > first_expiry
    assert ask.entries == [b"rows"] * ask.count


async def pages(fetch):
    found, before = [], None
    while not found or before is not None:
        items, before = await fetch("", 2, before)
        found.append([item["id"] if isinstance(item, dict) else item.id for item in items])
    return found


async def test_open_asks_are_listed_newest_first_and_can_be_deleted(open_ends):
    queue, _ = await open_ends()
    jobs = [make_job() for _ in range(6)]
    for job in (*jobs, make_job(owner="bb")):
        await queue.asks.store(job, SHAPE, REPLY)
    ids = [job.id for job in jobs]
    await settle(queue, ids[1], Told("x", REPLY))
    await queue.asks.delete(ids[3], "")
    assert await pages(queue.asks.list) == [[ids[5], ids[4]], [ids[2], ids[0]]]
    assert (await queue.asks.list("", 1)).items[0]["rows"] == SHAPE.rows
    for ask_id, owner in [(ids[3], ""), (ids[0], "bb")]:
        with refused(404):
            await queue.asks.delete(ask_id, owner)
    assert await entries(queue, "asks") == 5


async def test_background_jobs_are_listed_newest_first_and_stay_unread(open_ends):
    queue, feed = await open_ends()
    done = await complete(queue, feed)
    running, queued = [(await queue.submit(make_job())).id for _ in range(2)]
    await take_one(feed)
    waiting = asyncio.create_task(queue.run(make_job()))
    await eventually(lambda: is_full(queue, 3))
    assert await pages(queue.jobs) == [[queued, running], [done]]
    statuses = [view.status for view in (await queue.jobs("", 9)).items]
    assert statuses == ["queued", "running", "succeeded"]
    assert await entries(queue, "results") == 1
    waiting.cancel()


async def is_full(queue, jobs):
    return await entries(queue, "queue") == jobs


@pytest.mark.parametrize("megabytes", [0.001, 0.5])
@pytest.mark.parametrize("ending", ["failed", "cancelled"])
async def test_a_job_resumes_with_its_answers_and_drops_them_at_last(open_ends, ending, megabytes):
    queue, feed = await open_ends()
    job, key = job_of(megabytes), Idempotency("k", "d")
    await queue.submit(job, key)
    delivery = await take_one(feed)
    await queue.records.append(key_of(job), Append(b"paid"))
    await (feed.finish(delivery, FAILURE) if ending == "failed" else queue.cancel(job.id, ""))
    await feed.renew()
    assert (await queue.look(job.id, "")).status == ending
    with refused(404):
        await queue.resume(job.id, "bb")

    views = await asyncio.gather(*(queue.resume(job.id, "") for _ in range(3)))
    assert {(view.id, view.status) for view in views} == {(job.id, "queued")}
    delivery = await take_one(feed)
    assert (delivery.count, delivery.job.work.seed) == (1, job.work.seed)
    assert await feed.take("short", 8, wait=False) == []
    assert (await queue.records.get(key_of(job), entries_from=0)).entries == [b"paid"]
    await feed.finish(delivery, Outcome(reply=REPLY))
    assert (await queue.submit(make_job(), key)).outcome.reply == REPLY
    assert (await queue.records.get(key_of(job))).count == 0
    assert (await queue.stats()).usage["results"].bytes < 200
    with refused(409, "succeeded"):
        await queue.resume(job.id, "")


async def test_a_job_resumed_before_its_worker_stopped_starts_afresh(open_ends):
    queue, feed = await open_ends()
    job_id = (await queue.submit(make_job())).id
    old = await take_one(feed)
    await queue.cancel(job_id, "")
    await queue.resume(job_id, "")
    new = await take_one(feed)
    await feed.finish(old, FAILURE)
    assert not await feed.renew()
    await feed.finish(new, Outcome(reply=REPLY))
    assert (await queue.look(job_id, "")).outcome.reply == REPLY


@pytest.mark.parametrize("answered", [True, False])
@pytest.mark.parametrize("status", [502, 504])
async def test_a_waiting_request_is_kept_only_if_it_got_answers(open_ends, status, answered):
    queue, feed = await open_ends()
    job = make_job(calling("http://reward.test"), deadline_s=2 if status == 504 else 60)
    waiting = asyncio.create_task(queue.run(job))
    delivery = await take_one(feed, "short_calls")
    if answered:
        await queue.records.append(key_of(job), Append(b"paid"))
    if status == 502:
        await feed.finish(delivery, FAILURE)
    outcome = await waiting
    assert (outcome.error.status, outcome.resumable) == (status, answered)
    await feed.renew()
    if answered:
        assert (await queue.look(job.id, "")).outcome.error.status == status
        await queue.resume(job.id, "")
        assert (await take_one(feed, "short_calls")).job.background
    else:
        assert await is_empty(queue)


async def test_a_waiting_request_that_loses_its_worker_can_be_resumed(open_redis):
    queue, workers_queue = await open_redis(lease_s=1), await open_redis(lease_s=1)
    job = make_job(calling("http://reward.test"))
    async with workers_queue.feed() as feed:
        await feed.renew()
        waiting = asyncio.create_task(queue.run(job))
        await take_one(feed, "short_calls")
        await queue.records.append(key_of(job), Append(b"paid"))
    outcome = await waiting
    assert (outcome.error.code, outcome.resumable) == ("no_worker", True)
    assert (await queue.resume(job.id, "")).status == "queued"


async def test_a_busy_key_evicts_only_its_own_repeats(open_ends):
    queue, feed = await open_ends(max_results=8)
    jobs = {}
    for owner in ["bb", *["aa"] * 12]:
        jobs.setdefault(owner, job_id := await complete(queue, feed, owner=owner, shared=True))
        await queue.look(job_id, owner)
    assert (await queue.look(jobs["bb"], "bb")).outcome.reply == REPLY
    with refused(404):
        await queue.look(jobs["aa"], "aa")


async def test_repeats_do_not_evict_a_job_that_can_be_resumed(open_ends):
    queue, feed = await open_ends(max_results=2)
    failed = (await queue.submit(make_job())).id
    await queue.cancel(failed, "")
    for _ in range(3):
        await queue.look(await complete(queue, feed), "")
    assert (await queue.resume(failed, "")).status == "queued"


async def test_one_keys_backlog_does_not_stand_before_anothers(open_ends):
    queue, feed = await open_ends()
    for owner in [*["aa"] * 20, *["bb"] * 3]:
        await queue.submit(make_job(owner=owner, shared=True))
    await feed.renew()
    owners = [d.job.owner for _ in range(2) for d in await feed.take("short", 1, wait=False)]
    assert "bb" in owners
    owners += [d.job.owner for d in await feed.take("short", 64, skip=["aa"])]
    assert (owners.count("bb"), (await queue.stats()).queued) == (3, 23 - len(owners))
    assert owners.count("aa") <= 3
