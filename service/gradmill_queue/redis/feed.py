"""A worker's end of the Redis queue."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import structlog

from gradmill_protocol.wire.errors import GradmillError, UnknownFormat
from gradmill_queue import formats
from gradmill_queue.jobs import LANES, Delivery, Job, Lane, Outcome, new_id
from gradmill_queue.queue import SKIPPING_WAIT_S, Feed
from gradmill_queue.redis.client import BLOCK_MS, Client, to_ms

log = structlog.get_logger()


@dataclass(slots=True)
class _Lease:
    stream: str
    """A lane, then perhaps ":OWNER" for a key's backlog, and ":gpu"."""
    entry: bytes
    count: int
    delivery: Delivery | None = None
    """None while the payload is on its way, when the lease must already be renewed."""


class RedisFeed(Feed):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._name = new_id()
        self._streams: list[str] = list(LANES)
        self._leases: dict[str, _Lease] = {}
        self._available = True

    async def take(
        self, lane: Lane, limit: int, *, wait: bool = True, skip: Collection[str] = ()
    ) -> list[Delivery]:
        streams = {
            self._client.key(f"jobs:{stream}").encode(): stream
            for stream in self._streams
            if stream.partition(":")[0] == lane and set(skip).isdisjoint(stream.split(":")[1:2])
        }
        block = ("BLOCK", str(to_ms(SKIPPING_WAIT_S) if skip else BLOCK_MS)) if wait else ()
        read = ("XREADGROUP", "GROUP", "workers", self._name, "COUNT", str(limit), *block)
        unread = [">"] * len(streams)
        found = await self._client.command(*read, "STREAMS", *streams, *unread, link=lane)
        return await self._open([(streams[key], 1, m) for key, new in found or () for m in new])

    async def reclaim(self, limit: int) -> list[Delivery]:
        worst = max(((held.delivery or held).count for held in self._leases.values()), default=1)
        claimed = await self._client.run("reclaim", self._name, limit, worst)
        return await self._open([(stream.decode(), *rest) for stream, *rest in claimed])

    async def renew(self, *, has_gpu: bool = False) -> Collection[str]:
        leases = self._leases.copy()
        held = " ".join(
            f"{job_id} {lease.delivery.progress if lease.delivery else 0:.4f}"
            for job_id, lease in leases.items()
        )
        terms = (self._name, int(self._available), int(has_gpu), held)
        lost, streams = await self._client.run("renew", *terms)
        self._streams = [stream.decode() for stream in streams]
        return [job for job in map(bytes.decode, lost) if self._forget(job, leases[job])]

    async def finish(self, delivery: Delivery, outcome: Outcome) -> None:
        if (lease := self._leases.get(delivery.job.id)) and lease.delivery is delivery:
            await self._finish(delivery.job.id, lease, outcome)
            self._forget(delivery.job.id, lease)

    async def retire(self) -> None:
        self._available = False

    async def leave(self) -> None:
        # The readers go first, or one could still be handed a job that nobody would release.
        for lane in LANES:
            await self._client.links[lane].close()
        with suppress(GradmillError):  # Without Redis, the leases run out by themselves.
            await self._client.run("leave", self._name)

    def _forget(self, job_id: str, lease: _Lease) -> bool:
        """False if the lease is gone, or if a resume has put another in its place."""
        return self._leases.get(job_id) is lease and bool(self._leases.pop(job_id))

    async def _finish(self, job_id: str, lease: _Lease, outcome: Outcome) -> None:
        packed, place = formats.pack_outcome(outcome), (job_id, lease.stream, lease.entry)
        if outcome.error:
            await self._client.run("finish", *place, "failed", len(packed), bytes(packed), b"")
        else:
            await self._client.run_with(
                packed, "finish", *place, "succeeded", len(packed), owed=True
            )

    async def _open(self, messages: list[tuple[str, int, Any]]) -> list[Delivery]:
        """Lease and decode stream entries, given with their streams and delivery counts."""
        fresh = {}
        for stream, count, (entry, (_, raw_id, _, body, _, blob)) in messages:
            # After a long stall a worker can reclaim its own job, which it is still running.
            held = self._leases.get(job_id := raw_id.decode())
            if not held or (held.stream, held.entry) != (stream, entry):
                self._leases[job_id] = _Lease(stream, entry, count)
                fresh[job_id] = (self._leases[job_id], body, blob)
        for job_id, (lease, body, blob) in fresh.items():
            with suppress(GradmillError):  # The lease lapses, and the job is delivered again.
                lease.delivery = await self._decode(job_id, lease, body, blob)
            if lease.delivery is None:
                self._forget(job_id, lease)
        kept = [lease for job, (lease, _, _) in fresh.items() if self._leases.get(job) is lease]
        return [lease.delivery for lease in kept if lease.delivery]

    async def _decode(
        self, job_id: str, lease: _Lease, body: bytes, blob: bytes
    ) -> Delivery | None:
        place = (job_id, lease.stream, lease.entry)
        message = await self._client.fetch(body, blob)
        if message is None:
            await self._client.run("finish", *place, "vanished", 0, b"", b"")
            return None
        try:
            lane = cast(Lane, lease.stream.partition(":")[0])
            return Delivery(formats.unpack(message, Job), lane, lease.count)
        except GradmillError as error:
            log.error("unreadable job", job_id=job_id, reason=error.detail)
            outcome = Outcome(error=error)
            if isinstance(error, UnknownFormat):
                await self._client.run("decline", *place, bytes(formats.pack_outcome(outcome)))
            else:
                await self._finish(job_id, lease, outcome)
            return None
