"""A quiet key's small steps beside each of a busy key's loads, against an idle release 0.1.0."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.endurance import small_steps
from benchmarks.endurance.loads import LOADS
from benchmarks.endurance.small_steps import KEYS, client_of, serving, step_seconds
from benchmarks.release import output_on_release

_ALLOWED_SLOWDOWN = 20
_WAITING_JOBS = "1,000 waiting jobs of 64 x 200 bits"
_ALLOWED_WAITING_MB = 2048


@dataclass
class Report:
    idle_release_ms: float
    p99_over_idle_release: dict = field(default_factory=dict)
    steps_timed: dict = field(default_factory=dict)
    worker_peak_megabytes: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)

    def faults(self):
        for load, error in self.failures.items():
            yield f"beside {load}, the quiet key met {error}"
        for load, ratio in self.p99_over_idle_release.items():
            if ratio >= _ALLOWED_SLOWDOWN:
                yield f"beside {load}, a step took {ratio} times as long"
        if (peak := self.worker_peak_megabytes.get(_WAITING_JOBS, 0)) >= _ALLOWED_WAITING_MB:
            yield f"{_WAITING_JOBS} took {peak} MB"


def run(mode, *, seconds, only=""):
    idle_s = float(output_on_release(Path(small_steps.__file__), mode).split()[-1])
    report = Report(round(idle_s * 1000, 1))
    for name, load in LOADS.items():
        if only in name:
            _measure(report, name, load, mode, seconds, idle_s)
    return report


def _measure(report, name, load, mode, seconds, idle_s):
    """On a new server, so that one load's stored results and freed memory do not meet the next."""
    with (
        serving(mode) as (api, worker),
        client_of(api, KEYS[0]) as busy,
        client_of(api, KEYS[1]) as quiet,
    ):
        step_seconds(quiet)
        process, times, peak = psutil.Process(worker.pid), [], 0
        with load(busy, quiet) as check:
            until = time.monotonic() + seconds
            try:
                while time.monotonic() < until:
                    times.append(step_seconds(quiet))
                    peak = max(peak, process.memory_info().rss)
                    time.sleep(0.005)
                check(quiet)
            except (httpx.HTTPError, AssertionError) as error:
                report.failures[name] = repr(error)
    if times:
        report.p99_over_idle_release[name] = round(float(np.quantile(times, 0.99)) / idle_s, 1)
    report.steps_timed[name], report.worker_peak_megabytes[name] = len(times), peak >> 20
