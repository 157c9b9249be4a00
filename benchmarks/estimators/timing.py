"""The engine's CPU time for each estimator, over RLOO's on the same request."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.estimators.running import CPU, ask_and_tell
from benchmarks.speed.timing import heading, interleave, ratio, report
from benchmarks.speed.workloads import SHAPES, Shape
from gradmill_engine import Question, estimate_from_tables
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_worker.allocator import keep_freed_memory


def main() -> None:
    keep_freed_memory()
    heading("unordered_set on wide")
    # First, since on Linux a new process starts from its parent's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        before, after = fresh.submit(_peak_megabytes).result()
    report("peak memory of the process, MB", after, f"{before:.0f} before the request", most=500)
    report("time over rloo's", *_against_rloo(SHAPES["wide"], "unordered_set", 3), most=50)
    for name, distribution in (("multi", "categorical"), ("bits", "bernoulli")):
        heading(f"Time over rloo's on {name}, with a table")
        for estimator, entry in CATALOG.items():
            if distribution in entry.distributions:
                report(estimator, *_against_rloo(SHAPES[name], estimator, 0.2))
    for distribution in ("poisson", "normal", "gamma"):
        heading(f"Time over rloo's on 32 problems of 20 {distribution} variables, ask and tell")
        for estimator, entry in CATALOG.items():
            if distribution in entry.distributions:
                calls = (partial(_sum_of, distribution, each) for each in (estimator, "rloo"))
                report(estimator, *_cpu_ratio(calls, 0.2))


def _cpu_ratio(calls: Iterable[Callable[[], object]], seconds: float) -> tuple[float, str]:
    """Other work on the machine interrupts a long call more surely than a short one."""
    spent: list[float] = []

    def clocked(call: Callable[[], object]) -> None:
        start = time.thread_time()
        call()
        spent.append(time.thread_time() - start)

    rounds = interleave(*(partial(clocked, call) for call in calls), seconds=seconds).shape[1]
    return ratio(*np.reshape(spent, (-1, 2))[-rounds:].T)


def _against_rloo(shape: Shape, name: str, seconds: float) -> tuple[float, str]:
    """Where one replicate takes more than the shape's samples, both sides get that many."""
    entry, note = CATALOG[name], ""
    least = entry.cost(shape.estimate().policy, dict(entry.options())).least_samples
    if least > shape.samples:
        shape, note = replace(shape, samples=least), f", at {least} samples"
    if entry.learns and name != "auto":
        note += ", training"
    state = {"state": "new"} if "training" in note else {}
    requests = (shape.estimate(estimator=name, **state), shape.estimate())
    calls = (partial(estimate_from_tables, [request], CPU) for request in requests)
    value, times = _cpu_ratio(calls, seconds)
    return value, times + note


def _sum_of(distribution: str, name: str) -> None:
    def answer(question: Question) -> tuple:
        if question.points is None:
            return (question.samples.sum(1, dtype=np.float64),)
        return question.points.sum(1), np.ones_like(question.points)

    shape = (32, 20) if distribution == "poisson" else (32, 20, 2)
    request = {"logits": np.full(shape, 0.5), "distribution": distribution, "batched": True}
    ask_and_tell(request | {"estimator": name, "samples": 64, "diagnostics": "summary"}, answer)


def _peak_megabytes() -> tuple[float, float]:
    def peak() -> float:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6

    request = SHAPES["wide"].estimate(estimator="unordered_set")
    before = peak()
    estimate_from_tables([request], CPU)
    return before, peak()
