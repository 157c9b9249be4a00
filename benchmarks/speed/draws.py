"""The hand-written samplers against plain float64 draws and `searchsorted`, over a whole HTTP call.

The server runs in this process, so that a sampler can be switched off between two calls.
"""

import math
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.speed.calls import Connection
from benchmarks.speed.timing import heading, interleave, ratio, report
from benchmarks.speed.workloads import Shape
from gradmill_cli.serve import serve
from gradmill_engine.distributions import inverse_cdf
from gradmill_engine.randomness import Generator
from testbed.processes import free_port


def compare_with_uniforms(self: Generator, edges: torch.Tensor, draws: int) -> torch.Tensor:
    """The fastest plain form: it beats `searchsorted` for this few edges."""
    problems, variables, count = edges.shape
    by_edge = np.ascontiguousarray(edges.numpy().reshape(-1, count).T)[:, None]
    passed = (self.uniform((draws, problems * variables)).numpy() >= by_edge).view(np.uint8)
    counts = passed[0] if count == 1 else np.add.reduce(passed, 0, np.uint8)
    return torch.from_numpy(counts.reshape(draws, problems, variables).swapaxes(0, 1))


# For each sampler: what switches it off, and calls that it serves.
SAMPLERS: dict[str, tuple[AbstractContextManager[object], list[Shape]]] = {
    "few-bit draws": (
        patch.object(Generator, "count_edges_passed", compare_with_uniforms),
        [Shape(32, 200, None, 64), Shape(1, 1000, None, 4096), Shape(32, 20, 10, 1024)],
    ),
    "binary search": (
        patch.object(inverse_cdf, "_MANY_DRAWS", math.inf),
        [Shape(64, 1, 1000, 64), Shape(32, 20, 100, 64), Shape(64, 1, 1000, 1024)],
    ),
}


def main() -> None:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(GRADMILL_DATA_DIR=folder, GRADMILL_LOG_LEVEL="warning")
        threading.Thread(target=measure, args=[port], daemon=True).start()
        serve("127.0.0.1", port)


def measure(port: int) -> None:
    try:
        connection = connect(port)
        for name, (switch, shapes) in SAMPLERS.items():
            heading(f"A call's time without the {name}, over its time with")
            for shape in shapes:
                ours = partial(connection.call, "/v1/estimate", shape.request())
                times = interleave(partial(switched_off, switch, ours), ours, seconds=1.5)
                label = f"{shape.problems} x {shape.variables} x {shape.categories or 'bit'}"
                report(f"{label}, {shape.samples} samples", *ratio(*times))
    finally:
        signal.raise_signal(signal.SIGTERM)


def switched_off(switch: AbstractContextManager[object], call: Callable[[], object]) -> None:
    with switch:
        call()


def connect(port: int) -> Connection:
    while True:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return Connection(port)
        time.sleep(0.1)
