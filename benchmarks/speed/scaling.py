"""How the engine's time and memory grow with the request."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.speed.timing import heading, interleave, ratio, report
from benchmarks.speed.workloads import SHAPES, Shape
from gradmill_engine import estimate_from_tables
from gradmill_engine.backend.devices import CPU
from gradmill_worker.allocator import keep_freed_memory


def main() -> None:
    keep_freed_memory()
    heading("Ten times the size: the engine's time over its time before")
    for name in ("wide", "multi", "bits", "vocabulary"):
        shape = SHAPES[name]
        for axis in ("problems", "variables", "categories", "samples"):
            if (size := getattr(shape, axis)) is None:
                continue
            shapes = replace(shape, **{axis: 10 * size}), shape
            calls = [partial(estimate_from_tables, [each.estimate()], CPU) for each in shapes]
            report(f"{name}, {axis}", *ratio(*interleave(*calls, seconds=1.5)), most=12)
    heading("Ten times the samples: peak memory over its peak before")
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as fresh:
        shapes = [replace(SHAPES["multi"], problems=1, samples=10**power) for power in (5, 6, 7)]
        peaks = list(fresh.map(peak_megabytes, shapes))
    for shape, (small, large) in zip(shapes[1:], pairwise(peaks), strict=True):
        note = f"{large:.0f} MB / {small:.0f} MB"
        report(f"multi, {shape.samples:,} samples", large / small, note, most=1.1)


def peak_megabytes(shape: Shape) -> float:
    """Of the whole process. getrusage would report the parent's peak, which a child inherits."""
    keep_freed_memory()
    estimate_from_tables([shape.estimate()], CPU)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
