"""Forcing one of auto's methods, and giving it a past."""

import numpy as np

from gradmill_engine.estimators import registry
from gradmill_protocol.validation import read_ask
from gradmill_protocol.work.state import write_state
from testbed.wire import on_the_wire
from tests.engine.conformance.problems import PROBLEMS
from tests.support.engine import LIMITS, from_function

TABLES = {problem.name: problem for problem in PROBLEMS}


def force(monkeypatch, recipe):
    monkeypatch.setattr(registry, "choose_recipe", lambda estimate: recipe)


def method_of(reply):
    return reply["diagnostics"]["details"]["method"]


def run_with(request, reward, steps):
    """The replies of a run whose logits stay where they are."""
    replies, state = [], request.get("state", "new")
    for _ in range(steps):
        replies.append(from_function(request | {"state": state}, reward))
        state = replies[-1]["state"]
    return replies


def opened(state, request):
    return read_ask(on_the_wire(request | {"state": state}), LIMITS).estimate.state


def altered(state, request, **learned):
    """The state with other arrays in it, and a valid checksum."""
    record = opened(state, request)
    record.learned |= learned
    return write_state(record)


def ask_for(problem, copies=None, deterministic=True, **fields):
    """A request for one of the benchmark's problems."""
    logits = problem.logits if copies is None else np.stack([problem.logits] * copies)
    request = {"logits": logits, "distribution": problem.distribution, "seed": 1}
    request |= {"batched": copies is not None, "reward": {"deterministic": deterministic}}
    return request | fields


def answering(problem):
    return lambda question: problem.reward(question.samples.reshape(-1, len(problem.logits)))


def squared_error(reply, problem):
    return np.square(reply["gradient"] - problem.gradient()).mean()
