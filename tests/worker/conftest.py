from contextlib import AsyncExitStack

import pytest

from gradmill_queue import QueueSettings, open_queue
from gradmill_queue.embedded.memory import MemoryQueue
from gradmill_worker.jobs.callbacks import client
from gradmill_worker.running import embedded_worker
from gradmill_worker.settings import WorkerSettings
from testbed.callbacks import CallbackServer, rewards_from
from testbed.processes import RedisServer


@pytest.fixture
async def start_worker(monkeypatch):
    """Starts a worker in the test's process, and returns its queue."""
    monkeypatch.setattr(client, "_FIRST_BACKOFF_S", 0.01)
    async with AsyncExitStack() as stack:

        async def start(allow_loopback=True, **settings):
            queue = MemoryQueue(QueueSettings())
            await stack.enter_async_context(
                embedded_worker(queue, WorkerSettings(**settings), allow_loopback=allow_loopback)
            )
            return queue

        yield start


@pytest.fixture
async def queue(start_worker):
    return await start_worker()


@pytest.fixture(params=["embedded", "redis"])
async def any_queue(request, start_worker):
    if request.param == "embedded":
        yield await start_worker()
        return
    with RedisServer() as redis:
        async with (
            open_queue(QueueSettings(redis_url=redis.url), "") as queue,
            embedded_worker(queue, WorkerSettings()),
        ):
            yield queue


@pytest.fixture
def callback():
    """Answers as the table [1, 2, 3] would."""
    with CallbackServer(rewards_from(lambda samples: samples + 1.0)) as server:
        yield server
