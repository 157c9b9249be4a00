"""What a problem's rows and rewards showed, whichever estimator chose them."""

from functools import lru_cache

import torch
from torch import Tensor

from gradmill_engine.method import Rows
from gradmill_protocol.layout import REALS, Layout

ENOUGH_DISTINCT = 8

_NO_SAMPLE = torch.iinfo(torch.int64).max
# Hashing this many rows usually finds enough distinct ones, and spares hashing the rest.
_GLANCE_ROWS = 2 * ENOUGH_DISTINCT
_WORTH_A_GLANCE = 4096


class Observations:
    """For the B problems of a chunk, gathered over all their chunks."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._figures: Tensor | None = None
        self._hashes: Tensor | None = None
        self._numbered = 0

    def record(self, rows: Rows, rewards: Tensor, evaluations: Tensor | None) -> None:
        """`evaluations` [B] is given where it differs from the number of live rows."""
        if rows.live is None:
            lowest, highest = torch.aminmax(rewards, dim=1)
            spent = torch.full_like(lowest, rewards.shape[1])
        else:
            lowest = rewards.masked_fill(~rows.live, torch.inf).amin(1)
            highest = rewards.masked_fill(~rows.live, -torch.inf).amax(1)
            spent = rows.live.sum(1)
        spent = spent if evaluations is None else evaluations
        figures = torch.stack([(rewards * rows.weights).sum(1), spent, lowest, highest])
        if self._figures is not None:
            figures[:2] += self._figures[:2]
            figures[2] = torch.minimum(figures[2], self._figures[2])
            figures[3] = torch.maximum(figures[3], self._figures[3])
        self._figures = figures
        self._note_samples(rows, rewards)

    def figures(self) -> Tensor:
        """[5, B]: expected reward, evaluations, lowest and highest reward, and distinct samples,
        counted up to ENOUGH_DISTINCT."""
        assert self._figures is not None and self._hashes is not None
        return torch.cat([self._figures, (self._hashes != _NO_SAMPLE).sum(1)[None]])

    def _note_samples(self, rows: Rows, rewards: Tensor) -> None:
        samples, live = rows.samples, rows.live if rows.points is None else None
        if samples is None or self._layout.distribution in REALS:
            # Real-valued rows never repeat, so each gets a number of its own.
            numbers = torch.arange(min(rewards.shape[1], ENOUGH_DISTINCT), device=rewards.device)
            self._keep((numbers + self._numbered).expand(len(rewards), -1))
            self._numbered += len(numbers)
            return
        # Only on a CPU: looking at the outcome would make CUDA wait.
        if samples.is_cpu and live is None and samples.numel() >= _WORTH_A_GLANCE:
            kept = self._keep(_hash(samples[:, :_GLANCE_ROWS]))
            if kept.shape[1] == ENOUGH_DISTINCT and int(kept[:, -1].max()) != _NO_SAMPLE:
                return
        hashes = _hash(samples)
        self._keep(hashes if live is None else hashes.masked_fill(~live, _NO_SAMPLE))

    def _keep(self, hashes: Tensor) -> Tensor:
        if self._hashes is not None:
            hashes = torch.cat([self._hashes, hashes], 1)
        ordered = hashes.sort(dim=1).values
        ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], _NO_SAMPLE)
        self._hashes = ordered.topk(min(ENOUGH_DISTINCT, ordered.shape[1]), largest=False).values
        return self._hashes


def _hash(samples: Tensor) -> Tensor:
    """int64 [B, N]. A collision, one in 2^60, would only make the status more cautious."""
    if samples.shape[-1] == 1:
        return samples[..., 0].long()
    return (samples.long() * _multipliers(samples.shape[-1], samples.device)).sum(-1)


@lru_cache(maxsize=8)
def _multipliers(variables: int, device: torch.device) -> Tensor:
    fixed = torch.Generator().manual_seed(0)
    return torch.randint(2**62, (variables,), generator=fixed).to(device)
