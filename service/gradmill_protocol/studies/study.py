"""A study: its stored head and log, what the log adds up to, and what may be appended next.

The log only grows. The head has one version, and all kinds of entry share another: see `stored`.
"""

import heapq
import math
import time
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct, structs
from msgspec.structs import replace

from gradmill_protocol.studies.rows import Definition, StudyRows
from gradmill_protocol.studies.variables import same_reward
from gradmill_protocol.wire.encoding import rfc3339
from gradmill_protocol.wire.errors import Conflict
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.stored import Upgrades

# Version 2 only added fields with defaults. An older server would ignore them, and so must refuse.
_UPGRADES: Upgrades = (dict,)

_BYTES_PER_STUDY, _BYTES_PER_KEY, _BYTES_PER_ROW = 4096, 240, 36


class Head(Struct):
    upgrades: ClassVar[Upgrades] = _UPGRADES

    name: str
    definition: Definition
    id: str
    """Tells a study from an earlier one of the same name, which was deleted."""
    created_at: float

    def document(self) -> dict[str, Any]:
        definition = structs.asdict(self.definition)
        if variables := definition.pop("variables"):
            definition["variables"] = [variable.document() for variable in variables]
        return {"name": self.name, **definition, "created_at": rfc3339(self.created_at)}


class _Entry(Struct):
    upgrades: ClassVar[Upgrades] = _UPGRADES


class Added(_Entry, tag="added"):
    """Evaluations: `samples` is [rows, variables], and a reward of NaN marks a failure."""

    samples: np.ndarray
    rewards: np.ndarray
    key: str | None = None
    """Names the request that added them, so that a repeat adds nothing."""
    digest: str = ""
    """Of that request's rows."""
    coordinates: np.ndarray | None = None
    """[rows, variables]: the settings as sent. Without them, they are those of the grid."""
    replace: bool = False
    """Whether these rows replace all earlier ones with the same settings."""


class Suggested(_Entry, tag="suggested"):
    """Rows that are pending until they are added or released, or `until` has passed."""

    samples: np.ndarray
    until: float


class Released(_Entry, tag="released"):
    """Suggested rows that nobody is going to evaluate."""

    samples: np.ndarray


class Reserved(_Entry, tag="reserved"):
    """Room for the rows that an ask or a job may add."""

    request: str
    rows: int
    at: float


class Ended(_Entry, tag="ended"):
    """These requests need their reservations no longer."""

    requests: list[str]


Entry: TypeAlias = Added | Suggested | Released | Reserved | Ended


class _Pending(NamedTuple):
    until: float
    suggested_at: int


