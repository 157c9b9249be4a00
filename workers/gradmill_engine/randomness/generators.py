"""The random stream of one block, keyed by the seed, the step of the run and the block's index."""

import hashlib
import struct
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from torch import Tensor

_WORTH_COARSE_DRAWS = 1024


class _Key(ISeedSequence):
    """Seed words from one hash, which is much cheaper than numpy's SeedSequence."""

    def __init__(self, seed: int, step: int, index: int) -> None:
        self.digest = hashlib.blake2b(struct.pack("<3Q", seed, step, index)).digest()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self.digest, dtype, n_words)


class Generator:
    """numpy's SFC64, on the host whatever the device.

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
