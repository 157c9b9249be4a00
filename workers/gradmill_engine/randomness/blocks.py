"""Blocks, which each have a random generator, and chunks, which are computed at once."""

from dataclasses import dataclass


@dataclass(slots=True)
class Block:
    """`problems` are counted within the chunk. `index` is the block's number in its request."""

    seed: int
    index: int
    problems: slice
    replicates: int


@dataclass(slots=True)
class Chunk:
    problems: slice
    first_replicate: int
    replicates: int
    blocks: list[Block]
