"""The one record of a request's rows and what is known about each, and the entries of its log.

A callback and a tell are two ways to get entries. A job's record, or an ask's, stores them, and
whoever goes on with the request records them in a new ledger.
"""

from typing import ClassVar, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gradmill_engine import Answer
from gradmill_protocol.wire.errors import Conflict, InvalidRequest
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work import upgrades
from gradmill_protocol.work.plans import EstimationPlan
from gradmill_protocol.work.stored import Upgrades


class Finishing(Struct):
    """A lock that rejects partial tells for as long as a final tell's job lasts."""

    job: str


class Bookmark(Struct):
    """Where a job stood at one call, so that another worker can go on from there."""

    estimation: int
    """Which of the job's: a comparison has many."""
    plan: EstimationPlan
    calls_made: int
    next_call_rows: int


class Entry(Struct):
    """What one call or tell said of some rows. A null reward is NaN."""

    upgrades: ClassVar[Upgrades] = upgrades.ENTRY

    rows: np.ndarray
    """Their numbers, ascending."""
    rewards: np.ndarray
    gradients: np.ndarray | None = None
    fill: float = np.nan
    """What a null earns. NaN drops its row."""
    fingerprints: np.ndarray | None = None
    """Of a call's rows, which a resumed job draws again."""
    samples: np.ndarray | None = None
    """A call's rows themselves, where a study must get them."""
    bookmark: Bookmark | None = None
    finishing: Finishing | None = None

    @property
    def failed(self) -> Array:
        """[rows]: whether each has a null."""
        return np.asarray(np.isnan(self.rewards).any(tuple(range(1, self.rewards.ndim))))

    @property
    def null(self) -> Array:
        """[rows]: whether each has nothing but nulls."""
        return np.asarray(np.isnan(self.rewards).all(tuple(range(1, self.rewards.ndim))))

    def select(self, chosen: Array | slice) -> Self:
        arrays = {name: getattr(self, name) for name in self.__struct_fields__}
        return replace(self, **{n: a[chosen] for n, a in arrays.items() if type(a) is np.ndarray})


class Ledger:
    """Rows are numbered in the order in which they were asked. Each is open until it is recorded,
    and leaves the ledger when it is taken."""

    def __init__(self, rows: int = 0) -> None:
        self._first = 0
        self._open, self._paid = np.ones((2, rows), bool)
        self._fills = np.zeros(rows)
        # Only entries that hold a number are kept. A null cannot know how many columns there are,
        # and widening it could take far more memory than the caller sent.
        self._listed: list[Entry] = []
        self._columns: tuple[int, ...] | None = None

    def extend(self, count: int) -> Array:
        """Open this many more rows, and return their numbers."""
        end, more = self._first + len(self._open), np.ones(count, bool)
        self._open, self._paid = np.append(self._open, more), np.append(self._paid, more)
        self._fills = np.append(self._fills, np.zeros(count))
        return np.arange(end, end + count)

    def open_rows(self, among_first: int | None = None) -> Array:
        return self._first + np.flatnonzero(self._open[:among_first])

    def is_open(self, rows: Array) -> Array:
        return np.asarray(self._open[rows - self._first])

    def news(self, told: Entry) -> Entry:
        """Those of the rows that are open, once each and in order. Raises 409 if a row is given
        two rewards."""
        self._check_columns(told.rewards)
        rows, firsts, first_of = np.unique(told.rows, return_index=True, return_inverse=True)
        _require_same(told.rows, told.rewards, told.rewards[firsts[first_of]])
        if (again := ~self.is_open(rows)).any():
            repeats = told.select(firsts[again])
            found, earlier = self.look_up(repeats.rows)
            _require_same(repeats.rows[found], repeats.rewards[found], earlier)
            _require_same(repeats.rows[~found], repeats.rewards[~found], np.full(1, np.nan))
        return told.select(firsts[~again])

    def expect_columns(self, rewards: Array) -> bool:
        """Hold all later rewards to the width of these, if they hold a number. Says if they do."""
        if has_number := self._check_columns(rewards):
            self._columns = rewards.shape[1:]
        return has_number

    def record(self, entry: Entry, *, paid: bool = True) -> None:
        """The entry's rows must be open."""
        if self.expect_columns(entry.rewards):
            self._listed.append(Entry(entry.rows, entry.rewards, entry.gradients))
        places = entry.rows - self._first
        self._open[places], self._paid[places] = False, paid
        self._fills[places[entry.failed]] = entry.fill

    def look_up(self, rows: Array) -> tuple[Array, Array]:
        """Which of the rows are `listed`, and the rewards of those."""
        listed = self.listed()
        places = np.searchsorted(listed.rows, rows)
        found = np.append(listed.rows, -1)[places] == rows
        return found, listed.rewards[places[found]]

    def listed(self) -> Entry:
        """The recorded rows as one entry. It may leave out null ones."""
        if len(entries := self._listed) > 1:
            rows, rewards, gradients = (
                None if parts[0] is None else np.concatenate(parts)
                for parts in zip(*((e.rows, e.rewards, e.gradients) for e in entries), strict=True)
            )
            assert rows is not None and rewards is not None
            self._listed = [Entry(rows, rewards, gradients).select(rows.argsort(kind="stable"))]
        return self._listed[0] if self._listed else Entry(np.empty(0, np.int64), np.empty(0))

    def take(self, count: int) -> Answer:
        """The answer for the oldest `count` rows, none of which may be open."""
        listed, first = self.listed(), self._first
        split = int(np.searchsorted(listed.rows, first + count))
        taken = listed.select(slice(split))
        self._listed = [listed.select(slice(split, None))] if split < len(listed.rows) else []
        fills, paid = self._fills[:count], self._paid[:count]
        self._first, self._open = first + count, self._open[count:]
        self._fills, self._paid = self._fills[count:], self._paid[count:]
        rows = None if split == count else taken.rows - first
        return Answer(taken.rewards, taken.gradients, rows, fills, None if paid.all() else paid)

    def _check_columns(self, rewards: Array) -> bool:
        """Whether they hold a number. Only `per_example` leaves their width to the caller."""
        if np.isnan(rewards).all():
            return False
        if self._columns not in (None, rewards.shape[1:]):
            fewer, more = sorted([*(self._columns or ()), *rewards.shape[1:]])
            raise InvalidRequest(
                f"Some rows have rewards for {fewer} examples and others for {more}. Score all of "
                "a problem's rows on the one minibatch that its `minibatch_seeds` entry gives."
            )
        return True


def _require_same(rows: Array, rewards: Array, earlier: Array) -> None:
    if not len(rows):
        return
    rewards, earlier = rewards.reshape(len(rewards), -1), earlier.reshape(len(earlier), -1)
    if np.isnan(rewards).all():
        rewards = rewards[:, :1]
    same = ((rewards == earlier) | (np.isnan(rewards) & np.isnan(earlier))).all(1)
    if not same.all():
        raise Conflict(
            f"Row {rows[same.argmin()]} has been told another reward. Send each row's first "
            "reward again, or make a new ask."
        )
