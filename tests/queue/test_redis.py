"""What only the Redis queue does: leases, other processes, and Redis's own settings and faults."""

import asyncio
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest
from redis import Redis

from gradmill_protocol.wire.answers import Expected
from gradmill_queue import QueueSettings, open_queue
from gradmill_queue.jobs import Idempotency, Outcome, Told
from gradmill_queue.records import Append
from gradmill_queue.redis.client import Client
from gradmill_queue.refusals import UnfitRedis
from testbed.jobs import eventually, make_job, refused
from testbed.processes import RedisServer, free_port
from tests.queue.test_contract import REPLY, SHAPE, complete, job_of, settle, take_one
from tests.queue.test_records import FAILURE, key_of


@pytest.fixture
def new_feed(exits, open_redis):
    async def join():
        feed = await exits.enter_async_context((await open_redis(lease_s=1)).feed())
        await feed.renew()
        return feed

    return join


@pytest.fixture
def open_both(exits):
    async def open_on(url, **settings):
        queue = await exits.enter_async_context(
            open_queue(QueueSettings(redis_url=url, **settings))
        )
        return queue, await exits.enter_async_context(queue.feed())

    return open_on


def reclaimed(feed):
    async def attempt():
        await feed.renew()
        return await feed.reclaim(10)

    return eventually(attempt)


async def test_a_renewed_lease_holds_and_a_silent_one_passes_on(open_redis, new_feed):
    queue, first, second = await open_redis(lease_s=1), await new_feed(), await new_feed()
    job = make_job()
    waiting = asyncio.create_task(queue.run(job))
    await take_one(first)
    for _ in range(15):
        await asyncio.sleep(0.1)
        assert (await first.renew(), await second.reclaim(10)) == ([], [])
    (delivery,) = await reclaimed(second)
    assert (delivery.job.id, delivery.count) == (job.id, 2)
    assert await first.renew() == [job.id]
    await second.finish(delivery, Outcome(reply=REPLY))
    assert (await waiting).reply == REPLY


@pytest.mark.parametrize("keys", [{}, {"owner": "aa", "shared": True}], ids=["no keys", "keys"])
async def test_a_large_fit_waits_a_while_for_a_worker_with_a_gpu(open_redis, exits, keys):
    queue = await open_redis()
    cpu, gpu = [await exits.enter_async_context((await open_redis()).feed()) for _ in range(2)]
    batch = {"logits": [[[0] * 10] * 20] * 64, "batched": True, "samples": 256}
    batch["reward"] = {"url": "https://example.com/reward"}

    async def taken_by(feed, submitted=None):
        if submitted:
            await queue.submit(make_job(submitted, **keys))
        await feed.renew(has_gpu=feed is gpu)
        return len(await feed.take("long_calls", 8, wait=False))

    assert await taken_by(cpu, batch) == 1
    assert await taken_by(gpu) == 0
    assert await taken_by(cpu, batch | {"estimator": "rloo", "samples": 2**14}) == 1
    assert (await taken_by(cpu, batch), await taken_by(gpu)) == (0, 1)
    # This time the worker with the GPU is busy.
    assert await taken_by(cpu, batch) == 0
    assert await eventually(lambda: taken_by(cpu)) == 1


async def test_an_answer_makes_a_jobs_deliveries_count_from_one_again(open_redis, new_feed):
    queue, first, second = await open_redis(lease_s=1), await new_feed(), await new_feed()
    await queue.submit(job := make_job())
    await take_one(first)
    assert (await reclaimed(second))[0].count == 2
    await queue.records.append(key_of(job), Append(b"answer"))
    assert (await reclaimed(await new_feed()))[0].count == 2


async def test_a_waiter_gets_503_when_the_last_worker_stays_away(open_redis, new_feed):
    queue, feed = await open_redis(lease_s=1), await new_feed()
    waiting = asyncio.create_task(queue.run(make_job()))
    await take_one(feed)
    assert (await waiting).error.code == "no_worker"
    assert (await queue.stats()).usage["queue"].entries == 0


async def test_every_key_expires_but_the_job_streams(open_redis, new_feed, redis_server):
    queue, feed = await open_redis(), await new_feed()
    large = {"gradient": np.zeros(20_000)}
    job = job_of(0.2)
    await queue.submit(job, Idempotency("k", "d"))
    await queue.look(job.id, "", wait_s=0.01)
    await queue.asks.store(job, Expected(1, None), large)
    await queue.submit(job_of(0.2))
    await feed.finish(await take_one(feed), Outcome(reply=large))
    with Redis.from_url(redis_server.url) as client:
        lives = {
            key.decode(): client.ttl(key) for key in client.scan_iter(f"{open_redis.prefix}:*")
        }
    assert {key.partition(":")[2] for key in lives if lives[key] == -1} == {
        "jobs:short",
        "jobs:long",
        "jobs:short_calls",
        "jobs:long_calls",
    }
    # A result, an ask and the second job's payload, each outliving the job's deadline.
    assert [life > 3600 for key, life in lives.items() if ":blob:" in key] == [True] * 3


