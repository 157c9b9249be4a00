"""The two ways to run a worker: inside the API's process, or as one of a pool."""

import asyncio
import gc
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

import structlog
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from gradmill_engine import Devices
from gradmill_protocol.wire.encoding import PROBLEM
from gradmill_protocol.wire.errors import GradmillError, Unavailable
from gradmill_queue import Queue, QueueSettings, open_queue, refusals
from gradmill_worker import allocator
from gradmill_worker.jobs.callbacks.client import RewardClient
from gradmill_worker.jobs.callbacks.transport import Transport
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.executor import JobExecutor
from gradmill_worker.settings import WorkerSettings
from gradmill_worker.worker import Worker

log = structlog.get_logger()

_SWITCH_INTERVAL_S = 0.0005


@asynccontextmanager
async def embedded_worker(
    queue: Queue, settings: WorkerSettings, *, allow_loopback: bool = False
) -> AsyncIterator[None]:
    """Serve `queue` on this event loop. Leaving stops the jobs in hand.

    If the worker fails, the block is interrupted with its error: an API without it is of no use.
    """
    host = asyncio.current_task()
    assert host is not None
    stop, ready = asyncio.Event(), asyncio.Event()
    # No drain: the server has answered its requests, and its next start continues the rest.
    settings = settings.model_copy(update={"drain_s": 0.0})
    working = asyncio.create_task(work(queue, settings, stop, ready, allow_loopback=allow_loopback))
    working.add_done_callback(lambda _: stop.is_set() or host.cancel())
    try:
        await ready.wait()
        yield
    finally:
        stop.set()
        await working


async def work(
    queue: Queue,
    settings: WorkerSettings,
    stop: asyncio.Event,
    ready: asyncio.Event,
    *,
    allow_loopback: bool = False,
) -> None:
    """Warm up, set `ready` once the queue counts this worker, and serve until `stop` is set."""
    allocator.keep_freed_memory()
    # After each system call the loop waits this long for a compute thread to let go of the GIL.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    policy = settings.address_policy.with_loopback() if allow_loopback else settings.address_policy
    with closing(Compute(Devices(settings.device))) as compute:
        await compute.warm_up()
        # torch's import leaves so many objects that a full collection would stall requests.
        gc.freeze()
        async with Transport(policy) as transport, queue.feed() as feed:
            client = RewardClient(transport, settings)
            executor = JobExecutor(compute, client, queue, fuse=settings.fuse)
            await Worker(feed, executor, settings).run(stop, ready)
    log.info("worker stopped")


async def pool_worker(queue_settings: QueueSettings, settings: WorkerSettings) -> None:
    """Serve the Redis queue until SIGTERM or SIGINT, then drain. A second signal cuts it short."""
    stop, ready = asyncio.Event(), asyncio.Event()
    async with AsyncExitStack() as stack:
        queue = await stack.enter_async_context(open_queue(queue_settings))
        if port := settings.metrics_port:
            await stack.enter_async_context(
                _monitoring(settings.metrics_host, port, queue, ready, stop)
            )
        working = asyncio.create_task(work(queue, settings, stop, ready))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: working.cancel() if stop.is_set() else stop.set()
            )
        await asyncio.wait([working])
        if not working.cancelled():
            working.result()


@asynccontextmanager
async def _monitoring(
    host: str, port: int, queue: Queue, started: asyncio.Event, draining: asyncio.Event
) -> AsyncIterator[None]:
    """A port for metrics and health checks. It shares the event loop, so a hung worker fails."""

    async def live(request: web.Request) -> web.Response:
        return web.json_response({"status": "live"})

    async def ready(request: web.Request) -> web.Response:
        error: GradmillError
        if draining.is_set():
            error = Unavailable("The worker is finishing its last jobs.", code="shutting_down")
        elif await queue.probe() is None:
            error = refusals.no_queue()
        elif not started.is_set():
            error = Unavailable("The worker is warming up.", code="no_worker")
        else:
            return web.json_response({"status": "ready"})
        return web.json_response(error.to_problem(), status=503, content_type=PROBLEM)

    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler())
    app.router.add_get("/health/live", live)
    app.router.add_get("/health/ready", ready)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
