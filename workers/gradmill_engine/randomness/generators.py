"""The random stream of one block, keyed by the seed, the step of the run and the block's index."""

import hashlib
import struct
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISeedSequence
from torch import Tensor

from gradmill_engine.backend.choice import Backend

_WORTH_COARSE_DRAWS = 1024


class _Key(ISeedSequence):
    """Seed words from one hash, which is much cheaper than numpy's SeedSequence."""

    def __init__(self, seed: int, step: int, index: int) -> None:
        self.digest = hashlib.blake2b(struct.pack("<3Q", seed, step, index)).digest()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self.digest, dtype, n_words)


class DeviceGenerator:
    """torch's own generator, which on CUDA reads 64 bits of a seed."""

    def __init__(self, seed: int, step: int, index: int, device: torch.device) -> None:
        self._key = _Key(seed, step, index)
        self._device = device

    @cached_property
    def for_torch(self) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(int.from_bytes(self._key.digest[-8:]))

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        """float64 in [0, 1)."""
        return torch.rand(shape, generator=self.for_torch, dtype=torch.float64, device=self._device)

    def count_edges_passed(self, edges: Tensor, draws: int) -> Tensor:
        """For edges [b, D, E] in [0, 1], how many lie at or below each uniform: [b, draws, D]."""
        levels = self.uniform((*edges.shape[:2], draws))
        return torch.searchsorted(edges.contiguous(), levels, right=True).mT


class HostGenerator(DeviceGenerator):
    """On a CPU, numpy's SFC64: it reads the whole key, where torch reads 32 bits, and is faster."""

    @cached_property
    def _stream(self) -> np.random.Generator:
        return np.random.Generator(np.random.SFC64(self._key))  # type: ignore[arg-type]

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.from_numpy(self._stream.random(shape))

    def count_edges_passed(self, edges: Tensor, draws: int) -> Tensor:
        """Draw 8 or 16 bits of each uniform, and 53 more only where those tie with an edge."""
        problems, variables, count = edges.shape
        if (size := draws * problems * variables) < _WORTH_COARSE_DRAWS:
            return super().count_edges_passed(edges, draws)
        # With one edge, 8 bits tie rarely enough.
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


def open_generator(seed: int, step: int, index: int, backend: Backend) -> DeviceGenerator:
    kind = HostGenerator if backend.on_host else DeviceGenerator
    return kind(seed, step, index, backend.device)
