"""A worker's end of the Redis queue."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import structlog

from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.wire.errors import GradmillError, UnknownFormat
from gradmill_queue import formats, refusals
from gradmill_queue.interface import Feed
from gradmill_queue.jobs import Delivery, Job, Lane, Outcome, Told, new_id
from gradmill_queue.redis.client import BLOCK_MS, Client

log = structlog.get_logger()


@dataclass(slots=True)
class _Lease:
    lane: Lane
    entry: bytes
    count: int
    delivery: Delivery | None = None
    """None while the payload is on its way, when the lease must already be renewed."""


class RedisFeed(Feed):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._name = new_id()
        self._readers = {"short": client.new_link(), "long": client.new_link()}
        self._leases: dict[str, _Lease] = {}
        self._available = True

    async def take(self, lane: Lane, limit: int, *, wait: bool = True) -> list[Delivery]:
        read = self._readers[lane].call(
            *("XREADGROUP", "GROUP", "workers", self._name, "COUNT", limit),
            *(("BLOCK", BLOCK_MS) if wait else ()),
            *("STREAMS", self._client.key(f"jobs:{lane}"), ">"),
        )
        found = await self._client.answer(read)
        return await self._open([(lane, 1, message) for message in found[0][1]]) if found else []

    async def reclaim(self, limit: int) -> list[Delivery]:
        worst = max((lease.count for lease in self._leases.values()), default=1)
        claimed = await self._client.run("reclaim", self._name, limit, worst)
        return await self._open([(lane.decode(), *rest) for lane, *rest in claimed])

    async def renew(self) -> Collection[str]:
        held = " ".join(
            f"{job_id} {lease.delivery.progress if lease.delivery else 0:.4f}"
            for job_id, lease in self._leases.items()
        )
        lost = await self._client.run("renew", self._name, int(self._available), held)
        return [job_id for job_id in map(bytes.decode, lost) if self._leases.pop(job_id, None)]

    async def finish(self, delivery: Delivery, outcome: Outcome) -> None:
        job_id = delivery.job.id
        if lease := self._leases.get(job_id):
            packed = formats.pack_outcome(outcome)
            ending = "failed" if outcome.error else "succeeded"
            stowed = await self._client.stow(packed)
            await self._client.run(
                "finish", job_id, lease.lane, lease.entry, ending, len(packed), *stowed
            )
            self._leases.pop(job_id, None)

    async def retire(self) -> None:
        self._available = False

    async def leave(self) -> None:
        # The readers go first, or one could still be handed a job that nobody would release.
        await asyncio.gather(*(link.close() for link in self._readers.values()))
        with suppress(GradmillError):  # Without Redis, the leases run out by themselves.
            await self._client.run("leave", self._name)

    async def store_ask(self, job: Job, shape: Expected, body: Any) -> float:
        packed = formats.pack(body)
        verdict, expires_ms = await self._client.run(
            "store_ask",
            *(job.id, job.owner, int(job.shared), formats.pack(shape), len(packed)),
            *await self._client.stow(packed),
        )
        if verdict != b"accepted":
            raise refusals.no_room("asks", verdict.decode(), len(packed), self._client.settings)
        return float(expires_ms / 1000)

    async def load_ask(self, ask_id: str, owner: str, body_type: type[Any]) -> Any:
        # Twice, because a tell on another worker may replace the chunks while we read them.
        for _ in range(2):
            found = await self._client.run("load_ask", ask_id, owner)
            if found and (packed := await self._client.fetch(*found[1:])):
                return formats.unpack(packed, Told if found[0] else body_type)
        raise refusals.unknown_ask()

    async def settle_ask(self, ask_id: str, owner: str, told: Told) -> Told:
        packed = formats.pack(told)
        stowed = await self._client.stow(packed)
        if await self._client.run("settle_ask", ask_id, owner, len(packed), *stowed):
            return told
        first: Told = await self.load_ask(ask_id, owner, Told)
        return first

    async def _open(self, messages: list[tuple[Lane, int, Any]]) -> list[Delivery]:
        """Lease and decode stream entries, given with their lanes and delivery counts."""
        fresh = {}
        for lane, count, (entry, (_, raw_id, _, body, _, blob)) in messages:
            # After a long stall a worker can reclaim its own job, which it is still running.
            if (job_id := raw_id.decode()) not in self._leases:
                self._leases[job_id] = _Lease(lane, entry, count)
                fresh[job_id] = (self._leases[job_id], body, blob)
        deliveries = []
        try:
            for job_id, (lease, body, blob) in fresh.items():
                with suppress(GradmillError):  # The lease lapses, and the job is delivered again.
                    lease.delivery = await self._decode(job_id, lease, body, blob)
        finally:
            for job_id, (lease, _, _) in fresh.items():
                if lease.delivery is None:
                    self._leases.pop(job_id, None)
                elif job_id in self._leases:
                    deliveries.append(lease.delivery)
        return deliveries

    async def _decode(
        self, job_id: str, lease: _Lease, body: bytes, blob: bytes
    ) -> Delivery | None:
        place = (job_id, lease.lane, lease.entry)
        message = await self._client.fetch(body, blob)
        if message is None:
            await self._client.run("finish", *place, "vanished", 0, b"", b"")
            return None
        try:
            return Delivery(formats.unpack(message, Job), lease.lane, lease.count)
        except GradmillError as error:
            log.error("unreadable job", job_id=job_id, reason=error.detail)
            packed = formats.pack_outcome(Outcome(error=error))
            if isinstance(error, UnknownFormat):
                await self._client.run("decline", *place, packed)
            else:
                await self._client.run("finish", *place, "failed", len(packed), packed, b"")
            return None
