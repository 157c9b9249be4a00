"""The rows of an ask that have been told so far. Each partial tell is an entry of its record."""

import asyncio
import time
from functools import lru_cache
from typing import ClassVar

import numpy as np
from msgspec import Struct

from gradmill_engine import Answer
from gradmill_protocol.wire.answers import Expected
from gradmill_protocol.wire.errors import Conflict
from gradmill_protocol.wire.examples import equally_wide
from gradmill_protocol.wire.tensors import Array
from gradmill_protocol.work.stored import Upgrades
from gradmill_queue import formats


class Finishing(Struct):
    """A tell is finishing the ask as it stands. If it fails, it says so with a time of 0."""

    job: str
    until: float
    """Its deadline, in case nobody is left to say so."""


class ToldRows(Struct):
    """One tell. A null reward is NaN, and `fill` is what it earns: NaN again, to drop its row."""

    upgrades: ClassVar[Upgrades] = ()

    rows: np.ndarray
    rewards: np.ndarray
    gradients: np.ndarray | None
    fill: float
    finishing: Finishing | None = None
    """Only with no rows."""

    def select(self, chosen: Array) -> "ToldRows":
        gradients = None if self.gradients is None else self.gradients[chosen]
        return ToldRows(self.rows[chosen], self.rewards[chosen], gradients, self.fill)


class Tally:
    """The rewards in an ask's first `entries`. It spares each tell reading all earlier ones."""

    def __init__(self, rows: int) -> None:
        self.lock = asyncio.Lock()
        self.entries = 0
        self.answered = np.zeros(rows, bool)
        self._rewards: Array | None = None
        self._finishing_until: dict[str, float] = {}

    @property
    def finishing(self) -> bool:
        return max(self._finishing_until.values(), default=0) > time.time()

    def add(self, entries: list[bytes]) -> None:
        for entry in entries:
            told = formats.unpack(entry, ToldRows)
            self.entries += 1
            if told.finishing:
                self._finishing_until[told.finishing.job] = told.finishing.until
            if not len(told.rows):
                continue
            if self._rewards is None:
                self._rewards = np.empty((len(self.answered), *told.rewards.shape[1:]))
            self._rewards, rewards = equally_wide([self._rewards, told.rewards])
            self._rewards[told.rows], self.answered[told.rows] = rewards, True

    def new_in(self, told: ToldRows) -> ToldRows:
        """Each row that had no reward yet, once. Raises 409 if a row is given two."""
        rows, firsts, first_of = np.unique(told.rows, return_index=True, return_inverse=True)
        require_same(told.rows, told.rewards, told.rewards[firsts][first_of])
        again = self.answered[rows]
        if self._rewards is not None:
            require_same(rows[again], told.rewards[firsts[again]], self._rewards[rows[again]])
        return told.select(firsts[~again])


@lru_cache(maxsize=32)
def tally_of(ask_id: str, version: str, rows: int) -> Tally:
    """Entries only grow, so a tally stays true of its record's version in any process."""
    return Tally(rows)


def require_same(rows: Array, rewards: Array, earlier: Array) -> None:
    rewards, earlier = equally_wide([rewards, earlier])
    equal = (rewards == earlier) | (np.isnan(rewards) & np.isnan(earlier))
    same = equal.all(tuple(range(1, equal.ndim)))
    if not np.all(same):
        raise Conflict(
            f"Row {rows[same.argmin()]} has been told another reward. Send each row's first "
            "reward again, or make a new ask."
        )


def assemble(shape: Expected, tells: list[ToldRows], fill: float) -> tuple[Answer, Array]:
    """The whole ask's answer, and each row's fill. A row never told is NaN, with this `fill`."""
    tells = [told for told in tells if len(told.rows)]
    given = equally_wide([told.rewards for told in tells])
    per_row = given[0].shape[1:] if tells else ()
    rewards, fills = np.full((shape.rows, *per_row), np.nan), np.full(shape.rows, fill)
    gradients = None if shape.point_shape is None else np.zeros((shape.rows, *shape.point_shape))
    for told, earned in zip(tells, given, strict=True):
        rewards[told.rows], fills[told.rows] = earned, told.fill
        if gradients is not None:
            gradients[told.rows] = told.gradients
    return Answer(rewards, gradients), fills
