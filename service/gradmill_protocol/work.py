"""Validated work, as it travels from the route through the queue to the engine.

These structs are stored in Redis, so a change to them is a change of `stored.FORMAT_VERSION`.
"""

from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

from gradmill_protocol.layout import Policy
from gradmill_protocol.state import State


class FactorGroup(Struct):
    """Tables of one shape. `variables` is [factors, len(sizes)], and `tables` is
    [problems, factors, product of sizes], row-major."""

    sizes: tuple[int, ...]
    variables: np.ndarray
    tables: np.ndarray


class Tables(Struct, tag="tables"):
    """A sum of tables. `separable` says that there is one group, in which factor d reads
    variable d alone."""

    groups: list[FactorGroup]
    separable: bool = False

    @property
    def deterministic(self) -> bool:
        return True

    @property
    def differentiable(self) -> bool:
        return True


class Caller(Struct, tag="caller"):
    """A reward that the caller computes between `ask` and `tell`."""

    deterministic: bool = False
    differentiable: bool = False


class Callback(Caller, tag="callback", kw_only=True):
    url: str
    context: Any
    headers: dict[str, str]
    media_type: str
    max_rows: int
    timeout_s: float
    concurrency: int

    def __repr__(self) -> str:
        # The URL, the headers and the context may all hold secrets.
        return "Callback(...)"


class Estimate(Struct, tag="estimate"):
    policy: Policy
    reward: Tables | Caller | Callback
    estimator: str
    options: dict[str, Any]
    samples: int
    seed: int
    batched: bool
    full_diagnostics: bool
    deadline_s: float
    state: State | None = None
    problem_ids: list[str] | None = None


class Ask(Struct, tag="ask"):
    estimate: Estimate

    @property
    def deadline_s(self) -> float:
        return self.estimate.deadline_s


class Tell(Struct, tag="tell"):
    """Answers to an ask: `rewards` is [rows], and `gradients` is [rows, *point_shape]."""

    id: str
    rewards: np.ndarray
    gradients: np.ndarray | None
    deadline_s: float


class Compare(Struct, tag="compare"):
    """`contenders` holds each estimator's name and options; `estimate` holds all the rest."""

    estimate: Estimate
    contenders: list[tuple[str, dict[str, Any]]]
    repeats: int

    @property
    def deadline_s(self) -> float:
        return self.estimate.deadline_s


class Steps(Struct):
    """What was played. `policy` has one problem for each of episodes x steps, and `actions` is
    [episodes, steps, variables]. `behavior_log_probs` is [episodes, steps]. Padding is harmless."""

    policy: Policy
    actions: np.ndarray
    timed: bool
    behavior_log_probs: np.ndarray | None


class Rollouts(Struct, tag="rollouts"):
    """`rewards` is [episodes] or [episodes, steps] with 0 as padding, and `groups` counts from 0.
    `values` is [episodes, steps + 1], with 0 after the bootstrap."""

    rewards: np.ndarray
    lengths: np.ndarray | None
    groups: np.ndarray
    gamma: float
    baseline: str
    values: np.ndarray | None
    gae_lambda: float
    steps: Steps | None
    deadline_s: float


Work: TypeAlias = Estimate | Ask | Tell | Compare | Rollouts
