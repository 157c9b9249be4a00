"""Timing rivals call by call, and printing each ratio beside its target."""

import time
from collections.abc import Callable

import numpy as np


def interleave(
    *rivals: Callable[[], object], seconds: float = 8.0, warm_ups: int = 2
) -> np.ndarray:
    """Seconds for each call, [rivals, rounds]. A drifting machine slows every rival alike."""
    for rival in rivals * warm_ups:
        rival()
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([timed(rival) for rival in rivals])
    return np.array(rounds).T


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def ratio(first: np.ndarray, second: np.ndarray) -> tuple[float, str]:
    """The median ratio of two rivals' times, and those times in words."""
    times = f"{np.median(first) * 1e3:.2f} ms / {np.median(second) * 1e3:.2f} ms"
    return float(np.median(first / second)), times


def heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def report(
    name: str, value: float, note: str, *, least: float | None = None, most: float | None = None
) -> None:
    target = ""
    if least is not None:
        target = f">= {least:g} {'met' if value >= least else 'MISSED'}"
    elif most is not None:
        target = f"<= {most:g} {'met' if value <= most else 'MISSED'}"
    print(f"  {name:<38}{value:>8.2f}  {target:<15}{note}", flush=True)
