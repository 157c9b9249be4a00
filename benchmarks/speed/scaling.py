"""How the engine's time and memory grow with the request."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.speed.timing import heading, interleave, ratio, report
from benchmarks.speed.workloads import SHAPES, Shape
from gradmill_engine import estimate_from_tables
from gradmill_engine.devices import CPU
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
    heading("A hundred times the samples: peak memory over its peak before")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as fresh:
        shapes = [replace(SHAPES["multi"], problems=1, samples=n) for n in (10**7, 10**5)]
        large, small = fresh.map(peak_megabytes, shapes)
    report(
        "multi, 10^7 / 10^5 samples", large / small, f"{large:.0f} MB / {small:.0f} MB", most=1.1
    )


def peak_megabytes(shape: Shape) -> float:
    """Of the whole process. getrusage would report the parent's peak, which a child inherits."""
    keep_freed_memory()
    estimate_from_tables([shape.estimate()], CPU)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
