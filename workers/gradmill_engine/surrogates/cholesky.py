"""Cholesky factors, from which every fit follows by matrix products.

A large symmetric matrix is held as the panels of its upper triangle: some rows each, from the
diagonal onwards. That leaves out up to half of the comparisons between rows, of the kernel's
entries, and of the arithmetic in a factorisation.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from gradmill_engine.backend.arrays import Backend, BackendArray
from gradmill_engine.surrogates.designs.base import Design
from gradmill_engine.surrogates.kernels import Distances

# A panel costs about sixty calls, which it repays from this many entries over all the problems.
_ENTRIES_OF_A_PANEL = 220**2
_LEAST_ROWS = 64
_MOST_PANELS = 8


def inverse_cholesky(matrices: Tensor, *, overwrite: bool = False) -> Tensor:
    """The lower triangular W with WᵀW = A⁻¹, for positive definite A [..., N, N].

    log det A is −2 Σ log diag W. That is not finite where rounding left A indefinite.

    On a CPU it works by halves, so that nearly all of the arithmetic is matrix products. At 64 to
    2,048 rows that is 2 to 3 times as fast as torch's factorisation and triangular solve.
    """
    if matrices.device.type != "cpu":
        return _directly(matrices).contiguous()
    inverse = matrices if overwrite else matrices.new_empty(matrices.shape)
    flat = inverse.view(-1, *inverse.shape[-2:])
    # Each level costs a few calls, which only a batch of matrices repays at small sizes.
    smallest = 64 if len(flat) < 4 else 32 if len(flat) < 32 else 16
    _by_halves(matrices.reshape(flat.shape), flat, smallest)
    return inverse


def _directly(matrices: Tensor) -> Tensor:
    factor = torch.linalg.cholesky_ex(matrices).L
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    # Solving from the right takes half the time.
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False, left=False)
    return inverse


def _by_halves(matrices: Tensor, inverse: Tensor, smallest: int) -> None:
    """Write into `inverse`, which may be `matrices` itself."""
    if matrices.shape[-1] <= smallest:
        inverse.copy_(_directly(matrices))
        return
    half = matrices.shape[-1] // 2
    first, second = inverse[:, :half, :half], inverse[:, half:, half:]
    _by_halves(matrices[:, :half, :half], first, smallest)
    # Each product gets a tensor of its own: into part of a larger one, torch loops over the batch.
    factor = torch.bmm(matrices[:, half:, :half], first.mT)
    rest = torch.baddbmm(matrices[:, half:, half:], factor, factor.mT, alpha=-1)
    _by_halves(rest, second, smallest)
    below = factor.baddbmm_(second, torch.bmm(factor, first), beta=0, alpha=-1)
    inverse[:, half:, :half] = below
    inverse[:, :half, half:].zero_()


def panels_of(design: Design, problems: int, rows: int) -> list[Distances]:
    """Compare the design's first `rows` with all of its rows, a panel at a time."""
    count = round(rows * math.sqrt(problems / _ENTRIES_OF_A_PANEL))
    count = max(1, min(count, rows // _LEAST_ROWS, _MOST_PANELS))
    edges = pairwise(rows * number // count for number in range(count + 1))
    return [
        design.take(slice(start, stop)).distances(design.take(slice(start, None)))
        for start, stop in edges
    ]


class PanelCholesky:
    """The first H rows of the upper Cholesky factor of a matrix of H + N rows, as [U, across].

    Vectors are rows, [B, V, H] or [B, V, N], in the dtype of the panels.
    """

    def __init__(self, panels: Sequence[Tensor], count: int, backend: Backend) -> None:
        """The first `count` panels [B, rows, columns] hold the H rows. A further one, of the other
        N, is overwritten with what those leave unexplained."""
        self._backend = backend
        self._steps: list[tuple[BackendArray, BackendArray]] = []
        for number, panel in enumerate(panels[:count]):
            rows = panel.shape[1]
            root = inverse_cholesky(panel[..., :rows])
            rest = torch.bmm(root, panel[..., rows:])
            self._steps.append((backend.view(root), backend.view(rest)))
            for later in panels[number + 1 :]:
                rows = later.shape[1]
                later.baddbmm_(rest[..., :rows].mT, rest, alpha=-1)
                rest = rest[..., rows:]

    def whiten(self, vectors: BackendArray) -> tuple[BackendArray, BackendArray]:
        """w = vectors U⁻¹, and w across, which is what they predict for the other rows."""
        xp, (root, rest) = self._backend.xp, self._steps[0]
        shape = (*vectors.shape[:2], root.shape[1] + rest.shape[2])
        left, parts = xp.zeros(shape, dtype=root.dtype, device=root.device), []
        left[..., : vectors.shape[2]] = vectors
        for root, rest in self._steps:
            parts.append(left[..., : root.shape[1]] @ root.mT)
            left = left[..., root.shape[1] :] - parts[-1] @ rest
        return xp.concatenate(parts, 2), -left

    def solve(self, whitened: BackendArray, others: BackendArray) -> BackendArray:
        """(whitened − others acrossᵀ) U⁻ᵀ, for `others` [B, V, N]."""
        solved, end = others, whitened.shape[2]
        for root, rest in reversed(self._steps):
            own = whitened[..., end - root.shape[1] : end] - solved @ rest.mT
            solved = self._backend.xp.concatenate([own @ root, solved], 2)
            end -= root.shape[1]
        return solved[..., : whitened.shape[2]]
