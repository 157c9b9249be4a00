"""Choosing a device, and moving arrays to it and back."""

import warnings

import torch
import torch.utils.deterministic
from torch import Tensor

from gradmill_protocol.wire.tensors import Array

CPU = torch.device("cpu")

# A request's arrays are views of its body. The engine never writes to its input.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", UserWarning)


def select_device(name: str = "auto") -> torch.device:
    """`auto` is CUDA when there is one, else the CPU. Raises ValueError for an absent device."""
    name = name.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return CPU
    if kind != "cuda" or (index and not index.isdecimal()):
        raise ValueError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device {name!r} is absent: torch sees {count} CUDA devices here")
    # scatter_add otherwise sums in any order, and a seed would not fix the last bits of a reply.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return torch.device("cuda", int(index or 0))


def to_device(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Array:
    return tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)
