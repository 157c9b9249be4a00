"""The only randomness that an estimator may use. It comes in blocks, each with a generator."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gradmill_engine.randomness.generators import Generator
from gradmill_protocol.wire.tensors import Array

# Half the spacing of 53-bit uniforms: it stands in for 0, whose logarithm is not finite.
_SMALLEST_UNIFORM = 2.0**-54


@dataclass(slots=True)
class Block:
    """`problems` are counted within the chunk. `index` is the block's number in its request."""

    seed: int
    index: int
    problems: slice
    replicates: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.problems.stop - self.problems.start, self.replicates


@dataclass(slots=True)
class Chunk:
    """The blocks that are computed at once."""

    problems: slice
    first_replicate: int
    replicates: int
    blocks: list[Block]


class Noise:
    """float64 draws shaped [problems, replicates, *tail], each block from its own generator.
    They are made on the host, and handed over on the device.

    The tail must follow from the request's layout and plan, never from the values in a chunk:
    otherwise a seeded result would depend on the chunk's size, or on the jobs fused with it.
    """

    def __init__(self, chunk: Chunk, step: int | Sequence[int], device: torch.device) -> None:
        """Fused requests have a `step` for each block."""
        self.replicates = chunk.replicates
        self._chunk, self._blocks, self._device = chunk, chunk.blocks, device
        self._steps = [step] * len(chunk.blocks) if isinstance(step, int) else step
        keys = zip(chunk.blocks, self._steps, strict=True)
        self._generators = [Generator(block.seed, step, block.index) for block, step in keys]
        self._joining_axis = int(chunk.blocks[0].replicates < chunk.replicates)

    def stream(self, number: int) -> "Noise":
        """For the same blocks, another independent stream for each `number` from 1."""
        blocks = [replace(block, index=block.index + (number << 40)) for block in self._blocks]
        return Noise(replace(self._chunk, blocks=blocks), self._steps, self._device)

    def largest_in_blocks(self, values: Array) -> Array:
        """For values [B, 1], the largest among the problems that share each one's generator."""
        parts = [values[block.problems] for block in self._blocks]
        return np.concatenate([np.full(part.shape, part.max()) for part in parts])

    def uniform(self, *tail: int) -> Tensor:
        """Strictly inside (0, 1)."""
        drawn = self._join(lambda generator, block: generator.uniform((*block.shape, *tail)))
        return drawn.clamp_(min=_SMALLEST_UNIFORM)

    def exponential(self, *tail: int) -> Tensor:
        return self.uniform(*tail).log_().neg_()

    def gumbel(self, *tail: int) -> Tensor:
        return self.exponential(*tail).log_().neg_()

    def logistic(self, *tail: int) -> Tensor:
        uniform = self.uniform(*tail)
        return uniform.log() - torch.log1p(-uniform)

    def normal(self, *tail: int) -> Tensor:
        return torch.special.ndtri(self.uniform(*tail))  # type: ignore[no-any-return]

    def count_edges_passed(self, edges: Tensor, rows: int) -> Tensor:
        """Invert short CDFs: for edges [B, D, under 256], integers [B, replicates x rows, D]."""
        edges = edges.cpu()
        return self._join(
            lambda generator, block: generator.count_edges_passed(
                edges[block.problems], block.replicates * rows
            )
        )

    def sample_with(self, sampler: Callable[..., Tensor], *parameters: Tensor) -> Tensor:
        """Call a torch sampler, such as `torch.poisson`, on [B, replicates, ...] parameters."""
        axis = self._joining_axis
        sizes = [block.shape[axis] for block in self._blocks]
        parts = zip(*(each.cpu().split(sizes, axis) for each in parameters), strict=True)
        return self._join(
            lambda generator, _: sampler(
                *(part.contiguous() for part in next(parts)), generator=generator.for_torch
            )
        )

    def block_numbers(self) -> Tensor:
        """[B, replicates]: each replicate's block, counted from the chunk's first. What is shared
        within a block depends on neither the chunk's size nor the requests fused with it."""
        numbers = itertools.count()
        return self._join(lambda _, block: torch.full(block.shape, next(numbers)))

    def _join(self, draw: Callable[[Generator, Block], Tensor]) -> Tensor:
        # Each block leaves at once, so the host never holds the noise of a GPU's whole chunk.
        drawn = map(draw, self._generators, self._blocks)
        parts = [part.to(self._device, non_blocking=True) for part in drawn]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self._joining_axis)
