"""What a problem's rows and rewards showed, whichever estimator chose them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.method import Rows
from gradmill_protocol.layout import REALS, Layout

ENOUGH_DISTINCT = 8

_NO_SAMPLE = torch.iinfo(torch.int64).max
# Hashing this many rows usually finds enough distinct ones, and spares hashing the rest.
_GLANCE_ROWS = 2 * ENOUGH_DISTINCT
_WORTH_A_GLANCE = 4096


@dataclass(slots=True)
class Observations:
    """For the B problems of a chunk, and merged over their chunks."""

    expected: Tensor
    """The weighted sum of rewards."""
    lowest: Tensor
    highest: Tensor
    evaluations: Tensor | int
    samples: Tensor | int
    """Hashes [B, N] of samples, or for all problems a number that are known to be distinct."""

    @classmethod
    def of(cls, rows: Rows, rewards: Tensor, evaluations: Tensor | None, layout: Layout) -> Self:
        """`evaluations` [B] is given where it differs from the number of live rows."""
        spent: Tensor | int = rewards.shape[1]
        if rows.live is None:
            lowest, highest = torch.aminmax(rewards, dim=1)
        else:
            lowest = rewards.masked_fill(~rows.live, torch.inf).amin(1)
            highest = rewards.masked_fill(~rows.live, -torch.inf).amax(1)
            spent = rows.live.sum(1)
        # Real-valued rows never repeat.
        samples: Tensor | int = rewards.shape[1]
        if rows.samples is not None and layout.distribution not in REALS:
            live = rows.live if rows.points is None else None
            samples = _identify(rows.samples, live, layout.distribution == "bernoulli")
        expected = (rewards * rows.weights).sum(1)
        return cls(
            expected, lowest, highest, spent if evaluations is None else evaluations, samples
        )

    def merge(self, later: Self) -> Self:
        mine, theirs = self.samples, later.samples
        samples: Tensor | int
        if isinstance(mine, Tensor) and isinstance(theirs, Tensor):
            samples = _a_few_distinct(torch.cat([mine, theirs], 1))
        else:
            samples = sum(known for known in (mine, theirs) if isinstance(known, int))
        return type(self)(
            self.expected + later.expected,
            torch.minimum(self.lowest, later.lowest),
            torch.maximum(self.highest, later.highest),
            self.evaluations + later.evaluations,
            samples,
        )

    def distinct(self) -> Tensor | int:
        """How many different samples were seen: right up to ENOUGH_DISTINCT."""
        return self.samples if isinstance(self.samples, int) else _count_distinct(self.samples)


def _identify(samples: Tensor, live: Tensor | None, binary: bool) -> Tensor | int:
    # Only on a CPU: looking at the outcome would make CUDA wait.
    if samples.is_cpu and live is None and samples.numel() >= _WORTH_A_GLANCE:
        counts = _count_distinct(_hash(samples[:, :_GLANCE_ROWS], binary))
        if counts.numpy().min() >= ENOUGH_DISTINCT:
            return ENOUGH_DISTINCT
    hashes = _hash(samples, binary)
    return hashes if live is None else hashes.masked_fill(~live, _NO_SAMPLE)


def _count_distinct(hashes: Tensor) -> Tensor:
    if not hashes.is_cpu:
        return (_a_few_distinct(hashes) != _NO_SAMPLE).sum(1)
    # numpy sorts short rows several times faster.
    ordered = np.sort(hashes.numpy())
    changes = (ordered[:, 1:] != ordered[:, :-1]).sum(1)
    return torch.from_numpy(changes + (ordered[:, -1] != _NO_SAMPLE))


def _a_few_distinct(hashes: Tensor) -> Tensor:
    ordered = hashes.sort(dim=1).values
    ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], _NO_SAMPLE)
    return ordered.topk(min(ENOUGH_DISTINCT, ordered.shape[1]), largest=False).values


def _hash(samples: Tensor, binary: bool) -> Tensor:
    """int64 [B, N]. A collision is rare, and would only make the status more cautious."""
    variables = samples.shape[-1]
    if variables == 1:
        return samples[..., 0].long()
    if binary and samples.is_floating_point():
        multipliers = _multipliers(variables, samples.device, torch.float64)
        return torch.bmm(multipliers.expand(len(samples), 1, -1), samples.mT)[:, 0].long()
    return (samples.long() * _multipliers(variables, samples.device, torch.int64)).sum(-1)


@lru_cache(maxsize=8)
def _multipliers(variables: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """As floats they sum to under 2^53, so that a sum is exact in any order."""
    end = 2**53 // variables if dtype.is_floating_point else 2**62
    fixed = torch.Generator().manual_seed(0)
    return torch.randint(end, (variables,), generator=fixed).to(device, dtype)