async def test_a_job_whose_upload_expired_is_not_accepted(open_redis, monkeypatch):
    queue, command = await open_redis(), Client.command

    async def lose_chunks(client, *words, **options):
        answer = await command(client, *words, **options)
        if words[0] == "SET":
            assert await command(client, "DEL", words[1]) == 1
        return answer

    monkeypatch.setattr(Client, "command", lose_chunks)
    with refused(503):
        await queue.submit(job_of(0.2))
    assert (await queue.stats()).queued == 0


async def test_a_redis_that_may_evict_is_refused(open_both):
    with (
        RedisServer("--maxmemory-policy", "volatile-lru") as redis,
        pytest.raises(UnfitRedis, match=r"volatile-lru.*noeviction"),
    ):
        await open_both(redis.url)


async def test_a_redis_that_is_too_old_is_refused(open_both, redis_server, monkeypatch):
    monkeypatch.setattr("gradmill_queue.redis.client._OLDEST_REDIS", 99)
    with pytest.raises(UnfitRedis, match=r"version \d+\.\d+.*99 or later"):
        await open_both(redis_server.url)


async def test_a_redis_that_comes_up_later_is_checked_too(open_both):
    with RedisServer("--maxmemory-policy", "allkeys-lru") as redis:
        redis.kill()
        queue, _ = await open_both(redis.url)
        redis.start()
        with refused(503):
            await queue.submit(make_job())
        with Redis.from_url(redis.url) as client:
            client.config_set("maxmemory-policy", "noeviction")
        assert (await queue.submit(make_job())).status == "queued"


