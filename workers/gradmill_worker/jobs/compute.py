"""Where the engine runs: on threads, one turn at a time, so that the event loop stays free."""

import asyncio
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from gradmill_engine import Devices, is_out_of_memory
from gradmill_engine.backend.devices import CPU
from gradmill_protocol.catalog.prices import Price
from gradmill_queue.jobs import Lane
from gradmill_worker.jobs.handle import JobHandle

T = TypeVar("T")

# Threads for short work, and as many for long. Each serves one API key at a time.
_THREADS = 4
# Where keys share a worker, each may keep the loop for a third of the time, after a first burst.
_LOOP_SHARE = 1 / 3
_LOOP_BURST_S = 0.03
_GPU_RELEASE_INTERVAL_S = 5.0
# A turn takes further steps for this long, since each trip to a thread waits for two wake-ups.
_TURN_S = 0.01
# torch's own choice, read before any thread changes it: OMP_NUM_THREADS, or else every core.
_MOST_CORES = torch.get_num_threads()


class _Threads:
    """A key computes on one thread at a time, so none waits behind another's turn."""

    def __init__(self, name: str, set_cores: Callable[[], None]) -> None:
        self.all = [ThreadPoolExecutor(1, f"gradmill-{name}") for _ in range(_THREADS)]
        self._set_cores = set_cores
        self.backlog: Counter[str] = Counter()
        """Each key's turns that are running or waiting."""
        # Last in, first out: a thread starts only when keys overlap, since torch gives each its
        # own team of helpers.
        self._idle: asyncio.LifoQueue[ThreadPoolExecutor] = asyncio.LifoQueue()
        self._key_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        for thread in self.all:
            self._idle.put_nowait(thread)

    async def run(self, share: str, turn: Callable[[], T]) -> T:
        loop, key_lock = asyncio.get_running_loop(), self._key_locks[share]
        self.backlog[share] += 1
        try:
            await key_lock.acquire()
            try:
                thread = await self._idle.get()
            except asyncio.CancelledError:
                key_lock.release()
                raise

            def release() -> None:
                self._idle.put_nowait(thread)
                key_lock.release()

            def on_thread() -> T:
                self._set_cores()
                return turn()

            running = thread.submit(on_thread)
            # A turn cannot be interrupted, so it keeps its thread even if its job is stopped.
            running.add_done_callback(
                lambda _: loop.is_closed() or loop.call_soon_threadsafe(release)
            )
            return await asyncio.wrap_future(running)
        finally:
            self.backlog[share] -= 1


class Compute:
    """Threads for short and for long work. A job submits one turn at a time, so jobs interleave."""

    def __init__(self, devices: Devices) -> None:
        self.devices = devices
        self.in_doubt = asyncio.Event()
        """Set after an error that nothing explains."""
        self._short, self._long = _Threads("short", use_one_core), _Threads("long", use_idle_cores)
        self._loop_free_at: dict[str, float] = defaultdict(float)

    def backlog(self, lane: Lane) -> Counter[str]:
        """For each key, the turns that are running or waiting where this lane computes."""
        return self._threads_of(lane).backlog

    async def warm_up(self) -> None:
        """On the first thread of each kind, since torch sets some things up for each."""
        # Brief work runs on this thread.
        use_one_core()
        for threads in (self._short, self._long):
            await threads.run("", self.devices.warm_up)

    async def device_for(self, price: Price) -> torch.device:
        """Never a GPU for brief work. Starting the GPU takes seconds, so that is on a thread."""
        if self.devices.wants_gpu(price):
            return await asyncio.to_thread(self.devices.choose, price)
        return self.devices.choose(price)

    async def on_a_device(self, price: Price, work: Callable[[torch.device], Awaitable[T]]) -> T:
        """If a GPU turns out to be full, the work starts again on the CPU, with the same draws."""
        if (device := await self.device_for(price)) != CPU:
            try:
                return await work(device)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return await work(CPU)

    async def watch(self) -> None:
        """Raises once the device is broken: after some CUDA errors, only a new process helps.

        Meanwhile it hands back the GPU's memory whenever there is no long work.
        """
        while True:
            try:
                await asyncio.wait_for(self.in_doubt.wait(), _GPU_RELEASE_INTERVAL_S)
            except TimeoutError:
                if self.devices.gpu_started and not self._long.backlog.total():
                    await asyncio.to_thread(self.devices.release_memory)
                continue
            self.in_doubt.clear()
            try:
                await self.warm_up()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise

    def has_loop(self, share: str) -> bool:
        """Whether this key's brief work may run on the event loop now."""
        return self._loop_free_at[share] <= time.perf_counter()

    async def run(self, handle: JobHandle, turn: Callable[[], T], *, brief: bool = False) -> T:
        """Run one turn of a job. A `brief` one costs less than the trip to a thread and back."""
        share, submitted = handle.job.share, time.perf_counter()

        def timed() -> T:
            started = time.perf_counter()
            handle.timings.queue += started - submitted
            try:
                return turn()
            finally:
                handle.timings.compute += time.perf_counter() - started

        if not (brief and self.has_loop(share)):
            return await self._threads_of(handle.delivery.lane).run(share, timed)
        try:
            return timed()
        finally:
            each = (time.perf_counter() - submitted) / len(handle.shares)
            for payer in filter(None, handle.shares):
                since = max(self._loop_free_at[payer], submitted - _LOOP_BURST_S)
                self._loop_free_at[payer] = since + each / _LOOP_SHARE

    async def repeat(self, handle: JobHandle, step: Callable[[], T | None], brief: bool) -> T:
        """Take short steps, a turn at a time, until one has a result."""

        def turn() -> T | None:
            until = time.perf_counter() + _TURN_S
            while (result := step()) is None and time.perf_counter() < until:
                pass
            return result

        while (result := await self.run(handle, turn, brief=brief)) is None:
            pass
        return result

    def close(self) -> None:
        for thread in (*self._short.all, *self._long.all):
            thread.shutdown(wait=False, cancel_futures=True)

    def _threads_of(self, lane: Lane) -> _Threads:
        return self._long if lane.startswith("long") else self._short


def use_one_core() -> None:
    """For short work. An operator that is spread over cores waits for the slowest, and on a busy
    machine that made a training step up to twice as slow as on one core."""
    _set_for_this_thread(1)


def use_idle_cores() -> None:
    _set_for_this_thread(max(1, min(_MOST_CORES, _idle_cores())))


def _idle_cores() -> int:
    """This thread's own among them. Only Linux tells what is running at this moment."""
    if sys.platform != "linux":
        return _MOST_CORES
    running = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return (os.cpu_count() or 1) - running + 1


def _set_for_this_thread(count: int) -> None:
    # A thread's first call into torch takes on the count that any thread set last, so ask first.
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
