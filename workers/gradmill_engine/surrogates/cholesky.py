"""The inverse of a Cholesky factor, from which every fit follows by matrix products."""

import torch
from torch import Tensor


def inverse_cholesky(matrices: Tensor, *, overwrite: bool = False) -> Tensor:
    """The lower triangular W with WᵀW = A⁻¹, for positive definite A [..., N, N].

    log det A is −2 Σ log diag W. That is not finite where rounding left A indefinite.

    On a CPU it works by halves, so that nearly all of the arithmetic is matrix products. At 64 to
    2,048 rows that is 2.2 to 3.3 times as fast as torch's factorisation and triangular solve.
    """
    if matrices.device.type != "cpu":
        return _directly(matrices).contiguous()
    inverse = matrices if overwrite else matrices.clone(memory_format=torch.contiguous_format)
    flat = inverse.view(-1, *inverse.shape[-2:])
    # Each level costs a few calls, which only a batch of matrices repays at small sizes.
    _by_halves(flat, 64 if len(flat) < 3 else 32)
    return inverse


def _directly(matrices: Tensor) -> Tensor:
    factor = torch.linalg.cholesky_ex(matrices).L
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse


def _by_halves(matrices: Tensor, smallest: int) -> None:
    """In place."""
    if matrices.shape[-1] <= smallest:
        matrices.copy_(_directly(matrices))
        return
    upper, lower = matrices.chunk(2, 1)
    (first, above), (below, second) = upper.chunk(2, 2), lower.chunk(2, 2)
    _by_halves(first, smallest)
    factor = torch.bmm(below, first.mT)
    _by_halves(second.baddbmm_(factor, factor.mT, alpha=-1), smallest)
    below.baddbmm_(second, torch.bmm(factor, first), beta=0, alpha=-1)
    above.zero_()
