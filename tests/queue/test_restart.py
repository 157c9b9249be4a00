"""What an embedded queue leaves on disk, and for whom."""

import asyncio
import gc
import os
import resource
import shutil
import stat
import time
import weakref
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from gradmill_queue import QueueSettings, open_queue
from gradmill_queue.jobs import Idempotency, Outcome, Told
from gradmill_queue.records import Append, Key, Put
from testbed.jobs import calling, eventually, make_job, refused
from tests.queue.test_contract import REPLY, SHAPE, body_of, complete, settle, take_one
from tests.queue.test_records import FAILURE, STUDY, key_of

SECRET = "a-token-for-the-reward-server"


@asynccontextmanager
async def server(folder, address="a", **settings):
    async with (
        open_queue(QueueSettings(data_dir=folder, **settings), address) as queue,
        queue.feed() as feed,
    ):
        yield queue, feed


def crash_image(folder):
    """What a SIGKILL would leave at this moment."""
    return shutil.copytree(folder, folder.with_name(folder.name + "+"), dirs_exist_ok=True)


def on_disk(folder, text):
    return any(text.encode() in file.read_bytes() for file in folder.iterdir())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


async def test_jobs_results_asks_and_keys_outlive_their_server(folder):
    job, key = make_job(), Idempotency("k", "d")
    async with server(folder) as (queue, feed):
        done = await complete(queue, feed)
        await queue.submit(job, key)
        await take_one(feed)
        await feed.asks.store(job, SHAPE, REPLY)
    async with server(folder, "b") as (other, _):
        assert (await other.jobs("", 9)).items == (await other.asks.list("", 9)).items == []
    async with server(folder) as (queue, feed):
        assert queue.durable
        assert (await queue.look(done, "")).outcome.reply == REPLY
        assert (await queue.submit(make_job(), key)).id == job.id
        assert await body_of(feed, job.id, "") == REPLY
        assert (await take_one(feed)).count == 1


async def test_a_job_and_its_answers_are_on_disk_once_acknowledged(folder):
    job = make_job()
    async with server(folder) as (queue, feed):
        await queue.submit(job)
        await take_one(feed)
        for answer in (b"1", b"2"):
            await feed.records.append(key_of(job), Append(answer))
        image = crash_image(folder)
    async with server(image) as (_, feed):
        assert (await take_one(feed)).count == 2
        assert (await feed.records.get(key_of(job), entries_from=0)).entries == [b"1", b"2"]


async def test_a_partial_tell_and_a_later_round_are_on_disk_once_acknowledged(folder):
    told, later_round = make_job(), make_job()
    async with server(folder) as (_, feed):
        await feed.asks.store(told, SHAPE, REPLY)
        await feed.asks.append(await feed.asks.read(told.id, ""), "", b"rows")
        await feed.asks.store(later_round, SHAPE, REPLY, durable=True)
        image = crash_image(folder)
    async with server(image) as (queue, _):
        assert (await queue.asks.read(told.id, "", entries_from=0)).entries == [b"rows"]
        assert (await queue.asks.read(later_round.id, "")).quota == "asks"


async def test_a_huge_answer_is_on_disk_whole(folder):
    job, answer = make_job(), bytes(range(256)) * 2**17
    async with server(folder) as (queue, feed):
        await queue.submit(job)
        await feed.records.append(key_of(job), Append(answer))
    async with server(folder) as (_, feed):
        assert (await feed.records.get(key_of(job), entries_from=0)).entries == [answer]


async def test_writes_leave_no_dead_references_behind(folder):
    def dead_references():
        return sum(type(each) is weakref.ref and each() is None for each in gc.get_objects())

    job = make_job()
    async with server(folder) as (queue, feed):
        await queue.submit(job)
        before = dead_references()
        for _ in range(600):
            await feed.records.append(key_of(job), Append(b"1"))
        # sqlite3 drops its references to cursors once in 200.
        assert dead_references() - before < 300


async def crashed_twice(folder, *jobs):
    for _ in range(2):
        async with server(folder) as (queue, feed):
            for job in jobs:
                await queue.submit(job, Idempotency(job.id, "d"))
                await take_one(feed)
                # A repeated submission waits until the job is on disk as it stands.
                await queue.submit(job, Idempotency(job.id, "d"))
            folder = crash_image(folder)
    return folder


async def test_a_job_that_keeps_killing_its_server_fails_alone(folder):
    folder = await crashed_twice(folder, culprit := make_job(), neighbour := make_job())
    async with server(folder) as (queue, feed):
        assert await feed.take("short", 9, wait=False) == []
        (last_try,) = await feed.reclaim(9)
        assert (last_try.job.id, last_try.count) == (culprit.id, 3)
        assert await feed.reclaim(9) == []
        folder = crash_image(folder)
    async with server(folder) as (queue, feed):
        assert (await queue.look(culprit.id, "")).outcome.error.code == "too_many_deliveries"
        (last_try,) = await feed.reclaim(9)
        await feed.finish(last_try, Outcome(reply=REPLY))
        assert (await queue.look(neighbour.id, "")).status == "succeeded"


