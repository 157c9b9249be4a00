from contextlib import AsyncExitStack

import pytest

from gradmill_queue import QueueSettings, open_queue
from gradmill_queue.jobs import new_id


@pytest.fixture
async def exits():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def open_redis(exits, redis_server):
    """Opens queues that share one prefix, as the processes of one pool do."""
    prefix = new_id()

    async def open_one(**settings):
        settings = QueueSettings(redis_url=redis_server.url, redis_prefix=prefix, **settings)
        return await exits.enter_async_context(open_queue(settings))

    open_one.prefix = prefix
    return open_one


@pytest.fixture(params=["memory", "redis"])
def open_ends(request, exits, tmp_path):
    """Opens a queue and the feed of a live worker."""
    open_redis = request.getfixturevalue("open_redis") if request.param == "redis" else None

    async def open_both(**settings):
        if open_redis:
            queue, workers_queue = await open_redis(**settings), await open_redis(**settings)
        else:
            opening = open_queue(QueueSettings(redis_url=None, data_dir=tmp_path, **settings), "a")
            queue = workers_queue = await exits.enter_async_context(opening)
        feed = await exits.enter_async_context(workers_queue.feed())
        await feed.renew()
        return queue, feed

    return open_both
