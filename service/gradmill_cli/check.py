"""`gradmill check`: does this machine's device give the right gradients, and how fast?"""

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from gradmill_cli.worker import load_worker
from gradmill_engine import (
    Answer,
    Question,
    estimate_from_function,
    estimate_from_tables,
    select_device,
    warm_up,
)
from gradmill_engine.backend.devices import CPU
from gradmill_protocol.catalog.estimators import CATALOG
from gradmill_protocol.validation import read_ask, read_estimate
from gradmill_protocol.wire.encoding import MSGPACK, decode, encode
from gradmill_protocol.wire.errors import Failure
from gradmill_protocol.wire.limits import Limits
from gradmill_protocol.wire.tensors import Array

_RNG = np.random.default_rng(0)

_COPIES = 200
_SAMPLES = 48
# Over the few thousand entries that are compared, a right answer passes this about once in 1,000
# choices of seed. The seed is fixed, and gives the same draws on every device.
_MOST_STANDARD_ERRORS = 5.5
# As a share of the gradient's size. `auto` fits in float32, which devices round differently.
_ROUNDING = 1e-3


class Problem:
    """The reward is the sum of each variable's value times its worth.

    `slope_of_mean` takes the logits to the derivative of each variable's mean. A problem that
    `exact` can list needs none.
    """

    def __init__(
        self,
        name: str,
        logits: Array,
        variables: int,
        slope_of_mean: Callable[[Array], Array] | None = None,
        **options: Any,
    ) -> None:
        self.name, self.options = name, options
        self.logits, self.slope_of_mean = logits, slope_of_mean
        self.worth = _RNG.uniform(0.5, 1.5, variables) * (-1) ** np.arange(variables)

    def request(self, copies: int, **fields: Any) -> dict[str, Any]:
        # With gradients, `auto` would skip its surrogate, which nothing else checks.
        is_named = fields.get("estimator", "auto") != "auto"
        return {
            "logits": np.repeat(self.logits[None], copies, 0),
            "distribution": {"name": self.name, **self.options},
            "batched": True,
            "reward": {"deterministic": True, "differentiable": is_named},
            "seed": 0,
        } | fields

    def answer(self, question: Question) -> Answer:
        if question.samples is not None:
            return Answer(question.samples @ self.worth)
        points, slopes = question.points, self.worth
        assert points is not None
        if points.ndim == 3:
            # A categorical variable's value is the index of its category.
            slopes = np.outer(self.worth, np.arange(points.shape[2]))
        rewards = points.reshape(len(points), -1) @ slopes.ravel()
        return Answer(rewards, np.broadcast_to(slopes, points.shape))


def _logits(*shape: int) -> Array:
    return _RNG.uniform(-1, 1, shape)