class _Column:
    """An array that grows at its end, so that views of its start stay valid."""

    def __init__(self, dtype: type[np.generic], *shape: int) -> None:
        self._buffer, self._length = np.empty((0, *shape), dtype), 0

    def __len__(self) -> int:
        return self._length

    @property
    def values(self) -> Array:
        return self._buffer[: self._length]

    def extend(self, values: Array | list[int]) -> None:
        end = self._length + len(values)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, (end + end // 2, *self._buffer.shape[1:]))
        self._buffer[self._length : end] = values
        self._length = end

    def blank(self, places: list[int]) -> None:
        """Set these to NaN, in a copy, so that earlier views keep their values."""
        self._buffer = self._buffer.copy()
        self._buffer[places] = np.nan


class Study:
    def __init__(self, head: Head) -> None:
        self.head = head
        self.definition = head.definition
        self.entries = 0
        self.reserved: dict[str, Reserved] = {}
        self._index: dict[bytes, int] = {}
        self._outcomes = _Column(self.definition.dtype, len(self.definition.sizes))
        self._outcome_of = _Column(np.int64)
        self._rewards = _Column(np.float64)
        self._suggested = _Column(np.int64)
        self._coordinates = _Column(np.float64, len(self.definition.variables))
        self._latest: dict[bytes, float] = {}
        """By `_identities`: the latest reward as sent, which is NaN only if there is no other."""
        self._failures: dict[bytes, list[int]] = {}
        """The failed rows that no reward has replaced. They rise, so each list is a heap."""
        self._replaced = _Column(np.int64)
        self._pending: dict[bytes, list[_Pending]] = {}
        self._digests: dict[str, str] = {}

    @property
    def rows(self) -> StudyRows:
        columns = self._outcomes, self._outcome_of, self._rewards, self._suggested
        values = (column.values for column in (*columns, self._coordinates, self._replaced))
        return StudyRows(self.definition, self._index, *values)

    @property
    def evaluations(self) -> int:
        return len(self._rewards) - len(self._replaced)

    @property
    def memory_bytes(self) -> int:
        keys = len(self._index) + len(self._digests) + len(self._pending) + len(self.reserved)
        # Outcomes are held as an array with room to grow, and again as keys.
        variables = len(self.definition.sizes)
        arrays = 3 * (self._outcomes.values.nbytes + self._coordinates.values.nbytes)
        arrays += _BYTES_PER_ROW * len(self._rewards)
        return arrays + _BYTES_PER_KEY * keys + _BYTES_PER_STUDY + 16 * variables

    def counts(self) -> dict[str, Any]:
        failed = int(np.isnan(self._rewards.values).sum()) - len(self._replaced)
        pending = len(self.pending(time.time()))
        return {"evaluations": self.evaluations, "failed": failed, "pending": pending}

    def describe(self) -> dict[str, Any]:
        return self.head.document() | self.counts()

    def listed(self, start: int, count: int) -> Array:
        """The places in `rows` of up to `count` rows from `start`, less the replaced ones."""
        places = np.delete(np.arange(len(self._rewards)), self._replaced.values)
        return places[places >= start][:count]

    def pending(self, now: float) -> Array:
        """[rows, variables], oldest first."""
        keys = [key for key, each in self._pending.items() for one in each if one.until > now]
        samples = np.frombuffer(b"".join(keys), self.definition.dtype)
        return samples.reshape(-1, len(self.definition.sizes))

    def apply(self, entry: Entry) -> None:
        match entry:
            case Added():
                self._add(entry)
            case Suggested():
                pending = _Pending(entry.until, len(self._rewards))
                for key in self.definition.keys(entry.samples):
                    self._pending.setdefault(key, []).append(pending)
            case Released():
                for key in self.definition.keys(entry.samples):
                    self._end_pending(key)
            case Reserved():
                self.reserved[entry.request] = entry
            case Ended():
                for request in entry.requests:
                    self.reserved.pop(request, None)
        self.entries += 1

    def news(self, added: Added, *, keep_stored: bool = False) -> Added | None:
        """The part of `added` that the study lacks, or None.

        Raises 409 for a reward that contradicts a deterministic study, unless `keep_stored`.
        """
        if added.key in self._digests:
            if self._digests[added.key] != added.digest and not keep_stored:
                raise Conflict(
                    "This Idempotency-Key was used with other rows. Use a new key for new rows."
                )
            return None
        if not self.definition.deterministic:
            return added if len(added.rewards) else None
        new: list[int] = []
        earlier: dict[bytes, float] = {}
        stored = {} if added.replace else self._latest
        keys = self._identities(added)
        for row, (key, reward) in enumerate(zip(keys, added.rewards.tolist(), strict=True)):
            known = earlier.get(key, stored.get(key))
            if known is None or (math.isnan(known) and not math.isnan(reward)):
                earlier[key] = reward
                new.append(row)
            elif not (keep_stored or math.isnan(known) or same_reward(reward, known)):
                source = "An earlier row of this request" if key in earlier else "The study"
                raise Conflict(
                    f"rewards[{row}] is {'null' if math.isnan(reward) else reward}. {source} gives "
                    f"that sample {known}, and the study is deterministic. To correct a stored "
                    "row, send `replace`. If the reward is noisy or has changed, use another study."
                )
        if not new and added.key is None:
            return None
        coordinates = None if added.coordinates is None else added.coordinates[new]
        samples, rewards = added.samples[new], added.rewards[new]
        return replace(added, samples=samples, rewards=rewards, coordinates=coordinates)

    def replaced_by(self, added: Added) -> list[int]:
        """The rows that `added` would take the place of, if it has `replace`."""
        if not added.replace:
            return []
        rows = self.rows
        alike = np.isin(rows.outcome_of, rows.find(added.samples), kind="table")
        alike[rows.replaced] = False
        near: list[int] = np.flatnonzero(alike).tolist()
        if not self.definition.variables:
            return near
        identities = set(self._identities(added))
        return [row for row in near if rows.coordinates[row].tobytes() in identities]

    def has_added(self, key: str) -> bool:
        return key in self._digests

    def releasable(self, samples: Array) -> Released | None:
        """Those of the rows that are pending, or None."""
        pending = [key in self._pending for key in self.definition.keys(samples)]
        return Released(samples[pending]) if any(pending) else None

    def _add(self, added: Added) -> None:
        if added.key is not None:
            self._digests[added.key] = added.digest
        keys = self.definition.keys(added.samples)
        identities = self._identities(added) if self.definition.variables else keys
        if replaced := self.replaced_by(added):
            self._rewards.blank(replaced)
            self._replaced.extend(replaced)
            for identity in identities:
                self._latest.pop(identity, None)
                self._failures.pop(identity, None)
        first, firsts = len(self._rewards), []
        suggested_at = [self._end_pending(key) for key in keys]
        for row, reward in enumerate(added.rewards.tolist()):
            key, identity = keys[row], identities[row]
            if key not in self._index:
                self._index[key] = len(self._index)
                firsts.append(row)
            if math.isnan(reward):
                self._latest.setdefault(identity, reward)
                self._failures.setdefault(identity, []).append(first + row)
            else:
                self._latest[identity] = reward
                # A noisy sample that was suggested again is a new evaluation, and no retry. Nor is
                # any row of a history that replaces another.
                is_new = suggested_at[row] >= 0 or added.replace
                if (self.definition.deterministic or not is_new) and self._failures.get(identity):
                    self._replaced.extend([heapq.heappop(self._failures[identity])])
        self._outcomes.extend(added.samples[firsts])
        self._outcome_of.extend([self._index[key] for key in keys])
        self._suggested.extend(suggested_at)
        self._rewards.extend(self.definition.sign * added.rewards)
        self._coordinates.extend(self._coordinates_of(added))

    def _coordinates_of(self, added: Added) -> Array:
        if not self.definition.variables:
            return np.zeros((len(added.samples), 0))
        given = added.coordinates
        return self.definition.coordinates_at(added.samples) if given is None else given

    def _identities(self, added: Added) -> list[bytes]:
        """Equal only for rows with equal settings, whether or not they share a grid point."""
        if not self.definition.variables:
            return self.definition.keys(added.samples)
        return [row.tobytes() for row in self._coordinates_of(added)]

    def _end_pending(self, key: bytes) -> int:
        """Returns the row's `suggested_at`."""
        if (each := self._pending.get(key)) is None:
            return -1
        latest = each.pop()
        if not each or self.definition.deterministic:
            del self._pending[key]
        return latest.suggested_at
