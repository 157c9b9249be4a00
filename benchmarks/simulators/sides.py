"""The ways to get a step's gradient. Each is built once for a training run."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.landscapes import Floats
from benchmarks.simulators.flows import Flow
from benchmarks.simulators.policies import draw, scores
from benchmarks.simulators.problem import Problem, Rows
from gradmill_engine import Answer, start_estimation
from gradmill_engine.backend.devices import CPU
from gradmill_protocol.validation import read_ask
from gradmill_protocol.wire.limits import Limits
from testbed.wire import on_the_wire

_LIMITS = Limits()


class Rloo:
    """RLOO by hand, with one common seed a step. Factored, it credits each variable with only the
    terms whose scopes have it. Like ours, it pays once for a row that a step draws twice."""

    def __init__(self, problem: Problem, samples: int, seed: int, factored: bool) -> None:
        self._problem, self._samples = problem, samples
        self._random = np.random.default_rng(seed)
        self._credit = problem.credit() if factored else np.ones((1, len(problem.scopes)))
        self.evaluations = 0

    def gradient(self, logits: Floats, context: Floats) -> Flow[Floats]:
        problem = self._problem
        values = draw(problem, logits, self._random.random((self._samples, problem.variables)))
        keys = [row.tobytes() for row in values]
        firsts, sources = np.unique([keys.index(key) for key in keys], return_inverse=True)
        self.evaluations += (count := len(firsts))
        seeds = np.full(count, self._random.integers(2**31))
        terms = (yield Rows(values[firsts], seeds, context.repeat(count, 0)))[sources]
        advantages = (terms - terms.mean(0)) @ self._credit.T / (self._samples - 1)
        return (advantages[..., None] * scores(problem, logits, values)).sum(0)


class Ours:
    """The default estimator with `terms` and `state`, through validation and the engine."""

    def __init__(self, problem: Problem, samples: int, seed: int, scoped: bool) -> None:
        terms = {"scopes": problem.scopes} if scoped else len(problem.scopes)
        self._request: dict[str, Any] = {
            "distribution": "categorical" if problem.categories else "normal",
            "reward": {"seeded" if problem.seeded else "deterministic": True, "terms": terms},
            # A batch without labels says that each step has a new problem, as a new context is.
            "batched": bool(problem.contexts),
            "samples": samples,
            "seed": seed,
            "state": "new",
            "diagnostics": "summary",
        }
        self._problem, self.evaluations = problem, 0

    def gradient(self, logits: Floats, context: Floats) -> Flow[Floats]:
        packed = on_the_wire(logits if self._request["batched"] else logits[0])
        estimate = read_ask(self._request | {"logits": packed}, _LIMITS).estimate
        estimation = start_estimation([estimate], CPU)
        while not estimation.done:
            estimation.advance()
            while estimation.asked:
                question = estimation.asked.popleft()
                values = question.samples.reshape(-1, self._problem.variables)
                self.evaluations += (count := len(values))
                seeds = question.seeds if self._problem.seeded else np.zeros(count, int)
                terms = yield Rows(values, seeds, context.repeat(count, 0))
                estimation.answered.append((question, Answer(terms)))
        reply = estimation.replies()[0]
        self._request["state"] = reply["state"]
        return reply["gradient"]


RIVAL = "rloo"
SIDES = {
    RIVAL: partial(Rloo, factored=False),
    "factored": partial(Rloo, factored=True),
    "scopes": partial(Ours, scoped=True),
    "no-scopes": partial(Ours, scoped=False),
}
NEED_SCOPES = ("factored", "scopes")
