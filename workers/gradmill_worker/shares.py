"""A worker's places and its memory, shared out so that nobody can take them all."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gradmill_queue.jobs import Delivery, Job, Lane, calls_back
from gradmill_queue.quotas import within_share

# A job with a callback mostly waits, and few compute at once. So its temporaries are not counted,
# up to this size.
_PASSING_BYTES = 64 * 2**20


class Shares:
    """A fixed number of places. A holder's first need only be free, and "" may have them all."""

    def __init__(self, capacity: int) -> None:
        self.free = capacity
        self.held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def has_room(self, holder: str) -> bool:
        own = self.held[holder]
        return within_share(own, 1, self.free) if own and holder else self.free > 0

    def add(self, holder: str, amount: int) -> None:
        """Count places whether or not they fit, or give them back with a negative amount."""
        self.free -= amount
        self.held[holder] += amount
        if not self.held[holder]:
            del self.held[holder]
        if amount < 0:
            self._admit_waiting()

    @asynccontextmanager
    async def hold(self, holder: str) -> AsyncIterator[None]:
        """Wait for a place, behind this holder's earlier requests."""
        admitted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(holder, deque()).append(admitted)
        self._admit_waiting()
        try:
            await admitted
            yield
        finally:
            if not admitted.cancelled():
                self.add(holder, -1)

    def _admit_waiting(self) -> None:
        """Those who hold the least go first."""
        for holder in sorted(self._waiting, key=self.held.__getitem__):
            line = self._waiting[holder]
            while line and self.has_room(holder):
                if not (admitted := line.popleft()).cancelled():
                    admitted.set_result(None)
                    self.add(holder, 1)
            if not line:
                del self._waiting[holder]


class MemoryBudget:
    """Each key's jobs in each lane are one holder, which may have no more than it leaves free. So
    jobs that wait for callbacks leave room for other keys, and for jobs that compute.

    A holder's only job may be too large for what is free, or for the whole budget. It then runs
    outside the budget, which each lane allows to one job at a time.
    """

    def __init__(self, capacity: int) -> None:
        self.free = capacity
        self._held: Counter[tuple[Lane, str]] = Counter()
        self._outside: set[Lane] = set()
        self._latest: dict[tuple[Lane, str], int] = {}
        self._entry_locks: dict[tuple[Lane, str], asyncio.Lock] = {}
        self._freed = asyncio.Event()

    def has_room(self, lane: Lane, share: str) -> bool:
        """Whether another job like this key's latest could start now."""
        if (amount := self._latest.get((lane, share))) is None:
            return True
        return not self._entry_locks[lane, share].locked() and self._can_start(lane, share, amount)

    @asynccontextmanager
    async def hold(self, delivery: Delivery) -> AsyncIterator[None]:
        """Wait until the job can start, behind its holder's earlier ones."""
        holder = lane, share = delivery.lane, delivery.job.share
        amount = self._latest[holder] = bytes_of(delivery.job)
        async with self._entry_locks.setdefault(holder, asyncio.Lock()):
            while not self._can_start(lane, share, amount):
                self._freed.clear()
                await self._freed.wait()
        if inside := self._fits(lane, share, amount):
            self._count(holder, amount)
        else:
            self._outside.add(lane)
        try:
            yield
        finally:
            if inside:
                self._count(holder, -amount)
            else:
                self._outside.remove(lane)
            self._freed.set()

    def _count(self, holder: tuple[Lane, str], amount: int) -> None:
        self.free -= amount
        self._held[holder] += amount

    def _fits(self, lane: Lane, share: str, amount: int) -> bool:
        return within_share(self._held[lane, share], amount, self.free)

    def _can_start(self, lane: Lane, share: str, amount: int) -> bool:
        alone = not self._held[lane, share] and lane not in self._outside
        return alone or self._fits(lane, share, amount)


def is_budgeted(delivery: Delivery) -> bool:
    """A small, short job is not: it holds little between its turns, and is soon over."""
    return delivery.lane != "short" or delivery.job.price.peak_bytes > _PASSING_BYTES


def bytes_of(job: Job) -> int:
    price = job.price
    return price.peak_bytes - calls_back(job.work) * min(price.working_bytes, _PASSING_BYTES)
