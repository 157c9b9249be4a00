"""The cost model against the engine: measured CPU time over priced time, which should be near 1."""

import time
from functools import partial

import numpy as np

from benchmarks.estimators.running import ask_and_tell, validated_ask
from benchmarks.speed.timing import heading, report
from gradmill_engine import Question
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.catalog.prices import price_of
from gradmill_protocol.wire.errors import InvalidRequest

_SHAPES = {
    "one": ("bernoulli", (1, 30), 256),
    "bits": ("bernoulli", (16, 60), 128),
    "multi": ("categorical", (16, 20, 6), 128),
    "wide": ("categorical", (8, 1, 1000), 128),
    "poisson": ("poisson", (16, 20), 128),
    "normal": ("normal", (16, 20, 2), 128),
}
# A price chooses a lane or a thread, for which the order of magnitude is what counts.
_MOST_FACTOR = 4


def main() -> None:
    heading("The factor by which each estimator's price is furthest off, through ask and tell")
    rng = np.random.default_rng(0)
    for name in CATALOG:
        ratios = {}
        for label, (distribution, shape, samples) in _SHAPES.items():
            request = {"logits": rng.normal(size=shape), "distribution": distribution}
            request |= {"batched": True, "estimator": name, "samples": samples}
            try:
                priced = price_of(validated_ask(request)).seconds
            except InvalidRequest:
                continue
            ratios[label] = _cpu_seconds(partial(ask_and_tell, request, _sums)) / priced
        if ratios:
            worst = max(max(ratio, 1 / ratio) for ratio in ratios.values())
            note = ", ".join(f"{label} {ratio:.1f}" for label, ratio in ratios.items())
            report(name, worst, note, most=_MOST_FACTOR)


def _sums(question: Question) -> tuple:
    rows = question.samples if question.points is None else question.points
    rewards = rows.reshape(len(rows), -1).sum(1, dtype=np.float64)
    return (rewards,) if question.points is None else (rewards, np.ones_like(rows))


def _cpu_seconds(call: partial) -> float:
    times = []
    for _ in range(3):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return min(times)
