"""The four bounded stores, and the rule that shares each among owners."""

from typing import Literal

import msgspec

from gradmill_queue.jobs import Usage
from gradmill_queue.settings import QueueSettings

Store = Literal["queue", "asks", "results", "repeats"]
Shortage = Literal["full", "share"]


class Bound(msgspec.Struct, frozen=True):
    entries: int
    bytes: int

    def shortage(self, total: Usage, own: Usage | None, size: int) -> Shortage | None:
        """Why one more entry does not fit. `own` is the owner's usage, where others exist.

        Past its first entry, an owner may hold no more than it leaves free. So one busy owner
        stops at a half and two at a third each, and a newcomer finds room.
        """
        free_entries, free_bytes = self.entries - total.entries - 1, self.bytes - total.bytes - size
        if free_entries < 0 or free_bytes < 0:
            return "full"
        if own and own.entries and (own.entries >= free_entries or own.bytes + size > free_bytes):
            return "share"
        return None


def bounds_of(settings: QueueSettings) -> dict[Store, Bound]:
    results = Bound(settings.max_results, settings.max_result_bytes)
    return {
        "queue": Bound(settings.max_queue_jobs, settings.max_queue_bytes),
        "asks": Bound(settings.max_asks, settings.max_ask_bytes),
        "results": results,
        "repeats": results,
    }
