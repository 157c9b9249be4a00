"""What each class of record may take up, and the rule that shares it among owners."""

from typing import Literal

import msgspec

from gradmill_queue.settings import QueueSettings

Quota = Literal["queue", "asks", "results", "repeats", "failures", "studies"]
Shortage = Literal["full", "share"]


class Usage(msgspec.Struct, frozen=True):
    entries: int = 0
    bytes: int = 0


class Bound(msgspec.Struct, frozen=True):
    entries: int
    bytes: int
    evicts: bool = False
    """Nothing is refused. An owner's oldest records make way for its newest."""

    def shortage(self, total: Usage, own: Usage | None, more: Usage) -> Shortage | None:
        """Why `more` does not fit. `own` is the owner's usage, where other owners exist.

        Past its first entry, an owner may hold no more than it leaves free. So one busy owner
        stops at a half and two at a third each, and a newcomer finds room.
        """
        free_entries = self.entries - total.entries - more.entries
        free_bytes = self.bytes - total.bytes - more.bytes
        if free_entries < 0 or free_bytes < 0:
            return "full"
        if own is None or not own.entries:
            return None
        too_many = more.entries and own.entries >= free_entries
        return "share" if too_many or own.bytes + more.bytes > free_bytes else None


def bounds_of(settings: QueueSettings) -> dict[Quota, Bound]:
    delivered = Bound(settings.max_results, settings.max_result_bytes, evicts=True)
    return {
        "queue": Bound(settings.max_queue_jobs, settings.max_queue_bytes),
        "asks": Bound(settings.max_asks, settings.max_ask_bytes),
        "results": Bound(settings.max_results, settings.max_result_bytes),
        "repeats": delivered,
        "failures": delivered,
        "studies": Bound(settings.max_studies, settings.max_study_bytes),
    }
