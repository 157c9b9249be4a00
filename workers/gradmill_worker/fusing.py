"""Finding the jobs, among those that arrived together, that can be computed as one batch."""

from collections.abc import Hashable
from contextlib import suppress

from gradmill_engine import fuse_key
from gradmill_protocol.work.estimates import Estimate
from gradmill_queue.jobs import Delivery


def group_for_fusing(deliveries: list[Delivery]) -> list[list[Delivery]]:
    if len(deliveries) == 1:
        return [deliveries]
    groups: dict[Hashable, list[Delivery]] = {}
    for delivery in deliveries:
        groups.setdefault(_key(delivery) or delivery.job.id, []).append(delivery)
    return list(groups.values())


def _key(delivery: Delivery) -> Hashable | None:
    work = delivery.job.work
    # A redelivered job may be what killed its last worker.
    if isinstance(work, Estimate) and delivery.count == 1:
        with suppress(Exception):  # Then it runs alone, meets the same error, and reports it.
            key = fuse_key(work)
            hash(key)
            return key
    return None
