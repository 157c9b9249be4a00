"""The two ends of the queue: `Queue` for the API, `Feed` for a worker.

Any method raises the 503 error while the queue cannot be reached. An id that is unknown, expired
or another owner's raises the 404 error.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager
from typing import Any

from gradmill_protocol.wire.answers import Expected
from gradmill_queue.jobs import (
    Delivery,
    Idempotency,
    Job,
    JobView,
    Lane,
    Outcome,
    QueueStats,
    Told,
)


class UnfitRedis(Exception):
    """Redis answers, but refuses our password or could lose jobs."""


class Queue(ABC):
    """Takes jobs from the API and brings their outcomes back."""

    durable: bool
    """Whether jobs outlive this process."""

    @abstractmethod
    async def run(self, job: Job) -> Outcome:
        """Queue a job and wait for it. Cancelling the calling task abandons the job.

        Raises when the job is refused: no room (429, or 413 if it could never fit) or no worker
        (503). An error after that, a missed deadline among them, comes back in the outcome.
        """

    @abstractmethod
    async def submit(self, job: Job, idempotency: Idempotency | None = None) -> JobView:
        """Queue a background job, or return the one that this owner's key already made.

        Raises 409 for a key used with another request, and 429 or 413 as `run` does. The job is
        accepted even while there is no worker.
        """

    @abstractmethod
    async def look(self, job_id: str, owner: str, wait_s: float = 0.0) -> JobView:
        """A background job, after waiting up to `wait_s` for it to end."""

    @abstractmethod
    async def cancel(self, job_id: str, owner: str) -> JobView:
        """Stop a background job. One that has ended stays as it is."""

    @abstractmethod
    async def ask_shape(self, ask_id: str, owner: str) -> Expected:
        """What a tell for this ask must hold, without loading the ask."""

    @abstractmethod
    async def stats(self) -> QueueStats:
        """The service is ready when this answers and counts a worker."""

    @abstractmethod
    def feed(self) -> AbstractAsyncContextManager["Feed"]:
        """Join as a worker. Leaving hands unfinished jobs back without counting a delivery."""


class Feed(ABC):
    """Hands jobs to one worker, and keeps them leased to it until they end."""

    @abstractmethod
    async def take(self, lane: Lane, limit: int, *, wait: bool = True) -> list[Delivery]:
        """Up to `limit` new jobs. With `wait`, gives the first a short while to arrive."""

    @abstractmethod
    async def reclaim(self, limit: int) -> list[Delivery]:
        """Up to `limit` jobs that another worker held when it died or left."""

    @abstractmethod
    async def renew(self) -> Collection[str]:
        """Report life and progress, a few times a second. Returns the ids of jobs to stop."""

    @abstractmethod
    async def finish(self, delivery: Delivery, outcome: Outcome) -> None:
        """Record how a job ended. Does nothing if it has ended already."""

    @abstractmethod
    async def retire(self) -> None:
        """Stop counting as a live worker, while still finishing the jobs in hand."""

    @abstractmethod
    async def store_ask(self, job: Job, shape: Expected, body: Any) -> float:
        """Keep an ask under its job's id and return when it expires. Raises 429 without room."""

    @abstractmethod
    async def load_ask(self, ask_id: str, owner: str, body_type: type[Any]) -> Any:
        """The body that was stored, or a `Told` once the ask has been answered."""

    @abstractmethod
    async def settle_ask(self, ask_id: str, owner: str, told: Told) -> Told:
        """Replace an ask with its answer. The first answer wins, and is the one returned."""
