"""Samples to choose among: variations of good ones, and fresh ones."""

import math

import numpy as np
from numpy.random import Generator

from gradmill_protocol.studies.rows import StudyRows
from gradmill_protocol.wire.tensors import Array

# The usual move of an ordered variable, as shares of its range: from fine to coarse.
_LEAST_MOVE, _LARGEST_MOVE = 0.01, 0.6
_MOST_EXTRA_CHANGES = 8


class Candidates:
    """Gives samples that are not pending, nor, in a deterministic study, known."""

    def __init__(self, rows: StudyRows, pending: Array, rng: Generator) -> None:
        self._rows, self._rng, self._definition = rows, rng, rows.definition
        self._sizes = np.array(rows.definition.sizes)
        self._ordered = np.array(rows.definition.ordered)
        self._taken = set(rows.definition.keys(pending))
        # A variable is changed in proportion to the choices that it offers.
        choices = np.where(self._ordered, np.minimum(self._sizes - 1, 4), self._sizes - 1)
        self._shares = np.cumsum(np.sqrt(choices)) / max(np.sqrt(choices).sum(), 1)
        self.outcomes = math.prod(rows.definition.sizes)

    def take(self, samples: Array) -> None:
        self._taken.update(self._definition.keys(samples))

    def forget_pending(self) -> None:
        self._taken.clear()

    def around(self, centre: Array, count: int, extra: float) -> Array:
        """About `count` variations, with more than `extra` changes if few such are left."""
        found = self.changed(centre[None], count, extra)
        found = self.available(np.concatenate([centre[None], found]))
        while len(found) < count // 2 and extra < min(_MOST_EXTRA_CHANGES, len(centre)):
            extra = 2 * extra + 0.5
            more = self.changed(centre[None], count, extra)
            found = self.available(np.concatenate([found, more]))
        return found if len(found) else self.fresh(count)

    def available(self, samples: Array) -> Array:
        """Those of `samples` that may be suggested, each once."""
        places = {key: row for row, key in enumerate(self._definition.keys(samples))}
        samples = samples[list(places.values())]
        return np.asarray(samples[self.allows(samples)])

    def allows(self, samples: Array) -> Array:
        """[samples]: whether each may be suggested."""
        free = np.array([key not in self._taken for key in self._definition.keys(samples)], bool)
        return free & (self._rows.find(samples) < 0) if self._definition.deterministic else free

    def changed(self, parents: Array, count: int, extra_changes: float) -> Array:
        """Copies of `parents`, each with 1 + Poisson(`extra_changes`) variables changed.
        They need not be available."""
        rng = self._rng
        samples = parents[np.arange(count) % len(parents)]
        rows = np.repeat(np.arange(count), 1 + rng.poisson(extra_changes, count))
        # Evenly spaced draws try more of the variables than independent ones would.
        draws = (rng.permutation(len(rows)) + rng.random()) / len(rows)
        variables = np.searchsorted(self._shares[:-1], draws, "right")
        sizes, old = self._sizes[variables], samples[rows, variables].astype(np.int64)
        new = (old + 1 + rng.integers(np.maximum(sizes - 1, 1))) % sizes
        if (ordered := self._ordered[variables]).any():
            share = _LEAST_MOVE * (_LARGEST_MOVE / _LEAST_MOVE) ** rng.random(len(rows))
            move = np.ceil(share * (sizes - 1)).astype(np.int64) * rng.choice([-1, 1], len(rows))
            new = np.where(ordered, np.clip(old + move, 0, sizes - 1), new)
        samples[rows, variables] = new
        return samples

    def fresh(self, count: int) -> Array:
        """`count` samples at random, or all that are left."""
        rng, dtype = self._rng, self._definition.dtype
        used = len(self._taken) + len(self._rows.outcomes) * self._definition.deterministic
        if self.outcomes <= 2 * (used + count):
            strides = self.outcomes // np.cumprod(self._sizes)
            everything = (np.arange(self.outcomes)[:, None] // strides % self._sizes).astype(dtype)
            return rng.permutation(self.available(everything))[:count]
        found = np.zeros((0, len(self._sizes)), dtype)
        while len(found) < count:
            drawn = rng.integers(self._sizes, size=(2 * count, len(self._sizes))).astype(dtype)
            found = self.available(np.concatenate([found, drawn]))
        return found[:count]
