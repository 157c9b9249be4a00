"""`gradmill serve`."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

from gradmill_cli.environment import load, prepare_process
from gradmill_queue import Queue, QueueSettings, open_queue
from gradmill_service import server
from gradmill_service.settings import ServiceSettings

if sys.platform == "win32":
    run = asyncio.run
else:
    from uvloop import run


def serve(host: str, port: int) -> None:
    prepare_process()
    settings, queue_settings = load(ServiceSettings), load(QueueSettings)

    async def serve_beside(worker: Callable[[Queue], AbstractAsyncContextManager[object]]) -> None:
        address = "{}-{}".format(*listener.getsockname())
        async with open_queue(queue_settings, address) as queue, worker(queue):
            await server.serve(listener, queue, settings)

    with server.listen(host, port, settings) as listener:
        if queue_settings.redis_url:
            return run(serve_beside(nullcontext))
        from gradmill_cli.worker import load_worker

        worker_settings = load_worker()
        from gradmill_worker.running import embedded_worker

        loopback = server.on_loopback(listener)
        worker = partial(embedded_worker, settings=worker_settings, allow_loopback=loopback)
        return run(serve_beside(worker))
