"""Where the engine runs: on threads, one step at a time, so that the event loop stays free."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from gradmill_engine import warm_up
from gradmill_queue.jobs import Lane
from gradmill_worker.jobs.handle import JobHandle

T = TypeVar("T")


class Compute:
    """A thread for each lane. A job submits one step at a time, so jobs take turns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.backlog: dict[Lane, int] = {"short": 0, "long": 0}
        """Steps that are running or waiting, and so the jobs that want the device."""
        self.in_doubt = asyncio.Event()
        """Set after an error that nothing explains."""
        self._threads = {lane: ThreadPoolExecutor(1, f"gradmill-{lane}") for lane in self.backlog}

    async def warm_up(self) -> None:
        """On every thread, since torch sets some things up for each."""
        for thread in self._threads.values():
            await asyncio.wrap_future(thread.submit(warm_up, self.device))

    async def watch(self) -> None:
        """Raises once the device is broken: after some CUDA errors, only a new process helps."""
        while await self.in_doubt.wait():
            self.in_doubt.clear()
            try:
                await self.warm_up()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise

    async def run(self, handle: JobHandle, step: Callable[[], T], *, brief: bool = False) -> T:
        """Run one step of a job. A `brief` one costs less than the trip to a thread and back."""
        lane, submitted = handle.delivery.lane, time.perf_counter()

        def timed() -> T:
            started = time.perf_counter()
            handle.timings.queue += started - submitted
            try:
                return step()
            finally:
                handle.timings.compute += time.perf_counter() - started

        # On a GPU even a brief step may wait behind another job's kernels.
        if brief and self.device.type == "cpu":
            return timed()
        self.backlog[lane] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[lane], timed)
        finally:
            self.backlog[lane] -= 1

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(wait=False, cancel_futures=True)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )
