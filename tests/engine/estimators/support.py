import torch

from gradmill_engine.randomness import Block, Chunk, Noise


def noise_for(replicates):
    """For one problem, on the CPU."""
    block = Block(0, 0, slice(0, 1), replicates)
    return Noise(Chunk(slice(0, 1), 0, replicates, [block]), 0, torch.device("cpu"))
