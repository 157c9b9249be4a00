"""What release 0.1.0 left in a running Redis, served by this release's API and worker."""

import gzip
import time
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import msgspec
import numpy as np
import pytest
from redis import Redis

from gradmill_queue import QueueSettings, open_queue
from gradmill_queue.jobs import new_id
from gradmill_queue.records import Key, Put
from gradmill_service.access import Access
from gradmill_service.app import create_app
from gradmill_service.settings import ServiceSettings
from gradmill_worker.running import embedded_worker
from gradmill_worker.settings import WorkerSettings
from testbed.jobs import SMALL, refused
from testbed.processes import RedisServer
from tests.queue.test_formats import EXACT

FIXTURE = Path(__file__).parents[1] / "fixtures" / "redis.v1.bin.gz"
RELEASED = msgspec.msgpack.decode(gzip.decompress(FIXTURE.read_bytes()))
IDS = RELEASED["ids"]
LARGE = {"logits": [0] * 9000, "reward": {"table": [1] + [0] * 8999}}
HEADERS = {"Authorization": "Bearer first-key"}
OWNER = Access(["first-key"]).owner_of("/v1/jobs", {b"authorization": b"Bearer first-key"})


def restore(client, fixture, prefix, running):
    """As it was, with its clocks moved on to now. The worker of the `running` jobs has died."""
    later_ms = int(time.time() * 1000) - fixture["dumped_at_ms"]
    for key, (ttl_ms, value) in fixture["keys"].items():
        client.restore(key, ttl_ms, value)
        if ":ledger:" in key:
            for line in client.zrange(key, 0, -1):
                client.zincrby(key, later_ms, line)
        elif key.startswith(f"{prefix}:job:"):
            client.hincrby(key, "overdue", later_ms)
    for job_id in running:
        lane, leased = client.hmget(f"{prefix}:job:{job_id}", "lane", "entry")
        stream = f"{prefix}:jobs:{(lane or b'short').decode()}"
        client.xclaim(stream, "workers", "dead", 0, [leased], idle=60_000, justid=True)


@pytest.fixture
async def upgraded():
    async with AsyncExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        client = stack.enter_context(Redis.from_url(redis.url))
        restore(client, RELEASED, "released", [IDS["running"]])
        settings = QueueSettings(
            redis_url=redis.url, redis_prefix="released", lease_s=1, max_results=8
        )
        queue = await stack.enter_async_context(open_queue(settings))
        await stack.enter_async_context(embedded_worker(queue, WorkerSettings()))
        app = create_app(queue, ServiceSettings(api_keys="first-key,second-key"))
        transport = httpx.ASGITransport(app)
        yield queue, httpx.AsyncClient(transport=transport, base_url="http://a", headers=HEADERS)


async def test_jobs_results_and_idempotency_keys(upgraded):
    queue, http = upgraded
    listed = [view.id for view in (await queue.jobs(OWNER, 9)).items]
    order = ["queued", "running", "cancelled", "failed", "unread", "read"]
    assert listed == [IDS[name] for name in order]
    jobs = {name: (await http.get(f"/v1/jobs/{IDS[name]}?wait=20")).json() for name in order}
    for name in ("read", "running"):
        assert jobs[name]["result"]["gradient"] == EXACT
    for name in ("unread", "queued"):
        expected = (np.eye(1, 9000)[0] - 1 / 9000) / 9000
        np.testing.assert_allclose(jobs[name]["result"]["gradient"], expected, rtol=1e-6)
    assert jobs["cancelled"]["status"] == "cancelled"
    assert jobs["failed"]["error"]["code"] == "callback_failed"

    for name, request in [("read", SMALL), ("unread", LARGE), ("queued", LARGE)]:
        again = await http.post("/v1/jobs", json=request, headers={"Idempotency-Key": name})
        assert again.json()["id"] == IDS[name]
    for name in ("failed", "cancelled"):
        with refused(409, "Submit it again"):
            await queue.resume(IDS[name], OWNER)
    assert (await queue.stats()).usage["queue"].bytes == 0


async def test_asks_and_their_answers(upgraded):
    queue, http = upgraded
    assert [ask["id"] for ask in (await queue.asks.list(OWNER, 9)).items] == [IDS["open"]]
    rewards = [sample + 1 for sample in RELEASED["samples"]]
    for name in ("open", "told"):
        reply = await http.post("/v1/tell", json={"id": IDS[name], "rewards": rewards})
        assert reply.json()["gradient"] == pytest.approx(RELEASED["gradient"])
    assert (await queue.stats()).usage["asks"].entries == 0


async def test_old_repeats_make_way_before_new_ones(upgraded):
    queue, _ = upgraded
    keys = [Key("ask", OWNER, new_id()) for _ in range(4)]
    for key in keys:
        await queue.records.put(key, Put("repeats", b"", shared=True, ttl_s=60))
    assert all([await queue.records.get(key) for key in keys])
    with refused(404):
        await queue.look(IDS["read"], OWNER)
