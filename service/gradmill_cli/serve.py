"""`gradmill serve`."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

from gradmill_cli.environment import load, start_logging
from gradmill_cli.failures import Failure, needing_extra
from gradmill_cli.process import allow_open_files
from gradmill_queue import Queue, QueueSettings, UnfitRedis, open_queue
from gradmill_service import server
from gradmill_service.settings import ServiceSettings

if sys.platform == "win32":
    run = asyncio.run
else:
    from uvloop import run

BesideQueue = Callable[[Queue], AbstractAsyncContextManager[object]]


def serve(host: str, port: int) -> None:
    start_logging()
    allow_open_files()
    settings, queue_settings = load(ServiceSettings), load(QueueSettings)
    try:
        with server.listen(host, port, settings) as listener:
            worker = nullcontext if queue_settings.redis_url else _embedded_worker(listener)
            run(_serve(listener, settings, queue_settings, worker))
    except (server.CannotListen, UnfitRedis) as error:
        raise Failure(error) from None


async def _serve(
    listener: socket.socket,
    settings: ServiceSettings,
    queue_settings: QueueSettings,
    worker: BesideQueue,
) -> None:
    host, port = listener.getsockname()[:2]
    async with open_queue(queue_settings, f"{host}-{port}") as queue, worker(queue):
        await server.serve(listener, queue, settings)


def _embedded_worker(listener: socket.socket) -> BesideQueue:
    with needing_extra("server", "Without GRADMILL_REDIS_URL, `gradmill serve`"):
        from gradmill_cli.worker import load_worker

        settings = load_worker()
        from gradmill_worker.running import embedded_worker
    return partial(embedded_worker, settings=settings, allow_loopback=server.on_loopback(listener))