async def test_a_job_fails_only_for_a_crash_that_came_while_it_ran_alone(folder):
    first, second, newcomer = make_job(), make_job(), make_job()
    folder = await crashed_twice(folder, first, second)
    async with server(folder) as (queue, feed):
        await queue.submit(newcomer)
        (last_try,) = await feed.reclaim(9)
        assert await feed.take("short", 9, wait=False) == []
        await feed.finish(last_try, Outcome(reply=REPLY))
        assert (await take_one(feed)).job.id == newcomer.id
        assert [(each.job.id, each.count) for each in await feed.reclaim(9)] == [(second.id, 3)]
        folder = crash_image(folder)
    async with server(folder, lease_s=2) as (queue, feed):
        assert [(each.job.id, each.count) for each in await feed.reclaim(9)] == [(second.id, 3)]
        assert await feed.take("short", 9, wait=False) == []
        # A slow callback does not hold up the server for longer than a lease.
        assert (await eventually(lambda: feed.take("short", 9)))[0].job.id == newcomer.id
        folder = crash_image(folder)
    async with server(folder) as (queue, feed):
        assert (await queue.look(second.id, "")).outcome.error.code == "too_many_deliveries"


async def test_a_job_that_gets_answers_between_crashes_goes_on(folder):
    job = make_job()
    for _ in range(5):
        async with server(folder) as (queue, feed):
            await queue.submit(job)
            await take_one(feed)
            await feed.records.append(key_of(job), Append(b"answer"))
            folder = crash_image(folder)
    async with server(folder) as (queue, feed):
        await feed.finish(await take_one(feed), Outcome(reply=REPLY))
        assert (await queue.look(job.id, "")).status == "succeeded"


async def tell(feed, reply=REPLY):
    await feed.asks.store(job := make_job(), SHAPE, REPLY)
    await settle(feed, job.id, Told("x", reply))
    return job.id


async def test_the_reply_to_a_tell_is_on_disk_once_it_is_sent(folder):
    async with server(folder) as (_, feed):
        await feed.asks.store(slow := make_job(), SHAPE, REPLY, durable=True)
        await settle(feed, slow.id, Told("x", REPLY))
        deleted, *told = [await tell(feed) for _ in range(100)]
        await feed.asks.delete(deleted, "")
        image = crash_image(folder)
    for _ in range(2):
        async with server(image) as (queue, feed):
            for ask_id in (slow.id, *told):
                assert await feed.asks.told(ask_id, "") == Told("x", REPLY)
            assert (await queue.asks.list("", 9)).items == []
            with refused(404):
                await feed.asks.read(deleted, "")


async def test_a_long_loop_leaves_only_its_newest_replies_on_disk(folder):
    large = {"gradient": "0" * 2**20}
    async with server(folder) as (_, feed):
        told = [await tell(feed, large) for _ in range(70)]
    assert sum(file.stat().st_size for file in folder.iterdir()) < 34 * 2**20
    async with server(folder) as (_, feed):
        assert (await feed.asks.told(told[-16], "")).reply == large


@pytest.mark.parametrize("ending", [b"", bytes(9), bytes(99)], ids=["cut", "zeroed", "padded"])
async def test_a_reply_that_was_half_written_is_left_out_and_hides_no_other(folder, ending):
    async with server(folder) as (_, feed):
        first, torn = await tell(feed), await tell(feed)
    (file,) = folder.glob("*.replies")
    file.write_bytes(file.read_bytes()[:-9] + ending)
    async with server(folder) as (_, feed):
        last = await tell(feed)
    async with server(folder) as (_, feed):
        for ask_id in (first, last):
            assert await feed.asks.told(ask_id, "") == Told("x", REPLY)
        with refused(404):
            await feed.asks.read(torn, "")


async def test_a_stored_log_of_replies_opens(folder):
    fixtures = Path(__file__).parents[1] / "fixtures"
    folder.mkdir()
    shutil.copy(fixtures / "replies.v1.bin", folder / "server-a.replies")
    async with server(folder) as (queue, _):
        ask = await queue.records.get(Key("ask", "", "a" * 24))
    assert (ask.quota, ask.body) == ("repeats", (fixtures / "told.v1.bin").read_bytes())


async def test_a_job_stays_cancelled_after_a_crash(folder):
    async with server(folder) as (queue, _):
        job_id = (await queue.submit(make_job())).id
        await queue.cancel(job_id, "")
        image = crash_image(folder)
    async with server(image) as (queue, _):
        assert (await queue.look(job_id, "")).status == "cancelled"


