"""The record store: everything that is kept between requests, whatever its kind.

A record has a small `head`, which lists show, a `body` of any size, and a log of `entries` that
only grows. All three are bytes, whose format is up to the kind.
"""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

import msgspec

from gradmill_queue.formats import Packed
from gradmill_queue.jobs import new_id
from gradmill_queue.quotas import Quota

T = TypeVar("T")

ABSENT = ""
"""The version of a record that does not exist."""
NEVER = 253_402_300_799.0
"""The expiry of a record that stays until it is deleted: the last second of the year 9999."""


class Key(NamedTuple):
    """Where a record lies. Another owner's record with the same id is out of reach."""

    kind: str
    owner: str
    id: str


class Record(msgspec.Struct, kw_only=True):
    id: str
    version: str
    """New with every `put`, and never used twice. Appending leaves it as it is."""
    quota: Quota
    created_at: float
    expires_at: float
    count: int = 0
    """How many entries it has, whether or not they were read."""
    head: bytes = b""
    body: Packed = b""
    entries: list[bytes] = []


class Terms(msgspec.Struct, kw_only=True):
    """Of a change to a record. It is made only at the version and the count that are given."""

    if_version: str | None = None
    if_count: int | None = None
    ttl_s: float | None = None
    """Without it a record keeps its expiry, and a new one has none."""

    def hold_for(self, version: str, count: int) -> bool:
        return self.if_version in (None, version) and self.if_count in (None, count)


class Put(Terms):
    """A record's new contents, with no entries."""

    quota: Quota
    head: Packed
    body: Packed = b""
    shared: bool = False
    """Whether the owner must leave room for others."""
    if_written: "Write | None" = None
    """Sent just before this one, so that Redis syncs once for both. No other store takes it."""
    id: str = msgspec.field(default_factory=new_id)

    @property
    def size(self) -> int:
        return len(self.head) + len(self.body)


Write = tuple[Key, Put]


class Append(Terms):
    entry: Packed
    spare: int = 0
    """There must be room for this many more bytes too."""

    @property
    def room(self) -> int:
        return len(self.entry) + self.spare


class Page(NamedTuple, Generic[T]):
    items: list[T]
    next: int | None
    """The `before` that gives the next page, or None after the last."""


class RecordStore(ABC):
    """Each method is atomic, and raises the 503 error while the store cannot be reached."""

    @property
    def durable(self) -> bool:
        """Whether a study survives a crash of whatever holds it."""
        return True

    @abstractmethod
    async def put(self, key: Key, put: Put) -> float | None:
        """Create or replace a record, and return its expiry, or None if its terms do not hold.

        Raises 429 without room in its quota, or 413 if it could never fit.
        """

    @abstractmethod
    async def append(self, key: Key, append: Append) -> int | None:
        """Add an entry, and return the new count once it is on disk. Raises 429 without room.

        Returns None if there is no such record, or if its terms do not hold.
        """

    async def flush(self, key: Key) -> None:  # noqa: B027
        """Wait until a record is on disk, in a store whose `put` may return before that."""

    @abstractmethod
    async def get(
        self, key: Key, *, body: bool = True, entries_from: int | None = None
    ) -> Record | None:
        """A record, with its entries from that index on if one is given."""

    @abstractmethod
    async def list(
        self, kind: str, owner: str, limit: int, before: int | None = None
    ) -> Page[Record]:
        """Newest first, without bodies. Records that were put into `repeats` are left out."""

    @abstractmethod
    async def delete(self, key: Key) -> bool:
        """Whether there was such a record."""

    @abstractmethod
    async def transfer(self, key: Key, owner: str) -> bool:
        """Hand a study or a run to another owner. False if it is gone, or its id is taken there."""
