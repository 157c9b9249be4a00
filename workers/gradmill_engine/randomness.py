"""The only randomness that an estimator may use. It comes in blocks, each with a generator."""

import hashlib
import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from torch import Tensor

from gradmill_protocol.wire.tensors import Array

# Half the spacing of 53-bit uniforms: it stands in for 0, whose logarithm is not finite.
_SMALLEST_UNIFORM = 2.0**-54
_WORTH_COARSE_DRAWS = 1024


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

    def gamma(self, concentrations: Tensor) -> Tensor:
        # The public sampler is this function, but takes no generator.
        return self.sample_with(torch._standard_gamma, concentrations)

    def for_each_draw(self, parameter: Tensor, rows: int) -> Tensor:
        """Repeat a parameter [B, ...] for each replicate and row, as torch's samplers need."""
        return parameter[:, None, None].expand(-1, self.replicates, rows, *parameter.shape[1:])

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

    def _join(self, draw: Callable[["Generator", Block], Tensor]) -> Tensor:
        # Each block leaves at once, so the host never holds the noise of a GPU's whole chunk.
        drawn = map(draw, self._generators, self._blocks)
        parts = [part.to(self._device, non_blocking=True) for part in drawn]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self._joining_axis)


class _Key(ISeedSequence):
    """Seed words from one hash, which is much cheaper than numpy's SeedSequence."""

    def __init__(self, seed: int, step: int, index: int) -> None:
        self.digest = hashlib.blake2b(struct.pack("<3Q", seed, step, index)).digest()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self.digest, dtype, n_words)


class Generator:
    """The random stream of one block: numpy's SFC64, on the host whatever the device.

    So a seed gives the same draws on every worker, and a job that is resumed on another device
    meets the rows whose rewards it has stored. CUDA's own Poisson sampler is approximate, too.
    """

    def __init__(self, seed: int, step: int, index: int) -> None:
        self._key = _Key(seed, step, index)

    @cached_property
    def for_torch(self) -> torch.Generator:
        """For torch's CPU samplers. It reads only 32 bits of the key."""
        return torch.Generator().manual_seed(int.from_bytes(self._key.digest[-8:]))

    @cached_property
    def _stream(self) -> np.random.Generator:
        return np.random.Generator(np.random.SFC64(self._key))  # type: ignore[arg-type]

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        """float64 in [0, 1)."""
        return torch.from_numpy(self._stream.random(shape))

    def count_edges_passed(self, edges: Tensor, draws: int) -> Tensor:
        """For edges [b, D, E] in [0, 1], how many lie at or below each uniform: [b, draws, D].

        Many draws take 8 or 16 bits of each uniform, and 53 more only where those tie with an edge,
        which is exact. With float64 uniforms, an HTTP call on 1,000 bits x 4,096 samples takes 1.6
        times as long (`python -m benchmarks.speed draws`).
        """
        problems, variables, count = edges.shape
        if (size := draws * problems * variables) < _WORTH_COARSE_DRAWS:
            uniforms = self.uniform((problems, variables, draws))
            return torch.searchsorted(edges.contiguous(), uniforms, right=True).mT
        # Bytes per draw. With a single edge, few 8-bit draws tie with it and need more bits.
        width = 1 if count == 1 else 2
        scaled = np.multiply(edges.numpy().reshape(-1, count).T, 256.0**width, order="C")
        coarse_edges = np.minimum(scaled, 256.0**width - 1).astype(f"u{width}")[:, None]
        bits = self._stream.bit_generator.random_raw(-(-size * width // 8))
        levels = bits.view(coarse_edges.dtype)[:size].reshape(draws, -1)
        passed, tied = (levels > coarse_edges).view(np.uint8), levels == coarse_edges
        if count > 1:
            passed, tied = np.add.reduce(passed, 0, np.uint8), tied.any(0)
        passed, (ties,) = passed.reshape(-1), tied.reshape(-1).nonzero()
        gaps = scaled.take(ties % levels.shape[1], axis=1) - levels.take(ties)
        passed[ties] = np.add.reduce(self._stream.random(len(ties)) >= gaps, 0, np.uint8)
        return torch.from_numpy(passed.reshape(draws, problems, variables).swapaxes(0, 1))
