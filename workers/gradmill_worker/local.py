"""What answers `Client.local()`: the server's validation, store and jobs, on the caller's thread.

With no I/O and no other job to wait for, a job's coroutine never suspends. So it needs no event
loop, and runs as well in a notebook, which has one already.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context
from functools import cache
from typing import Any, TypeVar

import torch
from pydantic import PositiveInt

from gradmill_engine import Devices
from gradmill_protocol import validation
from gradmill_protocol.catalog.estimators import describe_catalog
from gradmill_protocol.catalog.prices import Price
from gradmill_protocol.wire.encoding import MSGPACK, decode, encode
from gradmill_protocol.wire.errors import InvalidRequest
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.work.kinds import Work
from gradmill_queue import Job, QueueSettings, refusals
from gradmill_queue.embedded.memory import MemoryQueue
from gradmill_queue.jobs import Delivery, calls_back
from gradmill_worker.jobs.callbacks.client import RewardClient
from gradmill_worker.jobs.callbacks.transport import Transport
from gradmill_worker.jobs.compute import Compute
from gradmill_worker.jobs.executor import JobExecutor
from gradmill_worker.jobs.handle import JobHandle
from gradmill_worker.settings import WorkerSettings

T = TypeVar("T")

_READERS: dict[str, Callable[[Any, Limits], Work]] = {
    "estimate": validation.read_estimate,
    "ask": validation.read_ask,
    "rollouts": validation.read_rollouts,
    "ppo": validation.read_ppo,
    "compare": validation.read_compare,
}


class _Settings(WorkerSettings, QueueSettings, Limits):
    max_result_bytes: PositiveInt = 2**24
    """No reply is lost on its way here, so few are kept for a tell that is sent again."""


class LocalServer:
    def __init__(self) -> None:
        self._settings = _Settings.model_validate({})

    def respond(self, method: str, path: str, body: bytes) -> bytes:
        """The reply in msgpack. Raises the server's errors."""
        executor, queue, lock = _worker_of(os.getpid(), self._settings)
        answering = _answer(method, path, body, executor, queue, self._settings)
        with lock, _plain_torch():
            queue.records.slots.sweep()
            try:
                # A new context has none of the caller's numpy error settings.
                Context().run(answering.send, None)
            except StopIteration as end:
                return encode(end.value, MSGPACK)
        raise RuntimeError("A local job waited for an event loop.")


@cache
def _worker_of(pid: int, settings: _Settings) -> tuple[JobExecutor, MemoryQueue, threading.Lock]:
    """A process's clients share their asks, as a server's do. A forked one starts afresh."""
    queue = MemoryQueue(settings)
    queue.records.slots.has_timers = False
    callbacks = RewardClient(Transport(settings.address_policy), settings)
    return JobExecutor(_Inline(Devices(settings.device)), callbacks, queue), queue, threading.Lock()


async def _answer(
    method: str, path: str, body: bytes, executor: JobExecutor, queue: MemoryQueue, limits: Limits
) -> object:
    match method, *path.partition("?")[0].strip("/").split("/"):
        case "POST", "v1", "tell":
            tell = validation.parse_tell(decode(body, MSGPACK))
            expected = await queue.asks.shape(tell.id, "")
            return await _run(validation.read_tell(tell, expected, limits), executor, limits)
        case "POST", "v1", route if route in _READERS:
            work = _READERS[route](document := decode(body, MSGPACK), limits)
            if not (calls_back(work) or document.get("study") or document.get("run")):
                return await _run(work, executor, limits)
        case "GET", "v1", "asks":
            return {"asks": (await queue.asks.list("", sys.maxsize)).items, "next": None}
        case "DELETE", "v1", "asks", ask_id:
            await queue.asks.delete(ask_id, "")
            return None
        case "GET", "v1", "estimators":
            return describe_catalog()
        case "GET", "health", "ready":
            return None
    raise InvalidRequest(
        "Jobs, studies, runs and callbacks need a server. Start one with `gradmill serve`, and "
        "use Client() in place of Client.local().",
        code="needs_server",
    )


async def _run(work: Work, executor: JobExecutor, limits: Limits) -> object:
    job = Job(work=work, deadline_s=work.deadline_s)
    validation.check_memory(work, job.price, limits)
    handle = JobHandle(Delivery(job, "short"))
    try:
        return await executor.reply(handle)
    except Exception as error:
        raise executor.failure(handle, error).error or error from None


class _Inline(Compute):
    """It leaves torch's threads as the caller has set them."""

    async def device_for(self, price: Price) -> torch.device:
        return self.devices.choose(price)

    async def run(self, handle: JobHandle, turn: Callable[[], T], *, brief: bool = False) -> T:
        if time.time() > handle.job.submitted_at + handle.job.deadline_s:
            raise refusals.overdue()
        return turn()


def _plain_torch() -> ExitStack:
    """Undoes the caller's modes, which would reach the engine. Each costs time to enter."""
    modes = ExitStack()
    if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
        modes.enter_context(torch.inference_mode(False))
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        modes.enter_context(torch.autocast(device, enabled=False))
    if not torch.empty(0).is_cpu:
        modes.enter_context(torch.device("cpu"))
    return modes