def _slope_of_mean_tanh(logits: Array) -> Array:
    """By Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(200)
    shifts = np.exp(logits[:, 1:]) * nodes
    slopes = weights / weights.sum() * (1 - np.tanh(logits[:, :1] + shifts) ** 2)
    return np.stack([slopes.sum(1), (slopes * shifts).sum(1)], 1)


_PARTS = [
    {"name": "categorical", "sizes": [3, 4]},
    {"name": "binomial", "total_count": 5, "count": 2},
]

# One for each distribution.
PROBLEMS = (
    Problem("categorical", _logits(5, 3), 5),
    Problem("bernoulli", _logits(8), 8),
    Problem("ranking", _logits(7), 3, k=3),
    Problem("subset", _logits(10), 10, k=4),
    Problem("binomial", _logits(3), 3, total_count=6),
    Problem("mixed", _logits(9), 4, parts=_PARTS),
    Problem("poisson", _logits(3), 3, np.exp),
    Problem("geometric", _logits(3), 3, lambda logits: -np.exp(-logits)),
    Problem("negative_binomial", _logits(3), 3, lambda logits: 2 * np.exp(logits), total_count=2),
    Problem("normal", _logits(3, 2), 3, lambda logits: np.ones_like(logits) * [1, 0]),
    Problem("gamma", _logits(3, 2), 3, lambda logits: np.exp(-np.diff(logits)) * [1, -1]),
    Problem("tanh_normal", _logits(3, 2), 3, _slope_of_mean_tanh),
    # The mean is the sigmoid of the logits' difference.
    Problem("beta", _logits(3, 2), 3, lambda x: [1, -1] / (2 + 2 * np.cosh(np.diff(x)))),
)
# Samplers that approximate go wrong at large rates.
LARGE_COUNTS = Problem("poisson", np.log([3000.0, 5000.0]), 2, np.exp)


def check(device_name: str | None) -> None:
    device = select_device(load_worker(device_name).device)
    model = "the CPU" if device == CPU else torch.cuda.get_device_name(device)
    print(f"Checking {device} ({model}) with torch {torch.__version__}.\n", flush=True)
    trials = [
        (name, name, [problem for problem in PROBLEMS if problem.name in spec.distributions])
        for name, spec in CATALOG.items()
    ]
    wrong = 0
    for name, estimator, problems in [*trials, ("large counts", "rloo", [LARGE_COUNTS])]:
        faults = [f"{p.name}: {fault}" for p in problems if (fault := _fault(estimator, p, device))]
        print(f"{name:<18}{'; '.join(faults) or 'ok'}", flush=True)
        wrong += len(faults)
    if wrong:
        raise Failure(f"{wrong} checks failed on {device}. Set GRADMILL_DEVICE=cpu to avoid it.")
    _print_speeds(device)


def _fault(estimator: str, problem: Problem, device: torch.device) -> str:
    """Against the exact gradient where the estimator is unbiased, and against the CPU's reply."""
    try:
        gradients = _estimate(estimator, problem, device)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    truth = _exact_gradient(problem)
    if not np.isfinite(gradients).all():
        return "not finite"
    if CATALOG[estimator].unbiased and estimator != "exact":
        spread = gradients.std(0, ddof=1) / np.sqrt(len(gradients)) + 1e-7 * np.abs(truth).max()
        if (off := (np.abs(gradients.mean(0) - truth) / spread).max()) > _MOST_STANDARD_ERRORS:
            return f"{off:.0f} standard errors from the exact gradient"
    if device != CPU:
        gap = np.abs(gradients - _estimate(estimator, problem, CPU)).max() / np.abs(truth).max()
        if gap > _ROUNDING:
            return f"differs from the CPU's answer by {gap:.1%}"
    return ""


def _estimate(estimator: str, problem: Problem, device: torch.device) -> Array:
    copies, samples = (1, 1000) if estimator == "exact" else (_COPIES, _SAMPLES)
    request = problem.request(copies, estimator=estimator, samples=samples)
    estimate = read_ask(_as_received(request), Limits()).estimate
    gradients: Array = estimate_from_function(estimate, device, problem.answer)["gradient"]
    return gradients


def _exact_gradient(problem: Problem) -> Array:
    if problem.slope_of_mean is None:
        return _estimate("exact", problem, CPU)[0]  # type: ignore[no-any-return]
    slopes: Array = (problem.slope_of_mean(problem.logits).T * problem.worth).T
    return slopes


def _print_speeds(device: torch.device) -> None:
    devices = list(dict.fromkeys([CPU, device]))
    print(f"\n{'milliseconds':<52}{''.join(f'{each!s:>10}' for each in devices)}")
    for each in devices:
        warm_up(each)
    for label, compute in _timed_work():
        # A reply is on the host, so the device has finished by the time that it is returned.
        times = (min(timeit.repeat(partial(compute, each), number=1, repeat=3)) for each in devices)
        print(f"{label:<52}{''.join(f'{1e3 * seconds:>10,.1f}' for seconds in times)}", flush=True)


def _timed_work() -> Iterator[tuple[str, Callable[[torch.device], object]]]:
    rng = np.random.default_rng(0)
    for estimator, shape, samples in [
        ("rloo", (1, 1, 10), 64),
        ("rloo", (256, 32, 256), 256),
        ("gumbel_softmax", (64, 32, 64), 64),
        ("exact", (32, 1, 150_000), 1),
    ]:
        logits, table = rng.standard_normal((2, *shape), np.float32)
        request = {"logits": logits, "reward": {"table": table}, "batched": True}
        request |= {"estimator": estimator, "samples": samples}
        estimate = read_estimate(_as_received(request), Limits())
        label = f"{estimator}, logits {list(shape)}" + f", {samples} samples" * (samples > 1)
        yield label, partial(estimate_from_tables, [estimate])
    bits = Problem("bernoulli", np.zeros(60), 60)
    estimate = read_ask(_as_received(bits.request(32, samples=256)), Limits()).estimate
    label = "auto, logits [32, 60], 256 samples"
    yield label, partial(estimate_from_function, estimate, reward=bits.answer)


def _as_received(request: dict[str, Any]) -> object:
    return decode(encode(request, MSGPACK), MSGPACK)
