"""The job queue and the record store: in this process and SQLite, or in Redis."""

from contextlib import AbstractAsyncContextManager

from gradmill_queue.jobs import Job
from gradmill_queue.queue import Queue
from gradmill_queue.settings import QueueSettings

__all__ = ["Job", "Queue", "QueueSettings", "open_queue"]


def open_queue(
    settings: QueueSettings, address: str | None = None
) -> AbstractAsyncContextManager[Queue]:
    """The Redis queue if a URL is set, else the in-process one.

    That keeps its jobs and asks on disk for the next server at `address`, if one is given.

    Entering raises `UnfitRedis` for a Redis that must not be used. One that is merely down is no
    error: the queue answers 503 until it is back.
    """
    from gradmill_queue.embedded.memory import MemoryQueue
    from gradmill_queue.redis.queue import RedisQueue

    return RedisQueue(settings) if settings.redis_url else MemoryQueue(settings, address)