@contextmanager
def full_disk():
    """No file of this process can be written, so its log is held back too."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with capture_logs():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def test_a_start_on_a_full_disk_gives_503_until_all_is_back(folder, exits):
    job, key = make_job(), Idempotency("k", "d")
    async with server(folder) as (queue, feed):
        await queue.submit(job, key)
        await feed.asks.store(job, SHAPE, REPLY)
    with full_disk():
        queue, feed = await exits.enter_async_context(server(folder))
        for call in (
            queue.look(job.id, ""),
            queue.jobs("", 9),
            queue.asks.shape(job.id, ""),
            queue.submit(make_job(), key),
        ):
            with refused(503, "GRADMILL_DATA_DIR"):
                await call
        meanwhile = (await queue.submit(make_job())).id
        assert not queue.durable
    await eventually(lambda: queue.durable)
    assert await queue.asks.shape(job.id, "") == SHAPE
    assert (await queue.submit(make_job(), key)).id == job.id
    assert {each.job.id for each in await feed.take("short", 9)} == {job.id, meanwhile}
    await eventually(lambda: on_disk(folder, meanwhile))


async def test_a_partial_tell_is_not_acknowledged_while_the_disk_is_full(folder):
    async with server(folder) as (queue, feed):
        await feed.asks.store(job := make_job(), SHAPE, REPLY)
        ask = await feed.asks.read(job.id, "")
        with full_disk():
            for _ in range(3):
                with refused(503, "GRADMILL_DATA_DIR"):
                    await feed.records.append(Key("ask", "", ask.id), Append(b"rows"))
            with refused(503):
                await feed.asks.read(job.id, "", entries_from=0)
        assert (await feed.asks.read(job.id, "", entries_from=0)).entries == [b"rows"]
        image = crash_image(folder)
    async with server(image) as (queue, _):
        assert (await queue.asks.read(job.id, "")).count == 1


@pytest.mark.parametrize("until", ["success", "expiry"])
async def test_a_callbacks_headers_last_as_long_as_it_can_be_resumed(folder, until):
    job = make_job(calling("http://reward.test", headers={"Authorization": SECRET}))
    async with server(folder, result_ttl_s=60 if until == "success" else 0.7) as (queue, feed):
        await queue.submit(job)
        await feed.finish(await take_one(feed, "short_calls"), FAILURE)
        assert on_disk(folder, SECRET)
        if until == "success":
            await queue.resume(job.id, "")
            await feed.finish(await take_one(feed, "short_calls"), Outcome(reply=REPLY))
        await eventually(lambda: not on_disk(folder, SECRET))


async def test_what_expired_at_an_unused_address_is_erased(folder):
    async with server(folder, "old", ask_ttl_s=0.3) as (_, feed):
        await feed.asks.store(make_job(), SHAPE, {"text": SECRET})
    await asyncio.sleep(0.3)
    (file,) = folder.iterdir()
    os.utime(file, (0, time.time() - 7200))
    async with server(folder):
        assert not file.exists()


async def test_servers_share_studies_in_files_that_only_their_user_can_read(folder):
    async with server(folder) as (first, _), server(folder, "b") as (second, _):
        await first.records.put(STUDY, Put("studies", b""))
        await asyncio.gather(
            *(end.records.append(STUDY, Append(b"row")) for end in (first, second) * 10)
        )
        assert (await second.records.get(STUDY, entries_from=0)).entries == [b"row"] * 20
        assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


async def test_machines_that_share_a_home_folder_share_only_studies(tmp_path, monkeypatch):
    monkeypatch.delenv("GRADMILL_DATA_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    def server_on(machine):
        monkeypatch.setattr("socket.gethostname", lambda: machine)
        return open_queue(QueueSettings(), "a")

    # As a release that knew nothing of machines left it.
    async with server(tmp_path / "gradmill") as (queue, _):
        earlier = (await queue.submit(make_job())).id
    async with server_on("one") as one, server_on("two") as two:
        later = (await two.submit(make_job())).id
        assert one.durable and two.durable
        await one.records.put(STUDY, Put("studies", b"head"))
        assert (await two.records.get(STUDY)).head == b"head"
        assert not list(tmp_path.rglob("*-shm")) and not list(tmp_path.rglob("studies.*-wal"))
    for machine, job_id in [("two", later), ("one", earlier)]:
        async with server_on(machine) as queue:
            assert [view.id for view in (await queue.jobs("", 9)).items] == [job_id]


async def test_without_a_usable_folder_jobs_run_and_are_not_called_durable(tmp_path):
    (tmp_path / "file").touch()
    async with server(tmp_path / "file") as (queue, feed):
        assert not queue.durable
        assert (await queue.look(await complete(queue, feed), "")).outcome.reply == REPLY
        with refused(503, "GRADMILL_DATA_DIR"):
            await queue.records.put(STUDY, Put("studies", b""))
