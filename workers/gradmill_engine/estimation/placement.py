"""Which device a piece of work runs on. Its reply is the same on any, to within rounding."""

import logging
import threading

import torch

from gradmill_engine.backend.devices import CPU, free_bytes, is_out_of_memory, select_device
from gradmill_engine.estimation.loop import estimate_from_tables
from gradmill_protocol.catalog.prices import Price
from gradmill_protocol.validation import read_estimate
from gradmill_protocol.wire.limits import Limits

_log = logging.getLogger(__name__)

_PROBLEMS = (
    {"logits": [[0, 1, 2]] * 2, "reward": {"table": [[1, 2, 3]] * 2}},
    {"logits": [0] * 600, "reward": {"table": list(range(600))}},
    {"logits": [0] * 3, "distribution": "bernoulli", "reward": {"table": [[0, 1]] * 3}},
)


class Devices:
    """The CPU, and perhaps a GPU for long work.

    A small request is hundreds of tiny kernels, which a CPU finishes before a GPU has been sent
    them. With `auto` the GPU may be a trainer's, so it is left untouched until long work arrives.
    """

    def __init__(self, name: str = "auto") -> None:
        self.fastest = select_device(name)
        self._required = self.fastest != CPU and name.strip().lower() != "auto"
        self.gpu_started = False
        self._starting = threading.Lock()

    def warm_up(self) -> None:
        """Also tests a GPU that is in use, or was asked for by name, and raises if it is broken."""
        warm_up(CPU)
        if self._required or self.gpu_started:
            self._warm_up_gpu()

    def wants_gpu(self, price: Price) -> bool:
        return self.fastest != CPU and price.long

    def choose(self, price: Price) -> torch.device:
        """Where `wants_gpu`, this may block for seconds while the GPU starts."""
        if not self.wants_gpu(price):
            return CPU
        try:
            if not self.gpu_started:
                self._warm_up_gpu()
        except RuntimeError as error:
            # Memory that another process holds may be free for the next job.
            if not is_out_of_memory(error):
                _log.warning("Using the CPU from now on, because the GPU did not start: %s", error)
                self.fastest = CPU
            return CPU
        return self.fastest if free_bytes(self.fastest) >= price.peak_bytes else CPU

    def release_memory(self) -> None:
        """Hand back what finished work has left in torch's cache, for other processes to use."""
        torch.cuda.empty_cache()

    def _warm_up_gpu(self) -> None:
        with self._starting:
            warm_up(self.fastest)
            self.gpu_started = True


def warm_up(device: torch.device) -> None:
    """A few small requests, so that the first real one pays for no kernel loading."""
    for problem in _PROBLEMS:
        for estimator in ("exact", "rloo"):
            request = problem | {"estimator": estimator, "samples": 16}
            estimate_from_tables([read_estimate(request, Limits())], device)
    # On a GPU, torch loads its linear algebra at first use, which two threads must not do at once.
    torch.linalg.cholesky_ex(torch.eye(2, device=device))
