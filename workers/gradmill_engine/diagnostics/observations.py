"""What a problem's rows and rewards showed, whichever estimator chose them."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.backend.arrays import Light, as_tensor, library_of, light
from gradmill_engine.interface import Rows
from gradmill_protocol.work.layout import REALS, Layout

ENOUGH_DISTINCT = 8

_NO_SAMPLE = torch.iinfo(torch.int64).max
# Hashing this many rows usually finds enough distinct ones, and spares hashing the rest.
_GLANCE_ROWS = 2 * ENOUGH_DISTINCT
_WORTH_A_GLANCE = 4096


@dataclass(slots=True)
class Observations:
    """For the B problems of a chunk, and merged over their chunks."""

    expected: Light
    """The weighted sum of rewards."""
    lowest: Light
    highest: Light
    evaluations: Light | int
    samples: Light | int
    """Hashes [B, N] of samples, or for all problems a number that are known to be distinct."""

    @classmethod
    def of(cls, rows: Rows, rewards: Tensor, evaluations: Tensor | None, layout: Layout) -> Self:
        """`evaluations` [B] is given where it differs from the number of live rows."""
        low = high = values = light(rewards)
        library, spent = library_of(values), values.shape[1]
        live = None if rows.live is None else light(rows.live)
        if live is not None:
            low, high = (
                library.where(live, values, math.inf),
                library.where(live, values, -math.inf),
            )
            spent = live.sum(1)
        # Real-valued rows never repeat.
        samples = values.shape[1]
        if rows.samples is not None and layout.distribution not in REALS:
            binary = layout.distribution == "bernoulli"
            samples = _identify(rows.samples, live if rows.points is None else None, binary)
        weights = light(rows.weights) if isinstance(rows.weights, Tensor) else rows.weights
        spent = spent if evaluations is None else light(evaluations)
        expected = (values * weights).sum(1)
        return cls(expected, library.amin(low, 1), library.amax(high, 1), spent, samples)

    def merge(self, later: Self) -> Self:
        library, both = library_of(self.expected), (self.samples, later.samples)
        if known := [count for count in both if isinstance(count, int)]:
            samples = sum(known)
        else:
            samples = light(_a_few_distinct(as_tensor(library.concatenate(both, 1))))
        return type(self)(
            self.expected + later.expected,
            library.minimum(self.lowest, later.lowest),
            library.maximum(self.highest, later.highest),
            self.evaluations + later.evaluations,
            samples,
        )

    def distinct(self) -> Light | int:
        """How many different samples were seen: right up to ENOUGH_DISTINCT."""
        return self.samples if isinstance(self.samples, int) else _count_distinct(self.samples)


def _identify(samples: Tensor, live: Light | None, binary: bool) -> Light | int:
    # Only on a CPU: looking at the outcome would make CUDA wait.
    worth_a_glance = samples.is_cpu and live is None and samples.numel() >= _WORTH_A_GLANCE
    if worth_a_glance and (
        _count_distinct(_hash(samples, _GLANCE_ROWS, binary)).min() >= ENOUGH_DISTINCT
    ):
        return ENOUGH_DISTINCT
    hashes = _hash(samples, None, binary)
    return hashes if live is None else library_of(hashes).where(live, hashes, _NO_SAMPLE)


def _count_distinct(hashes: Light) -> Light:
    ordered: Light = hashes.sort(dim=1).values if isinstance(hashes, Tensor) else np.sort(hashes)
    return (ordered[:, 1:] != ordered[:, :-1]).sum(1) + (ordered[:, -1] != _NO_SAMPLE)


def _a_few_distinct(hashes: Tensor) -> Tensor:
    ordered = hashes.sort(dim=1).values
    ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], _NO_SAMPLE)
    return ordered.topk(min(ENOUGH_DISTINCT, ordered.shape[1]), largest=False).values


def _hash(samples: Tensor, rows: int | None, binary: bool) -> Light:
    """int64, for the first `rows`. A collision is rare, and only makes the status more cautious."""
    problems, _, variables = samples.shape
    if binary and samples.is_floating_point():
        multipliers = _multipliers(variables, samples.device, torch.float64).expand(problems, 1, -1)
        return light(torch.bmm(multipliers, samples[:, :rows].mT)[:, 0].long())
    values = light(samples.long())[:, :rows]
    if variables == 1:
        return values[..., 0]
    return (values * light(_multipliers(variables, samples.device, torch.int64))).sum(-1)


@lru_cache(maxsize=8)
def _multipliers(variables: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """As floats they sum to under 2^53, so that a sum is exact in any order."""
    end = 2**53 // variables if dtype.is_floating_point else 2**62
    fixed = torch.Generator().manual_seed(0)
    return torch.randint(end, (variables,), generator=fixed).to(device, dtype)
