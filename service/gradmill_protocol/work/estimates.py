"""Validated estimates, asks and tells. These structs are stored: see `stored`."""

from typing import Any, Literal, TypeAlias

import numpy as np
from msgspec import Struct

from gradmill_protocol.work.layout import Policy
from gradmill_protocol.work.state import State

OnMissing: TypeAlias = Literal["refuse", "drop"] | float
"""What a NaN reward means. The engine sees NaN only under "drop"."""
DEFAULT_MAX_ROWS = 4096
"""In one call to a callback."""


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


class ExternalReward(Struct, tag="caller"):
    """A reward that the caller computes between `ask` and `tell`."""

    deterministic: bool = False
    differentiable: bool = False
    on_missing: OnMissing = "refuse"
    per_example: bool = False
    """Rewards are [rows, examples], on a minibatch that all of a problem's rows share."""


class Callback(ExternalReward, tag="callback", kw_only=True):
    url: str
    context: Any
    headers: dict[str, str]
    media_type: str
    max_rows: int | None
    """None leaves the size of calls to the worker."""
    timeout_s: float | None
    concurrency: int

    def __repr__(self) -> str:
        # The URL, the headers and the context may all hold secrets.
        return "Callback(...)"


class BlackBox(ExternalReward, tag="black_box", kw_only=True):
    """Tables that stand in for an outside reward, when a comparison is rehearsed."""

    tables: Tables


class StudyUse(Struct):
    """A request's study. All but the name is filled in when the request is accepted."""

    name: str
    id: str = ""
    rows: int = 0
    """How many it had then. That is mixed into the seed."""
    samples: np.ndarray | None = None
    """[outcomes, variables]: those that `auto` learns from, the most useful first."""
    rewards: np.ndarray | None = None

    @property
    def past_rows(self) -> int:
        return 0 if self.rewards is None else len(self.rewards)


class Estimate(Struct, tag="estimate"):
    policy: Policy
    reward: Tables | ExternalReward | Callback | BlackBox
    estimator: str
    options: dict[str, Any]
    samples: int
    seed: int
    batched: bool
    full_diagnostics: bool
    deadline_s: float
    state: State | None = None
    problem_ids: list[str] | None = None
    precision: float | None = None
    """Stop once the error is this share of the gradient. `samples` is then the most to spend."""
    compact: bool = False
    """With `full_diagnostics`: a wholly exact reply leaves out its tensors of zeros."""
    flat: bool = False
    """The logits came as a flat tensor, so whatever goes back in JSON has flat tensors too."""
    compact_samples: bool = False
    """Of an ask: its samples may go out as uint8."""
    study: StudyUse | None = None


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
    rows: np.ndarray | None = None
    """The indices of the rows that it answers, unless it answers all."""
    on_missing: OnMissing | None = None
    """In place of the ask's."""
    final: bool = False
    """Finish the ask, although rows may be unanswered."""
    seconds: float = 0.0
    peak_bytes: int = 0
    """As its ask was priced."""
