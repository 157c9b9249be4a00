"""Cutting a request into blocks of noise and chunks of work.

A block is some problems by some replicates. Its shape follows from the request alone, and it has
a generator of its own. A chunk is consecutive blocks that are computed at once, so its size,
which suits the device, never changes a draw.
"""

from collections.abc import Sequence

import torch

from gradmill_engine.backend.arrays import backend_for
from gradmill_engine.backend.devices import free_bytes
from gradmill_engine.randomness import Block, Chunk
from gradmill_protocol.work.estimates import Estimate
from gradmill_protocol.work.plans import BLOCK_ELEMENTS, BlockShape, EstimationPlan, Plan

# An element is held in several float64 temporaries at once, and a quarter of free memory is ours.
_DEVICE_BYTES_PER_ELEMENT = 4 * 128
_MOST_BLOCKS_IN_A_CHUNK = 128


def choose_block(plan: Plan, parameters: int) -> BlockShape:
    # Every chunk pays once for each parameter, so its samples should cost at least as much.
    fitting = max(BLOCK_ELEMENTS, parameters) // plan.elements
    return BlockShape(
        problems=max(1, BLOCK_ELEMENTS // plan.problem_elements(parameters)),
        replicates=max(1, fitting) if plan.divisible else plan.replicates,
    )


class Schedule:
    """A chunk holds all the replicates of several problems, or some replicates of one."""

    def __init__(self, estimate: Estimate, plan: EstimationPlan, blocks_per_chunk: int) -> None:
        budget, block, policy = plan.budget, plan.block, estimate.policy
        self._seed, self._block = estimate.seed, block
        self._problems, self._replicates = policy.problems, budget.replicates
        self._blocks_per_problem = -(-budget.replicates // block.replicates)
        elements = min(block.replicates, budget.replicates) * budget.elements
        fitting = blocks_per_chunk * BLOCK_ELEMENTS // (elements + policy.layout.working_size)
        span, divided = max(1, min(blocks_per_chunk, fitting)), self._blocks_per_problem > 1
        self._shape = (
            (1, span * block.replicates) if divided else (span * block.problems, budget.replicates)
        )
        self._chunks_per_problem = -(-budget.replicates // self._shape[1])
        self._count = -(-policy.problems // self._shape[0]) * self._chunks_per_problem

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Chunk:
        (row, column), (height, width) = divmod(index, self._chunks_per_problem), self._shape
        problems = slice(row * height, min((row + 1) * height, self._problems))
        first, end = column * width, min((column + 1) * width, self._replicates)
        count, size = problems.stop - problems.start, self._block
        blocks = [
            Block(
                self._seed,
                (problems.start + at) // size.problems * self._blocks_per_problem
                + start // size.replicates,
                slice(at, min(at + size.problems, count)),
                min(size.replicates, end - start),
            )
            for at in range(0, count, size.problems)
            for start in range(first, end, size.replicates)
        ]
        return Chunk(problems, first, end - first, blocks)


def fused_chunks(shares: list[tuple[Estimate, slice]], plan: EstimationPlan) -> list[Chunk]:
    """For requests of one block each. With tables they are one chunk, and otherwise one each,
    since each has a question of its own."""
    count = plan.budget.replicates
    chunks = [
        Chunk(span, 0, count, [Block(each.seed, 0, slice(0, each.policy.problems), count)])
        for each, span in shares
    ]
    return [side_by_side(chunks)] if shares[0][0].reward.is_table else chunks


def side_by_side(chunks: Sequence[Chunk]) -> Chunk:
    """Chunks of the same replicates, as one in which each keeps its draws."""
    blocks, stop = [], 0
    for block in (block for chunk in chunks for block in chunk.blocks):
        problems = slice(stop, stop := stop + block.shape[0])
        blocks.append(Block(block.seed, block.index, problems, block.replicates))
    return Chunk(slice(0, stop), chunks[0].first_replicate, chunks[0].replicates, blocks)


def blocks_that_fit(device: torch.device, most: int = _MOST_BLOCKS_IN_A_CHUNK) -> int:
    """One on a CPU, where a block suits the cache; on CUDA, as many as free memory allows."""
    if backend_for(device).on_host:
        return 1
    fitting = free_bytes(device) // (BLOCK_ELEMENTS * _DEVICE_BYTES_PER_ELEMENT)
    return max(1, min(most, fitting))
