"""Large fits of `auto` on the pretend GPU. `python -m tests.engine.gpu.fits 64 2048` prints their
launches, their waits and the host's share of the time. 2,048 problems take about 12 GB."""

import sys
import time
from unittest.mock import patch

import numpy as np

from gradmill_engine import Answer, start_estimation
from gradmill_engine.estimation import analysis, pieces
from gradmill_protocol.validation import read_ask
from gradmill_worker.allocator import keep_freed_memory
from testbed.wire import on_the_wire
from tests.engine.gpu import pretend
from tests.engine.gpu.pretend import COUNTS, CPU, GPU
from tests.support.engine import LIMITS, asked_by

# Python, torch's dispatch and the driver, generously.
_SECONDS_PER_LAUNCH = 20e-6
_SINGLES, _LINKS = np.random.default_rng(0).normal(size=(2, 20, 10))


def request_for(problems, **fields):
    logits = np.random.default_rng(1).normal(size=(problems, 20, 10)).astype(np.float32)
    return {"logits": logits, "batched": True, "samples": 256, "seed": 0} | fields


def reward(samples, problems=None):
    singles, links = (table[np.arange(20), samples] for table in (_SINGLES, _LINKS))
    return singles.mean(1) + 0.3 * (links[:, 1:] * links[:, :-1]).mean(1)


def estimate_for(problems, **fields):
    request = request_for(problems, reward={"deterministic": True}) | fields
    return read_ask(on_the_wire(request), LIMITS).estimate


def _answer(question):
    start = time.process_time()
    answer = Answer(reward(question.samples))
    COUNTS["reward seconds"] += time.process_time() - start
    return answer


def by_ask_and_tell(estimate, device):
    asking = start_estimation([estimate], device)
    answered = [(question, _answer(question)) for question in asked_by(asking)]
    asked_by(telling := start_estimation([estimate], device, plan=asking.plan), answered)
    return telling.replies()[0]


def by_callback(estimate, device):
    estimation = start_estimation([estimate], device)
    while not estimation.done:
        estimation.advance()
        while estimation.asked:
            estimation.answered.append((question := estimation.asked.popleft(), _answer(question)))
    return estimation.replies()[0]


def with_memory(capacity, compute, device):
    """Another process takes all but this much of the GPU, after the work was placed there."""
    with pretend.limited_to(capacity):
        return compute(device)


def _host_seconds(route, estimate, device):
    COUNTS.clear()
    start = time.process_time()
    route(estimate, device)
    seconds = time.process_time() - start - COUNTS["pretend seconds"] - COUNTS["reward seconds"]
    return seconds + COUNTS["transfer seconds"] + _SECONDS_PER_LAUNCH * COUNTS["kernels"]


def main(sizes):
    def tell_pretending(gpu, *arguments):
        if gpu is None:
            return pieces.tell_on(gpu, *arguments)
        start = time.process_time()
        with pretend.on_this_thread():
            findings = pieces.tell_on(gpu, *arguments)
        COUNTS["pretend seconds"] += time.process_time() - start
        return findings

    keep_freed_memory()
    with pretend.installed(), patch.object(analysis, "tell_on", tell_pretending):
        by_callback(estimate_for(16), GPU)
        for estimate in map(estimate_for, sizes):
            one_core = _host_seconds(by_ask_and_tell, estimate, CPU)
            for route in (by_ask_and_tell, by_callback):
                host = _host_seconds(route, estimate, GPU)
                print(
                    f"{estimate.policy.problems:>5} problems, {route.__name__:<16}"
                    f"{COUNTS['kernels']:>5} launches {COUNTS['waits']:>3} waits   "
                    f"host {host:.2f} s of {one_core:.2f} s: {host / one_core:.1%}"
                )


if __name__ == "__main__":
    main(map(int, sys.argv[1:]))
