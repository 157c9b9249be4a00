"""A bounded store's accounts, for the in-process queue. `redis/lua/stores.lua` is its twin."""

from collections import OrderedDict

from gradmill_queue.bounds import Bound, Shortage
from gradmill_queue.jobs import Usage

_NOTHING = Usage(0, 0)


class Ledger:
    def __init__(self, bound: Bound) -> None:
        self.total = _NOTHING
        self._bound = bound
        self._lines: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self._by_owner: dict[str, Usage] = {}

    def shortage(self, owner: str, shared: bool, size: int) -> Shortage | None:
        return self._bound.shortage(self.total, self._by_owner.get(owner) if shared else None, size)

    def oldest(self) -> str | None:
        return next(iter(self._lines), None)

    def charge(self, record: str, owner: str, size: int) -> None:
        self._lines[record] = (owner, size)
        self._count(owner, 1, size)

    def refund(self, record: str) -> int:
        """Take a record off the books, and return its size."""
        owner, size = self._lines.pop(record)
        self._count(owner, -1, -size)
        return size

    def _count(self, owner: str, entries: int, size: int) -> None:
        self.total = Usage(self.total.entries + entries, self.total.bytes + size)
        own = self._by_owner.pop(owner, _NOTHING)
        if own.entries + entries:
            self._by_owner[owner] = Usage(own.entries + entries, own.bytes + size)
