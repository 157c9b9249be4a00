"""The inverse of a Cholesky factor, from which every fit follows by matrix products."""

import torch
from torch import Tensor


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
