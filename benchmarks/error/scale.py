"""How the error, the time and the memory of `auto` change with the size of a request."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.error.cells import wide_problem
from benchmarks.error.driver import estimate, repeats, squared_error
from benchmarks.error.sizes import Size
from benchmarks.landscapes import Floats, Integers
from benchmarks.problems import Problem, make

# The problems x variables (x categories), and the samples, from which each axis grows tenfold.
_SHAPES = {
    "bits": ((32, 200), 64),
    "categories": ((32, 20, 10), 64),
    "256 samples": ((8, 20, 10), 256),
}
_VOCABULARY = (256, 150_000)


def measure(size: Size) -> list[dict[str, Any]]:
    figures = _errors() | _times() | _memory()
    return [{"what": what, "figure": figure} for what, figure in figures.items()]


def _errors() -> dict[str, float]:
    def error(problem: Problem, samples: int, count: int, together: int) -> float:
        return squared_error(problem, list(repeats(problem, count, 1, together, samples=samples)))

    chain, wide = make("chain20x8", "mid"), wide_problem()
    return {
        "Squared error, 1,000 bits: 4,200 samples over 4,096": error(wide, 4200, 1, 1)
        / error(wide, 4096, 1, 1),
        "Squared error, chain20x8: 1,025 samples over 1,024": error(chain, 1025, 12, 12)
        / error(chain, 1024, 12, 12),
        "Squared error, chain20x8: a batch of 1,100 over batches of 30": error(
            chain, 256, 1100, 1100
        )
        / error(chain, 256, 120, 30),
    }


def _times() -> dict[str, float]:
    figures = {}
    for name, (shape, samples) in _SHAPES.items():
        for axis, what in enumerate(("problems", "variables")):
            larger = tuple(10 * n if at == axis else n for at, n in enumerate(shape))
            turns = [_seconds(larger, samples) / _seconds(shape, samples) for _ in range(3)]
            figures[f"Time, {name}: ten times the {what}"] = float(np.median(turns))
    return figures


def _seconds(shape: tuple[int, ...], samples: int) -> float:
    logits = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    start = time.process_time()
    _estimate(logits, batched=True, samples=samples)
    return time.process_time() - start


def _memory() -> dict[str, float]:
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as fresh:
        peaks = fresh.map(_peak_gibibytes, (False, True))
        names = (f"Peak GiB, 256 x 150,000 logits as {how}" for how in ("one problem", "a batch"))
        return dict(zip(names, peaks, strict=True))


def _peak_gibibytes(batched: bool) -> float:
    """Of the whole process. getrusage would report the parent's peak, which a child inherits."""
    logits = np.random.default_rng(0).standard_normal(_VOCABULARY, np.float32)
    _estimate(logits[:, None] if batched else logits, batched=batched)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


def _estimate(logits: Floats, **fields: Any) -> None:
    def reward(rows: Integers) -> Floats:
        return np.sin(rows @ np.linspace(0, 1, rows.shape[1]))

    one = logits[0] if fields["batched"] else logits
    estimate(Problem("wave", one, make("nk30").landscape), logits, reward, **fields)