@pytest.mark.parametrize("given", [":hunter2@", ""])
async def test_a_wrong_password_is_refused_at_start(open_both, given):
    with (
        RedisServer(password="right") as redis,
        pytest.raises(UnfitRedis, match="password") as caught,
    ):
        await open_both(redis.url.replace(":right@", given))
    assert "hunter2" not in str(caught.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_tls_is_verified(open_both, tmp_path):
    certificate, key, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        [*command.split(), "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisServer(*tls, "--tls-auth-clients", "no", password="p/w"):
        url = f"rediss://:p%2Fw@127.0.0.1:{port}"
        queue, feed = await open_both(f"{url}?ssl_ca_certs={certificate}")
        view = await queue.submit(job_of(5))
        assert (await take_one(feed)).job.id == view.id
        with pytest.raises(UnfitRedis, match="certificate"):
            await open_both(url)


async def test_a_waiter_gets_503_when_redis_loses_its_job(open_both):
    with RedisServer() as redis:
        queue, feed = await open_both(redis.url)
        await feed.renew()
        waiting = asyncio.create_task(queue.run(make_job()))
        await take_one(feed)
        redis.kill()
        redis.start()
        assert (await waiting).error.code == "job_lost"


async def test_a_redis_that_hangs_gives_503_and_then_serves_again(open_both, monkeypatch):
    monkeypatch.setattr("gradmill_queue.redis.link._PATIENCE_S", 1)
    with RedisServer() as redis:
        queue, _ = await open_both(redis.url)
        redis.signal(signal.SIGSTOP)
        with refused(503):
            await queue.stats()
        redis.signal(signal.SIGCONT)
        assert (await queue.submit(make_job())).status == "queued"


async def test_after_a_failover_the_queue_follows_its_address(open_both):
    options = ("--unixsocket", "redis.sock")
    with RedisServer(*options) as old, RedisServer(*options) as new:
        # A symbolic link stands in for a name that DNS points at the primary.
        address = old.folder / "primary"
        address.symlink_to(old.folder / "redis.sock")
        queue, feed = await open_both(f"unix://{address}")
        await queue.submit(job_of(0.2))
        await take_one(feed)
        with Redis.from_url(old.url) as client:
            client.replicaof("127.0.0.1", new.port)
        for _ in range(2):
            with refused(503):
                await queue.stats()

        address.unlink()
        address.symlink_to(new.folder / "redis.sock")
        view = await queue.submit(job_of(0.2))
        assert (await take_one(feed)).job.id == view.id


async def test_a_full_redis_refuses_new_jobs_and_lets_old_ones_finish(open_both):
    with RedisServer() as redis, Redis.from_url(redis.url) as client:
        queue, feed = await open_both(redis.url)
        job_id = (await queue.submit(make_job())).id
        client.config_set("maxmemory", 1)
        for job in (make_job(), job_of(0.2)):
            with refused(429, "maxmemory"):
                await queue.submit(job)
        await feed.renew()
        await feed.finish(await take_one(feed), Outcome(reply=REPLY))
        assert (await queue.look(job_id, "")).outcome.reply == REPLY


async def test_in_a_full_redis_accepted_work_ends_in_every_way(open_both):
    large = {"gradient": "0" * 5 * 2**20}
    with RedisServer() as redis, Redis.from_url(redis.url) as client:
        queue, feed = await open_both(redis.url)
        await feed.renew()
        await queue.asks.store(ask := make_job(), SHAPE, REPLY)
        succeeds, fails, cancelled = [(await queue.submit(make_job())).id for _ in range(3)]
        waiting = asyncio.create_task(queue.run(make_job()))
        first, second, _, fourth = [await take_one(feed) for _ in range(4)]
        client.config_set("maxmemory", 1)
        assert (await queue.look(succeeds, "", wait_s=0.01)).status == "running"
        assert await queue.records.append(key_of(second.job), Append(b"paid")) == 1
        await feed.finish(first, Outcome(reply=large))
        await feed.finish(second, FAILURE)
        await feed.finish(fourth, Outcome(reply=large))
        await settle(queue, ask.id, Told("x", large))
        assert (await queue.look(succeeds, "")).outcome.reply == (await waiting).reply == large
        assert (await queue.look(fails, "")).outcome.error.status == 502
        assert (await queue.cancel(cancelled, "")).status == "cancelled"
        assert (await queue.asks.told(ask.id, "")).reply == large
        with refused(429, "maxmemory"):
            await queue.asks.store(make_job(), SHAPE, REPLY)


async def test_a_failing_script_is_a_500_that_says_so(open_redis, redis_server):
    queue, job = await open_redis(), make_job()
    with Redis.from_url(redis_server.url) as client:
        client.set(f"{open_redis.prefix}:job:{job.id}", "not a hash", ex=60)
    with refused(500, "script"):
        await queue.run(job)


@pytest.mark.parametrize(
    ("appendonly", "vouched", "durable"),
    [(True, False, True), (False, False, False), (False, True, True)],
)
async def test_durable_needs_an_append_only_file_or_the_operators_word(
    open_both, appendonly, vouched, durable
):
    with RedisServer(durable=appendonly) as redis:
        queue, _ = await open_both(redis.url, redis_durable=vouched)
        assert queue.durable == queue.records.durable == durable


async def test_a_redis_that_was_met_while_loading_is_durable_afterwards(open_both):
    slowly = ("--key-load-delay", 500, "--loading-process-events-interval-bytes", 1024)
    with RedisServer(*slowly, durable=True) as redis:
        queue, _ = await open_both(redis.url)
        with Redis.from_url(redis.url) as client:
            client.eval("for key = 1, 3000 do redis.call('SET', key, '') end", 0)
        redis.kill()
        redis.start(wait=False)
        await eventually(queue.probe)
        assert queue.durable


@pytest.mark.parametrize(("syncs", "durable"), [("everysec", True), ("no", False)])
async def test_a_file_that_is_never_synced_is_not_durable(open_both, syncs, durable):
    with RedisServer("--appendfsync", syncs, durable=True) as redis:
        queue, _ = await open_both(redis.url)
        assert queue.durable == durable


async def test_a_cluster_is_refused_at_start(open_both):
    with (
        RedisServer("--cluster-enabled", "yes", "--cluster-port", free_port()) as redis,
        pytest.raises(UnfitRedis, match="cluster mode off"),
    ):
        await open_both(redis.url)


async def test_a_sentinel_is_refused_at_start(open_both):
    sentinel = RedisServer()
    (sentinel.folder / "sentinel.conf").write_text(f"bind 127.0.0.1\nport {sentinel.port}\n")
    sentinel.command = ["redis-server", "sentinel.conf", "--sentinel"]
    sentinel.is_ready = lambda: "Sentinel ID" in sentinel.logs()
    with sentinel, pytest.raises(UnfitRedis, match=r"Sentinel.*primary"):
        await open_both(sentinel.url)
    with pytest.raises(ValueError, match=r"Sentinel.*primary"):
        QueueSettings(redis_url="redis+sentinel://127.0.0.1/primary")


@pytest.mark.parametrize("flaw", ["-info", "-@scripting", "resetkeys ~other:*", "-@stream", ""])
async def test_an_acl_that_cannot_work_is_refused_with_one_that_does(open_both, flaw):
    rules = "~gradmill:* +@all -@dangerous +info"
    with RedisServer(
        "--user", "us", "on", ">word", *rules.split(), *flaw.split(), durable=True
    ) as redis:
        url = redis.url.replace("//", "//us:word@")
        if flaw:
            with pytest.raises(UnfitRedis, match=re.escape(rules)):
                await open_both(url)
        else:
            queue, feed = await open_both(url)
            await feed.renew()
            assert (await queue.look(await complete(queue, feed), "")).status == "succeeded"
            assert queue.durable
            await queue.asks.store(job := make_job(), SHAPE, REPLY)
            assert await queue.asks.shape(job.id, "") == SHAPE
