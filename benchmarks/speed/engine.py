"""The engine alone, beside autograd RLOO and Pyro, in one process."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyro
import torch

from benchmarks.speed.timing import heading, interleave, ratio, report
from benchmarks.speed.workloads import SHAPES, Shape, autograd_rloo, look_up
from gradmill_engine import estimate_from_tables, select_device
from gradmill_engine.backend.devices import CPU
from gradmill_worker.allocator import keep_freed_memory

TARGETS = {"wide": 3, "multi": 2, "bits": 4, "vocabulary": 3.5}


def pyro_elbo(logits: torch.Tensor, table: torch.Tensor, samples: int) -> None:
    """Pyro's score-function gradient. The model's factor cancels all but the reward."""
    leaf = logits.detach().requires_grad_()
    kind = pyro.distributions.Categorical if logits.ndim == 3 else pyro.distributions.Bernoulli

    def guide() -> torch.Tensor:
        with pyro.plate("problems", len(logits)):
            return pyro.sample("x", kind(logits=leaf).to_event(1))

    def model() -> None:
        with pyro.plate("problems", len(logits)):
            draws = pyro.sample("x", kind(logits=logits).to_event(1))
            pyro.factor("reward", look_up(table, draws))

    elbo = pyro.infer.Trace_ELBO(samples, max_plate_nesting=1, vectorize_particles=True)
    elbo.differentiable_loss(model, guide).backward()


def main() -> None:
    # As in a worker. The rivals share the process, and gain from it too.
    keep_freed_memory()
    heading("Engine: the rival's time over ours")
    # Pyro goes last: it leaves a large heap behind, which would spare the baseline its page faults.
    for rival, label in ((autograd_rloo, "autograd RLOO"), (pyro_elbo, "Pyro Trace_ELBO")):
        for name, target in TARGETS.items():
            shape = SHAPES[name]
            ours = partial(estimate_from_tables, [shape.estimate()], CPU)
            theirs = partial(rival, *map(torch.from_numpy, shape.arrays), shape.samples)
            least = target if rival is autograd_rloo else None
            times = interleave(theirs, ours, seconds=8 if least else 2)
            report(f"{name}, {label}", *ratio(*times), least=least)
            if least:
                # The rival evicts our code from the caches, which no worker suffers.
                rested = interleave(ours, seconds=1)[0]
                apart = ratio(np.median(times[0]), np.median(rested))
                report("  with ours back to back", *apart)
    if (device := select_device()).type != "cuda":
        print("  large: no CUDA device here, so it is not measured")
        return
    for name in (*TARGETS, "large"):
        ours = partial(estimate_from_tables, [SHAPES[name].estimate()], device)
        times = interleave(chunked_baseline(SHAPES[name], device), ours)
        label = f"{name}, on {torch.cuda.get_device_name(device)}"
        report(label, *ratio(*times), least=3 if name == "large" else None)


def chunked_baseline(shape: Shape, device: torch.device) -> Callable[[], None]:
    """The baseline on tensors already on the GPU, in the largest chunks of problems that fit."""
    logits, table = (torch.from_numpy(array).to(device) for array in shape.arrays)

    def run(size: int) -> None:
        for some_logits, some_table in zip(logits.split(size), table.split(size), strict=True):
            autograd_rloo(some_logits, some_table, shape.samples)
        torch.cuda.synchronize(device)

    size = shape.problems
    while True:
        try:
            run(size)
        except torch.OutOfMemoryError:
            size //= 2
        else:
            return partial(run, size)
